"""Local sockets without a file. They go with their process, but any user can reach them."""

import os
import socket
import struct


def new() -> socket.socket:
    local = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    local.settimeout(None)  # whatever default the program has set
    return local


def address(name: str) -> str:
    return f"\0tessalloc-{name}"


def peer_of_this_user(connection: socket.socket) -> int | None:
    """The process at the other end, unless it is another user's."""
    credentials = struct.Struct("iII")
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    pid, user, _ = credentials.unpack(raw)
    return int(pid) if user == os.geteuid() else None
