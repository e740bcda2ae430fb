"""Starts the watchdog: a process beside the job, so that it still speaks when the job hangs."""

import contextlib
import os
import secrets
import signal
import socket
from pathlib import Path

from tessalloc import _core
from tessalloc.host import curves, reporter, sockets


def start(switches: _core.Switches, record: curves.Writer | None) -> None:
    """Watches the calling process and all below it, and ends with it."""
    name, root = secrets.token_hex(16), os.getpid()
    with sockets.new() as listener:
        listener.bind(sockets.address(name))
        listener.listen(socket.SOMAXCONN)
        os.environ[reporter.VARIABLE] = name
        if middle := os.fork():
            with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
                os.waitpid(middle, 0)
            return
        try:
            os.setsid()  # out of reach of Ctrl-C
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # its record outlives a closed stderr
            if not os.fork():  # and no child of the job, which may wait for all of those
                _detach({2, listener.fileno(), record.fileno() if record else 2})
                from tessalloc.host.watch import Watch

                Watch(root, listener, switches, record).run()
        except Exception as error:
            os.write(2, f"tessalloc: warning: the watchdog has stopped: {error!r}\n".encode())
        finally:
            os._exit(0)


def _detach(needed: set[int]) -> None:
    """Whoever waits for the end of one of the job's pipes must not wait for us."""
    for descriptor in {int(link.name) for link in Path("/proc/self/fd").iterdir()} - needed:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("tessalloc-watch")
