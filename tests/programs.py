"""For tests that write a program and start it."""

import textwrap

import pytest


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
