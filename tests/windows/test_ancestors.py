"""Who started a process, on a system that uses ids again."""

import os
import subprocess
import sys

import psutil
import pytest

from tessalloc._os.windows import ancestors

pytestmark = pytest.mark.short


@pytest.fixture
def child():
    waits = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(waits, stdin=subprocess.PIPE) as started:
        yield psutil.Process(started.pid)


def test_a_child_has_this_process_as_its_starter(child):
    assert ancestors.starter_of(child).pid == os.getpid()


def test_a_later_process_with_the_id_of_the_parent_is_not_the_starter(child, monkeypatch):
    this = psutil.Process()
    monkeypatch.setattr(this, "ppid", lambda: child.pid)
    assert ancestors.starter_of(this) is None


def test_a_process_whose_parent_has_ended_has_no_starter(child, monkeypatch):
    monkeypatch.setattr(child, "ppid", lambda: 1 << 30)
    assert ancestors.starter_of(child) is None
