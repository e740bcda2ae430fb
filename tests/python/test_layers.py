"""The tree has the shape that docs/architecture.md gives it."""

import ast
import fnmatch
import graphlib
import re
import sys
from importlib.util import resolve_name

import pytest

from conftest import run
from programs import succeeded
from simgpu import ROOT

CORE, PACKAGE = ROOT / "allocator/src", ROOT / "python/tessalloc"
ADAPTERS = (ROOT / "torch_ext", ROOT / "torch_pluggable", ROOT / "paddle_ext")
INCLUDE = re.compile(r'#include "(.+)"')
SYSTEM_PATH = re.compile(r"""["']/(proc|sys|dev)/""")
# C++'s own headers have no suffix. These have one, and are the frameworks' or CUDA's.
FOREIGN_HEADER = re.compile(r"(c10|ATen|torch)/|cuda")
IMPORTERS = ("import_module", "__import__")
SYSTEM_MODULES = {
    "fcntl",
    "mmap",
    "msvcrt",
    "posix",
    "psutil",
    "pwd",
    "resource",
    "select",
    "signal",
    "socket",
    "winreg",
    "_winapi",
}
PORTABLE_IN_OS = {
    "environ",
    "fsdecode",
    "fsencode",
    "getpid",
    "getppid",
    "isatty",
    "path",
    "pathsep",
}


def cpp_files(*folders):
    return [
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".h", ".cpp")
    ]


def ranks_under(heading):
    """Of the folders in that section's table, whose rows run from the bottom layer up."""
    text = (ROOT / "docs/architecture.md").read_text().partition(f"### {heading}\n")[2]
    rows = re.findall(r"^\| (`.*?|top level) \|", text.partition("\n#")[0], re.MULTILINE)
    return {name: rank for rank, row in enumerate(rows) for name in re.findall(r"[\w.]+/?", row)}


def upward(edges, ranks):
    return sorted((a, b) for a, b in edges if a != b and ranks[b] >= ranks[a])


def layer(name):
    return name.partition("/")[0] + "/" if "/" in name else "top"


def test_each_folder_of_the_core_includes_only_earlier_ones():
    edges = {
        (layer(str(path.relative_to(CORE))), layer(header))
        for path in cpp_files(CORE)
        for header in INCLUDE.findall(path.read_text())
        if (CORE / header).exists()
    }
    assert ("device/", "pages/") in edges
    assert upward(edges, ranks_under("The core")) == []


def files_that_hold(pattern, *folders):
    found = (path for path in cpp_files(*folders) if re.search(pattern, path.read_text()))
    return sorted(
        str(path.relative_to(CORE if path.is_relative_to(CORE) else ROOT)) for path in found
    )


def test_nothing_that_places_or_moves_memory_knows_the_observers():
    users = {layer(path) for path in files_that_hold('"insight/', CORE)}
    assert users == {"insight/", "device/", "api/"}


def test_no_part_of_a_device_knows_the_whole():
    assert files_that_hold('"device/device.h"', CORE / "device") == ["device/device.cpp"]


def test_one_engine_maps_and_one_file_loads_the_driver():
    mapping = r"driver_?\.(map|unmap|grant_access|reserve_addresses|create_page)\("
    assert files_that_hold(mapping, CORE) == ["mapping/mapper.cpp"]
    # The watch of captures only looks whether the driver is loaded already.
    loaders = files_that_hold(r'\("libcuda\.so\.1"', CORE, *ADAPTERS)
    assert loaders == ["driver/cuda_library.cpp", "os/linux/capture_watch.cpp"]
    # This one runs in processes that have no Tessalloc.
    in_python = [path.name for path in PACKAGE.rglob("*.py") if "libcuda" in path.read_text()]
    assert in_python == ["ticket_receiver.py"]


def test_locks_are_held_by_scope():
    # The guards themselves, and the handlers that hold a lock across a fork.
    allowed = ["paddle_ext/fork_safe_mutex.h", "process.cpp"]
    allowed += ["support/device_locks.h", "support/mutex.h"]
    assert files_that_hold(r"\.unlock\(\)", CORE, ROOT / "paddle_ext") == allowed


def test_only_one_folder_of_the_cpp_calls_the_operating_system():
    def system_uses(path):
        headers = re.findall(r"#include <(.+\.h)>", path.read_text())
        paths = SYSTEM_PATH.findall(path.read_text())
        return [name for name in headers if not FOREIGN_HEADER.match(name)] + paths

    users = {path for path in cpp_files(CORE, *ADAPTERS) if system_uses(path)}
    assert CORE / "os/linux/socket.cpp" in users
    assert [path for path in users if not path.is_relative_to(CORE / "os")] == []


def test_the_adapters_see_only_the_c_api():
    for folder in ADAPTERS:
        headers = {
            name for path in folder.glob("*.*") for name in INCLUDE.findall(path.read_text())
        }
        assert "tessalloc/tessalloc.h" in headers or "tessalloc/pools.h" in headers
        assert [h for h in headers if not h.startswith("tessalloc/") and "/" in h] == []
        assert all(
            "allocator/src" not in path.read_text() for path in folder.glob("CMakeLists.txt")
        )


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def pattern_of(node, package):
    """A string's text, with a star for each part that is known only at run time."""
    if isinstance(node, ast.JoinedStr):
        return "".join(pattern_of(each, package) for each in node.values)
    if isinstance(node, ast.FormattedValue):
        return package if getattr(node.value, "id", "") in ("__name__", "__package__") else "*"
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "*"


def imports(source, package):
    """Wherever they stand: statements, calls that import, and strings that name our modules."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTERS):
            yield resolve_name(pattern_of(node.args[0], package), package)
        elif isinstance(node, ast.Constant | ast.JoinedStr):
            yield from re.findall(r"\Atessalloc\.[\w*.]+\Z", pattern_of(node, package))


def modules_meant(name):
    """Those that it may be, or be an attribute of. `_os` has a folder for each system."""
    if not name.startswith("tessalloc"):
        return []
    return (
        fnmatch.filter(MODULES, name)
        or fnmatch.filter(MODULES, name.replace("._os.", "._os.*."))
        or modules_meant(name.rpartition(".")[0])
    )


def imported_modules(module, added_line=""):
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    names = imports(path.read_text() + added_line, package)
    return {meant for name in names for meant in modules_meant(name)} - {module}


def part(module):
    name = MODULES[module].relative_to(PACKAGE).parts[0]
    return name if name.endswith(".py") else f"{name}/"


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]  # each imports the next
    return []


def test_each_part_of_the_package_imports_only_earlier_ones():
    edges = {(part(a), part(b)) for a in MODULES for b in imported_modules(a)}
    assert {("torch.py", "_adapters/"), ("__init__.py", "host/")} <= edges
    assert upward(edges, ranks_under("The Python package")) == []


def test_no_modules_of_the_package_import_each_other():
    assert cycle_in({module: imported_modules(module) for module in MODULES}) == []


@pytest.mark.parametrize(
    "line",
    [
        "def later(): from tessalloc.shared import shared_list",
        "from .shared_list import SharedList",
        "importlib.import_module('tessalloc.shared.shared_list')",
        "import_module('.shared_list', __package__)",
        "__import__(f'tessalloc.{folder}.shared_list')",
        "later = f'{__package__}.shared_list'",
        "HOMES = {'SharedList': 'tessalloc.shared.shared_list'}",
    ],
)
def test_a_cycle_is_seen_however_its_import_is_written(line):
    pack, shared_list = "tessalloc.shared.pack", "tessalloc.shared.shared_list"
    graph = {pack: imported_modules(pack, line), shared_list: imported_modules(shared_list)}
    assert set(cycle_in(graph)) == {pack, shared_list}


def test_only_one_folder_of_the_package_calls_the_operating_system():
    def system_uses(path):
        text = path.read_text()
        attributes = {
            node.attr
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "os"
        }
        modules = {name.partition(".")[0] for name in imports(text, "tessalloc")} & SYSTEM_MODULES
        libc = re.findall(r"CDLL\(None|RTLD_|WinDLL|windll", text)
        return [*modules, *attributes - PORTABLE_IN_OS, *libc, *SYSTEM_PATH.findall(text)]

    users = {path: uses for path in PACKAGE.rglob("*.py") if (uses := system_uses(path))}
    assert PACKAGE / "_os/linux/sockets.py" in users
    assert {path: uses for path, uses in users.items() if PACKAGE / "_os" not in path.parents} == {}


def test_tests_and_benchmarks_do_not_import_each_other():
    def imported_by(folder):
        names = (imports(path.read_text(), folder.name) for path in folder.rglob("*.py"))
        return {name.partition(".")[0] for each in names for name in each}

    of_tests = {"tests", *(path.stem for path in (ROOT / "tests").iterdir())} - {"paddle"}
    assert "simgpu" in imported_by(ROOT / "tests") & imported_by(ROOT / "bench")
    assert "bench" not in imported_by(ROOT / "tests") | imported_by(ROOT / "simgpu")
    assert of_tests & (imported_by(ROOT / "bench") | imported_by(ROOT / "simgpu")) == set()


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8
    assert len(list((ROOT / "bench").glob("*.py"))) <= 4


@pytest.mark.parametrize("first", ["", "import torch"])
def test_importing_the_package_loads_little_of_it(first):
    source = f"{first}\nimport sys, tessalloc\nprint(*sys.modules)"
    loaded = succeeded(run(sys.executable, "-c", source)).split()
    ours = [name for name in loaded if name.partition(".")[0] == "tessalloc"]
    assert 0 < len(ours) <= 10
    assert [name for name in ours if re.search("torch|paddle|adapters", name)] == []
