"""Dependencies point one way, in the order that docs/architecture.md gives."""

import ast
import graphlib
import re

from simgpu import ROOT

CORE, PACKAGE = ROOT / "allocator/src", ROOT / "python/tessalloc"
INCLUDE = re.compile(r'#include "(.+)"')


def documented_layers():
    rows = re.findall(r"^\| (`\w+/`.*?|top level) \|", read("docs/architecture.md"), re.MULTILINE)
    return {name: rank for rank, row in enumerate(rows) for name in re.findall(r"\w+/|top", row)}


def read(path):
    return (ROOT / path).read_text()


def layer(name):
    if name.startswith("settings."):
        return "support/"
    return name.partition("/")[0] + "/" if "/" in name else "top"


def test_each_folder_of_the_core_includes_only_earlier_ones():
    ranks = documented_layers()
    edges = {
        (layer(str(path.relative_to(CORE))), layer(header))
        for path in CORE.rglob("*.*")
        for header in INCLUDE.findall(read(path))
        if (CORE / header).exists()
    }
    assert ("device/", "backing/") in edges
    assert [(a, b) for a, b in edges if a != b and ranks[b] >= ranks[a]] == []


def test_the_adapters_see_only_the_c_api():
    for folder in (ROOT / "torch_ext", ROOT / "paddle_ext"):
        headers = {name for path in folder.glob("*.*") for name in INCLUDE.findall(read(path))}
        assert "tessalloc/tessalloc.h" in headers or "tessalloc/pools.h" in headers
        assert [h for h in headers if not h.startswith("tessalloc/") and "/" in h] == []
        assert "allocator/src" not in "".join(map(read, folder.glob("CMakeLists.txt")))


def imported_parts(path):
    for node in ast.walk(ast.parse(read(path))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tessalloc"):
            yield from (f"{node.module}.{each.name}".split(".")[1] for each in node.names)


def test_no_parts_of_the_package_import_each_other_in_a_circle():
    uses = {}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        uses.setdefault(part, set()).update(set(imported_parts(path)) - {part})
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert order.index("_core") < order.index("host") < order.index("torch") < order.index("cli")
