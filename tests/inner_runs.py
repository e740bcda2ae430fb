"""For a folder of tests that must run inside one process on the simulated GPU.

One inner pytest runs the folder, and the outer one reports each test function on its own.
"""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest


def cases_in(folder: Path) -> list[str]:
    return [
        f"{path.stem}.{name}"
        for path in sorted(folder.glob("test_*.py"))
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
    ]


def inner_arguments(folder: Path, report: Path) -> list[str]:
    options = ("-q", "-p", "no:cacheprovider", f"--confcutdir={folder}", f"--junitxml={report}")
    return ["-m", "pytest", *options, str(folder)]


def check_case(case: str, report: Path) -> None:
    """Fails or skips as the inner run of that function did, with any of its parameters."""
    module, name = case.split(".")
    runs = [
        each
        for each in ElementTree.parse(report).iter("testcase")
        if (each.get("classname").endswith(module) and each.get("name").partition("[")[0] == name)
        or each.get("name").endswith(module)  # the whole module was skipped, or failed to load
    ]
    assert runs, "the inner run did not reach it"
    faults = [
        f"{each.get('name')}\n{fault.text}"
        for each in runs
        for fault in each
        if fault.tag in ("failure", "error")
    ]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    if all(each.find("skipped") is not None for each in runs):
        pytest.skip(runs[0].find("skipped").get("message"))
