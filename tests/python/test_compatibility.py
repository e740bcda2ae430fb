"""Each Python name that the manual shows works after a bare `import tessalloc`."""

import re
import sys

import tessalloc
from conftest import run
from programs import succeeded
from simgpu import ROOT

# Neither a part of a path nor the C header.
DOTTED = re.compile(r"(?<![\w/.-])tessalloc(?!\.h\b)(?:\.[A-Za-z]\w*)+")
IMPORTS = re.compile(r"(?m)^ *((?:from|import) tessalloc[\w., ]*)")


def manual():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return "\n".join(page.read_text() for page in pages)


def test_each_name_and_import_in_the_manual_works():
    lines = {*DOTTED.findall(manual()), *IMPORTS.findall(manual())}
    assert {"tessalloc.SharedList.once", "tessalloc.torch.allocator"} <= lines
    for line in sorted(lines):  # each alone, since one import may make up for another
        succeeded(run(sys.executable, "-c", f"import tessalloc\n{line}"))


def test_the_manual_shows_each_public_name():
    text = manual()
    assert [name for name in tessalloc.__all__ if not re.search(rf"[.`]{name}\b", text)] == []


def test_the_package_lists_its_names_and_makes_up_no_others():
    source = """if True:
        import tessalloc
        assert {"install", "paddle", "torch"} <= set(dir(tessalloc))
        assert not hasattr(tessalloc, "missing")
        from tessalloc import *
        print(*SharedList("ab"), "torch" in globals())
    """
    assert succeeded(run(sys.executable, "-c", source)) == "a b False\n"
