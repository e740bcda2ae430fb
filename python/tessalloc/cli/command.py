"""Turns what follows `tessalloc run` into a command line. docs/reference.md has the rules."""

import os
import re
import sys
import warnings
from pathlib import Path

from tessalloc._os import IS_WINDOWS, files

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz")
_SHELLS = {".sh": "bash", ".bash": "bash", ".sbatch": "bash", ".slurm": "bash", ".zsh": "zsh"}
_LONGEST_SHEBANG = 4096


def _on_path(name: str) -> str | None:
    import shutil  # here, as are ast and zipfile, since `run train.py` starts sooner without

    return shutil.which(name)


def _is_python_program(path: Path) -> bool:
    import ast
    import zipfile

    if zipfile.is_zipfile(path):
        return True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _by_shebang(path: Path, line: str) -> list[str]:
    interpreter, *argument = line.strip().split(None, 1)  # the kernel passes one at most
    is_python = re.search(r"(^|[/\s])(python|pypy)[\w.-]*(\s|$)", line)
    # An environment's own command, such as its torchrun, lies beside its interpreter.
    is_entry_point = Path(interpreter).parent.resolve() == path.resolve().parent
    if is_python and not (is_entry_point and Path(interpreter).exists()):
        return [sys.executable]
    if line.endswith("\r") and not IS_WINDOWS:
        raise ValueError(f"{path}: its lines end as on Windows; convert it with dos2unix")
    if not _on_path(interpreter):
        raise ValueError(f"{path}: its interpreter {interpreter} does not exist")
    return [] if files.may_execute(path) and "/" in interpreter else [interpreter, *argument]


def _interpreter(path: Path) -> list[str] | None:
    """What goes before a regular file, which may be nothing. None if it is no program."""
    if path.suffix in _PYTHON_SUFFIXES:
        return [sys.executable]
    if path.suffix.lower() in files.PROGRAM_SUFFIXES or not files.may_read(path):
        return []
    if IS_WINDOWS and path.suffix.lower() == ".ps1":
        raise ValueError(f"{path}: write `tessalloc run powershell -File {path}`")
    with path.open("rb") as file:
        first_line = file.readline(_LONGEST_SHEBANG).removesuffix(b"\n")
    if first_line.startswith(b"\x7fELF"):
        return []
    if first_line.startswith(b"#!") and first_line[2:].strip():
        return _by_shebang(path, os.fsdecode(first_line[2:]))
    if path.suffix in _SHELLS:
        return [_SHELLS[path.suffix]]
    if _is_python_program(path):
        return [sys.executable]
    return ["bash"] if files.may_execute(path) else None


def resolve(arguments: list[str]) -> list[str]:
    """Its first word is for `launcher.become`."""
    first, *rest = arguments
    if first.startswith("-m"):
        return [sys.executable, *arguments]
    if first.startswith("-"):
        raise ValueError(
            f"run takes SCRIPT, -m MODULE or a command first, not {first}. "
            f"If that is an option of Python's, write `tessalloc run python {first} ...`"
        )
    path = Path(first)
    has_folder = bool(os.path.dirname(first))  # noqa: PTH120 (pathlib drops a leading ./)
    if path.is_dir():
        if any((path / name).is_file() for name in ("__main__.py", "__main__.pyc")):
            return [sys.executable, *arguments]
    elif path.is_file():
        if interpreter := _interpreter(path):
            return [*interpreter, *arguments]
        if interpreter is not None:
            return [first if has_folder else f"./{first}", *rest]
    elif path.exists():  # a pipe, which a look at its first line would drain
        return [sys.executable, *arguments]

    if has_folder:  # on Windows, venv\Scripts\python means python.exe
        for suffix in files.PROGRAM_SUFFIXES:
            if Path(first + suffix).is_file():
                return [first + suffix, *rest]
    elif program := _on_path(first):
        if IS_WINDOWS and program.lower().endswith(_PYTHON_SUFFIXES):
            return [sys.executable, program, *rest]
        return [program, *rest]
    if path.is_file():  # Python names the line that it cannot read
        return [sys.executable, *arguments]
    if first and path.is_dir():
        raise ValueError(f"{first}: a folder without __main__.py, and no command has that name")
    hint = "; set variables before `tessalloc run`" if re.match(r"\w+=", first) else ""
    raise ValueError(f"{first}: no such script or command{hint}")
