"""This process, its forks and its ancestors."""

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

assert sys.platform == "linux"

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def call_in_forked_child(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def user_id() -> int:
    return os.geteuid()


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def parent_of(pid: int) -> int:
    return int(_status(pid)[1])


def identity(pid: int) -> str:
    """No other process has it, now or later. Raises FileNotFoundError if the process has ended."""
    # The start is in ticks since boot, which unlike a date does not move with the clock.
    return repr((Path("/proc/self/ns/pid").readlink(), pid, _status(pid)[19]))


def is_fork_without_exec() -> bool:
    return bool(int(_status(os.getpid())[6]) & _FORKED_WITHOUT_EXEC)


def anonymous_bytes() -> int:
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE")


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def open_file_limits() -> tuple[int, int]:
    """The limit in force, and the most that it can be raised to."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)


def address_space_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def forbid_core_dump() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def signal_name(number: int) -> str | None:
    return signal.strsignal(number)


def prepare_streams_of_command() -> None:
    """So that `| head` ends it as it ends `cat`."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def end_on_interrupt() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def write_to_stderr(text: str) -> None:
    """In one piece, and past any buffer. A closed stderr is no error."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode())


def become(command: list[str]) -> NoReturn:
    """Replaces this process, so that the exit status and signals need no forwarding."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)


def run_beside(name: str, work: Callable[[int], None], descriptors: set[int]) -> None:
    """Runs `work` in a copy of this process that keeps only stderr and these descriptors.

    `work` is given the id of the process in which `become` runs its command.
    The copy is out of reach of Ctrl-C, and is not our child, since a job may wait for all of those.
    """
    root = os.getpid()
    if middle := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # it outlives a closed stderr
        if not os.fork():
            _close_all_but({2, *descriptors})
            with contextlib.suppress(OSError):
                Path("/proc/self/comm").write_text(name)
            work(root)
    finally:
        os._exit(0)


def inherited(descriptor: int) -> int:
    """In the process of `run_beside`, its copy of a descriptor that was named there."""
    return descriptor


def _close_all_but(needed: set[int]) -> None:
    """Whoever waits for the end of one of the job's pipes must not wait for us."""
    for descriptor in {int(link.name) for link in Path("/proc/self/fd").iterdir()} - needed:
        with contextlib.suppress(OSError):
            os.close(descriptor)
