"""Keeps a list alive from the moment that multiprocessing pickles it until that has been read."""

import atexit
import contextlib
import secrets
import threading
import time

from tessalloc._os import processes, sockets
from tessalloc.shared import serving

_PATIENCE_SECONDS = 2


class _Desk:
    """Readers hand their receipts in at its socket."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(12)
        self.unread: dict[str, object] = {}  # by receipt
        listener = sockets.take_name(self.name)
        assert listener, "a random name was taken"
        self.listener = listener
        sockets.listen(listener)
        serving.in_background(listener, self._take_receipt)

    def _take_receipt(self, _connection: sockets.Socket, receipt: str) -> None:
        self.unread.pop(receipt, None)


_desk: _Desk | None = None
_opening = threading.Lock()


def keep_until_read(held: object) -> tuple[str, str]:
    """Returns the arguments for `hand_in`."""
    global _desk
    with _opening:
        _desk = _desk or _Desk()
    receipt = secrets.token_hex(12)
    _desk.unread[receipt] = held
    return _desk.name, receipt


def hand_in(desk: str, receipt: str) -> None:
    if _desk and _desk.name == desk:
        _desk.unread.pop(receipt, None)
        return
    with contextlib.suppress(OSError), sockets.connect(desk) as connection:  # or it has ended
        sockets.send(connection, receipt.encode())


def stop_keeping(meant: object) -> None:
    unread = _desk.unread if _desk else {}
    for receipt, held in unread.copy().items():
        if held is meant:
            unread.pop(receipt, None)


@atexit.register
def _wait_for_readers() -> None:
    """A list would have been in the reader's hands by the time that it had been sent."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _desk and _desk.unread and time.monotonic() < deadline:
        time.sleep(0.01)


def _forget_in_child() -> None:
    global _desk, _opening
    if _desk:
        _desk.unread.clear()
        _desk.listener.close()
    _desk, _opening = None, threading.Lock()


processes.call_in_forked_child(_forget_in_child)
