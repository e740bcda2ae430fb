"""Turns what follows `tessalloc run` into a command line. docs/run.md has the rules."""

import ast
import os
import re
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

from tessalloc._os import files

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz")
_SHELLS = {".sh": "bash", ".bash": "bash", ".sbatch": "bash", ".slurm": "bash", ".zsh": "zsh"}
_LONGEST_SHEBANG = 4096


def _parses_as_python(path: Path) -> bool:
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
    if line.endswith("\r"):
        raise ValueError(f"{path}: its lines end as on Windows; convert it with dos2unix")
    if not shutil.which(interpreter):
        raise ValueError(f"{path}: its interpreter {interpreter} does not exist")
    return [] if files.may_execute(path) and "/" in interpreter else [interpreter, *argument]


def _interpreter(path: Path) -> list[str] | None:
    """What goes before a regular file, which may be nothing. None if it is no program."""
    if path.suffix in _PYTHON_SUFFIXES or not files.may_read(path):
        return [sys.executable] if path.suffix in _PYTHON_SUFFIXES else []
    with path.open("rb") as file:
        first_line = file.readline(_LONGEST_SHEBANG).removesuffix(b"\n")
    if first_line.startswith(b"\x7fELF"):
        return []
    if first_line.startswith(b"#!") and first_line[2:].strip():
        return _by_shebang(path, os.fsdecode(first_line[2:]))
    if path.suffix in _SHELLS:
        return [_SHELLS[path.suffix]]
    if zipfile.is_zipfile(path) or _parses_as_python(path):
        return [sys.executable]
    return ["bash"] if files.may_execute(path) else None


def resolve(arguments: list[str]) -> list[str]:
    """Its first word is for os.execvp."""
    first, *rest = arguments
    if first.startswith("-m"):
        return [sys.executable, *arguments]
    if first.startswith("-"):
        raise ValueError(
            f"run takes SCRIPT, -m MODULE or a command first, not {first}. "
            f"If that is an option of Python's, write `tessalloc run python {first} ...`"
        )
    path = Path(first)
    if path.is_dir():
        if any((path / name).is_file() for name in ("__main__.py", "__main__.pyc")):
            return [sys.executable, *arguments]
    elif path.is_file():
        if interpreter := _interpreter(path):
            return [*interpreter, *arguments]
        if interpreter is not None:
            return [first if "/" in first else f"./{first}", *rest]
    elif path.exists():  # a pipe, which a look at its first line would drain
        return [sys.executable, *arguments]

    if "/" not in first and (program := shutil.which(first)):
        return [program, *rest]
    if path.is_file():  # Python names the line that it cannot read
        return [sys.executable, *arguments]
    if first and path.is_dir():
        raise ValueError(f"{first}: a folder without __main__.py, and no command has that name")
    hint = "; set variables before `tessalloc run`" if re.match(r"\w+=", first) else ""
    raise ValueError(f"{first}: no such script or command{hint}")
