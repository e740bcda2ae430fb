"""SharedList's sections. Wine has one user and no commit limit, so stand-ins play the others."""

import _winapi
import ctypes
import gc
import mmap
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import psutil
import pytest
from security_descriptors import OWNER_RIGHTS, entries, owner

from conftest import run
from programs import succeeded
from tessalloc import SharedList, TessallocError
from tessalloc._os import processes, sealed_files
from tessalloc._os.windows import security
from tests.python.test_shared_list import (  # noqa: F401
    test_it_reads_like_a_list,
    test_large_records_cross_chunks,
)

MIB = 1 << 20
FILE_MAP_WRITE, FILE_MAP_READ, READ_CONTROL = 2, 4, 0x20000


def exists(name):
    try:
        sealed_files.close(_winapi.OpenFileMapping(FILE_MAP_READ, False, f"Local\\{name}"))
    except FileNotFoundError:
        return False
    return True


@pytest.mark.parametrize("extra", [-72, -64, 0, 8])
def test_a_list_may_end_on_either_side_of_a_piece(extra):
    size = 2 * sealed_files._PIECE + extra
    record = os.urandom(size - (SharedList([bytes(MIB)]).nbytes - MIB))
    shared = SharedList([record])
    assert shared.nbytes == size and shared[0] == record


@pytest.mark.short
def test_an_empty_list_is_one_too():
    assert pickle.loads(pickle.dumps(SharedList())) == []


@pytest.mark.short
def test_nothing_can_change_it():
    shared = SharedList([[1]])
    shared[0].append(2)
    assert shared[0] == [1]
    with pytest.raises(TypeError, match="read-only"):
        shared._pack.data[0] = 0
    with pytest.raises(PermissionError):
        _winapi.MapViewOfFile(shared._pack.descriptor, FILE_MAP_WRITE, 0, 0, 0)
    with pytest.raises(PermissionError):
        _winapi.OpenFileMapping(FILE_MAP_WRITE, False, f"Local\\{shared._pack.name}")
    assert not os.get_handle_inheritable(shared._pack.descriptor)


@pytest.mark.short
def test_only_this_user_may_read_it_and_nobody_may_grant_more():
    shared, user = SharedList([1]), processes.user_id()
    assert owner(shared._pack.descriptor) == user
    granted = [(user, FILE_MAP_READ | READ_CONTROL), (OWNER_RIGHTS, READ_CONTROL)]
    assert entries(shared._pack.descriptor) == granted


@pytest.mark.short
def test_a_section_of_another_user_is_not_unpickled_whatever_its_name(monkeypatch):
    shared = SharedList([1])
    found = sealed_files.find(shared._pack.name, 0, 0)
    assert sealed_files.name_of(found) == shared._pack.name
    sealed_files.close(found)
    monkeypatch.setattr(security, "user", lambda: "S-1-5-21-1-2-3-4")
    assert sealed_files.find(shared._pack.name, 0, 0) is None


@pytest.mark.short
def test_a_section_is_never_written_under_a_name_that_is_taken():
    name = secrets.token_hex(16)
    with mmap.mmap(-1, MIB, f"Local\\{name}") as taken:
        with pytest.raises(FileExistsError):
            sealed_files.create(name, lambda append: append(memoryview(b"records")))
        assert taken[:] == bytes(MIB)


@pytest.mark.short
def test_it_goes_with_its_last_reference_unless_a_pickle_may_need_it():
    shared = SharedList(range(100_000))
    name, pickled = shared._pack.name, bytes(ForkingPickler.dumps(shared))
    address = ctypes.addressof(shared._pack.data.obj)
    del shared
    assert len(pickled) < 400 and exists(name)
    assert pickle.loads(pickled)[-1] == 99_999
    gc.collect()
    assert not exists(name)
    with pytest.raises(OSError, match="487"):  # ERROR_INVALID_ADDRESS: there is no such view
        sealed_files._unmap(address)
    with pytest.raises(TessallocError, match="gone"):
        pickle.loads(pickled)[0]


@pytest.mark.short
def test_spawned_processes_read_the_same_section_after_its_creator_has_ended(script, tmp_path):
    (tmp_path / "données 数据").mkdir()
    job = script(
        """
        import multiprocessing, os, pickle, subprocess, sys, tessalloc

        READER = "import pickle, sys; print(*pickle.load(sys.stdin.buffer))"

        def inspect(shared):
            return shared._pack.name, sum(shared)

        def outlive(shared, twin, pickled, has_started):
            has_started.set()
            multiprocessing.parent_process().join()
            assert "torch" not in sys.modules and shared == twin == [1, 2]
            subprocess.run([sys.executable, "-c", READER], input=pickled, stdout=sys.stdout)

        if __name__ == "__main__":
            with multiprocessing.Pool(1) as pool:
                later = tessalloc.SharedList(range(1000))
                print(pool.apply(inspect, [later]) == inspect(later), flush=True)
            shared, has_started = tessalloc.SharedList([1, 2]), multiprocessing.Event()
            arguments = shared, shared, pickle.dumps(shared), has_started
            child = multiprocessing.Process(target=outlive, args=arguments)
            child.start()
            shared.release_pickles()
            del shared, arguments  # before the child can have looked for it
            has_started.wait()
            os._exit(0)
        """,
        "données 数据/é.py",
    )
    assert succeeded(run(sys.executable, job)).split() == ["True", "1", "2"]


@pytest.mark.short
def test_it_streams_and_leaves_nothing_behind_a_kill(script, tmp_path):
    job = script("""
        import multiprocessing, os, time, psutil, tessalloc

        def hold(shared):
            print(os.getpid(), flush=True)
            time.sleep(600)

        if __name__ == "__main__":
            before = psutil.Process().memory_info().pagefile
            records = (bytes(10_000) for _ in range(10_000))
            shared = tessalloc.SharedList.once("key", lambda: records)
            print(shared._pack.name, psutil.Process().memory_info().pagefile - before, flush=True)
            multiprocessing.Process(target=hold, args=[shared]).start()
            time.sleep(600)
    """)
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    variables = os.environ | dict.fromkeys(("TEMP", "TMP"), str(folder))
    options = {"stdout": subprocess.PIPE, "text": True, "env": variables, "cwd": folder}
    with subprocess.Popen([sys.executable, job], **options) as creator:
        name, private_bytes = creator.stdout.readline().split()
        worker = psutil.Process(int(creator.stdout.readline()))
        creator.kill()
        creator.wait()
        outlived_its_creator = exists(name)
        worker.kill()
        worker.wait()
    assert outlived_its_creator and not exists(name)
    assert int(private_bytes) < 30 * MIB and not list(folder.iterdir())


class CommitLimit:
    """VirtualAlloc as Microsoft documents it: it fails where the commit would pass the limit."""

    def __init__(self, monkeypatch, limit, error=1455):
        self.private, self.shared, self.names = {}, 0, []
        real_allocate, real_free = sealed_files._allocate, sealed_files._free
        real_create_section = _winapi.CreateFileMapping

        def allocate(address, size, *options):
            if sum(self.private.values()) + self.shared + size > limit:
                raise ctypes.WinError(error)
            result = real_allocate(address, size, *options)
            if address:
                self.shared += size
            else:
                self.private[result] = size
            return result

        def free(address, *options):
            del self.private[address]
            real_free(address, *options)

        def create_section(*arguments):
            assert arguments[2] & 0x4000000, "without SEC_RESERVE, all is committed at once"
            self.names.append(arguments[-1].removeprefix("Local\\"))
            return real_create_section(*arguments)

        monkeypatch.setattr(sealed_files, "_allocate", allocate)
        monkeypatch.setattr(sealed_files, "_free", free)
        monkeypatch.setattr(_winapi, "CreateFileMapping", create_section)


def megabytes(count):
    return (bytes([number]) * MIB for number in range(count))


@pytest.mark.short
def test_building_commits_little_more_than_one_copy(monkeypatch):
    commit = CommitLimit(monkeypatch, (60 + 16) * MIB)
    assert SharedList(megabytes(60)) == list(megabytes(60)) and not commit.private


@pytest.mark.parametrize(
    ("count", "error", "when"),
    [(60, 1455, "after 32 records, 31 MiB"), (60, 8, "after 32 records"), (30, 1455, "of 30 MiB")],
)
@pytest.mark.short
def test_the_commit_limit_is_named_and_all_is_given_back(monkeypatch, count, error, when):
    commit = CommitLimit(monkeypatch, 35 * MIB, error)
    with pytest.raises(MemoryError, match=f"SharedList {when}.*commit limit.*page file.*{error}"):
        SharedList(megabytes(count))
    assert not commit.private and not any(map(exists, commit.names))


def test_the_limit_is_named_if_python_meets_it_first(monkeypatch):
    def records():
        yield from megabytes(3)
        raise MemoryError

    commit = CommitLimit(monkeypatch, 35 * MIB)
    with pytest.raises(MemoryError, match=r"SharedList after 3 MiB.*commit limit"):
        SharedList(records())
    assert not commit.private


def test_a_record_that_cannot_be_pickled_gives_all_back(monkeypatch):
    commit = CommitLimit(monkeypatch, 35 * MIB)
    with pytest.raises(TypeError, match="record 3 cannot be pickled"):
        SharedList([*megabytes(3), lambda: 2])
    assert not commit.private
