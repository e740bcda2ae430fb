"""Named pipes do for SharedList.once and the watchdog what local sockets do on Linux."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from security_descriptors import OWNER_RIGHTS, entries

from tessalloc import SharedList, TessallocError
from tessalloc._os import processes, sealed_files, sockets
from tessalloc._os.windows import pipes, security
from tessalloc.shared import election

pytestmark = pytest.mark.short


@pytest.fixture
def name():
    return secrets.token_hex(16)


@pytest.fixture
def listener(name):
    with sockets.take_name(name) as own:
        sockets.listen(own)
        own.settimeout(60)
        yield own


def test_a_name_has_one_holder_and_is_free_once_it_is_closed(name, listener):
    assert sockets.take_name(name) is None and not sockets.is_flag_taken(name)
    with sockets.take_name(name, is_flag=True):
        assert sockets.is_flag_taken(name)
    listener.close()
    with pytest.raises(ConnectionRefusedError):
        sockets.connect(name)
    assert not sockets.is_flag_taken(name) and sockets.take_name(name)


def test_only_this_user_may_call(name, listener):
    with sockets.connect(name) as caller:
        assert [who for who, _ in entries(caller.fileno())] == [processes.user_id(), OWNER_RIGHTS]


def test_a_pipe_of_another_user_is_refused_by_name(name, listener, monkeypatch):
    monkeypatch.setattr(security, "user", lambda: "S-1-5-21-1-2-3-4")
    with pytest.raises(TessallocError, match="another user"):
        election.receive("key", name, "request")


def test_another_session_or_elevation_has_names_of_its_own(name, listener, monkeypatch):
    session, elevation = security.session_and_elevation()
    for other in ((session + 1, elevation), (session, 1 - elevation)):
        monkeypatch.setattr(security, "session_and_elevation", lambda other=other: other)
        assert sockets.take_name(name)


def test_messages_stay_whole_and_outlive_their_sender(name, listener):
    shared = SharedList([1])
    with sockets.connect(name) as caller:
        with listener.accept()[0] as answerer:
            sockets.send(answerer, b"a" * 5000)
            sockets.send(answerer, b"b", [shared._pack.descriptor])
        assert sockets.receive(caller, 9000) == (b"a" * 5000, [])
        message, (handle,) = sockets.receive(caller, 9000)
        assert (message, sealed_files.name_of(handle)) == (b"b", shared._pack.name)
        assert handle != shared._pack.descriptor and caller.recv(1) == b""
        with pytest.raises(ConnectionError):
            sockets.send(caller, b"c")
    sealed_files.close(handle)


def test_callers_queue_and_any_number_can_be_watched(name, listener):
    callers = [sockets.connect(name, waits=False) for _ in range(pipes.BACKLOG)]
    with pytest.raises(BlockingIOError):
        sockets.connect(name, waits=False)
    with ThreadPoolExecutor(1) as pool:
        more = pool.map(sockets.connect, [name] * 40)
        accepted = [listener.accept()[0] for _ in range(len(callers) + 40)]
        callers += more
    readiness = sockets.Readiness()
    for each in (listener, *accepted):
        readiness.add(each)
    assert readiness.wait(0.05) == []
    sockets.send(callers[-1], b"last")
    (ready,) = readiness.wait(60)
    assert [each.recv(9) for each in accepted if each.fileno() == ready] == [b"last"]


def test_a_caller_that_has_left_and_a_thread_that_has_ended_do_no_harm(name, listener):
    sockets.connect(name).close()
    thread = threading.Thread(target=listener.signals)
    thread.start()
    thread.join()
    with sockets.connect(name) as caller:
        sockets.send(caller, b"here")
        while not (message := listener.accept()[0].recv(9)):
            pass
    assert message == b"here"
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_shutting_wakes_a_thread_that_waits(listener):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(listener.accept)
        while not listener._instances[-1].arrival:
            assert not waiting.done()
        sockets.shut(listener)
        assert "closed" in str(waiting.exception(30)) and listener.fileno() < 0
