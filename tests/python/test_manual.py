"""The manual's links lead somewhere, and its reference agrees with the product."""

import re
import subprocess
from pathlib import Path

import pytest

import tessalloc

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_and_anchor_exists(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert {readme, *(ROOT / link for link in links(readme))} >= set(PAGES)


def test_each_page_that_the_source_names_exists():
    command = ["git", "grep", "-Io", r"\bdocs/[a-z_-]*\.md"]
    mentions = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [each for each in mentions if not (ROOT / each.rpartition(":")[2]).exists()] == []


def test_the_reference_has_each_public_python_name():
    section = REFERENCE.partition("\n## Python\n")[2].partition("\n#")[0]
    assert [name for name in tessalloc.__all__ if not re.search(rf"`{name}\b", section)] == []


def test_each_stable_c_function_is_in_its_header():
    rows = re.findall(r"^\| `(\w+\.h)` \|(.*)", REFERENCE, re.MULTILINE)
    assert rows
    for header, cell in rows:
        text = (ROOT / "allocator/include/tessalloc" / header).read_text()
        assert [name for name in re.findall(r"`(\w+)`", cell) if f" {name}(" not in text] == []
