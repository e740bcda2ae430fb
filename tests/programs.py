"""For tests that write a program and start it."""

import re
import textwrap
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[1] / "docs/running.md"


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    assert "simgpu: violation" not in result.stderr, result.stderr
    return result.stdout


@pytest.fixture
def script(tmp_path):
    def write(source, name="script.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(source))
        return path

    return write


def recipe(heading, language, index=0):
    """A block of code from that section of docs/running.md."""
    section = RECIPES.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(f"```{language}\n(.*?)```", section, re.DOTALL)[index]
