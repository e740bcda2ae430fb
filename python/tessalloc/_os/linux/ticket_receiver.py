"""Opens a shared tensor's ticket in a process whose allocator is not Tessalloc. See Note [Tickets].

This text travels in the tensor's pickle, so it needs nothing but torch and the driver.
"""

import ctypes
import os
import socket
import struct
import sys
from typing import Any

import torch

assert sys.platform == "linux"

_MAGIC = b"\x7ftessal1"
_TICKET, _REQUEST, _REPLY = map(struct.Struct, ("8s16s16sQ", "16sQ", "16Q200s"))
_FILE_DESCRIPTOR, _ON_DEVICE, _READ_WRITE = 1, 1, 3
_Word = ctypes.c_uint64


def _ask(server: bytes, secret: bytes, first_page: int) -> list[tuple[int, int]]:
    """The size and the descriptor of each of the next few pages."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(60)
            connection.connect(f"\0tessalloc-{server.hex()}")
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3I", peer)[1] != os.geteuid():
                raise PermissionError("it belongs to another user")
            connection.send(_REQUEST.pack(secret, first_page))
            reply, descriptors, *_ = socket.recv_fds(connection, _REPLY.size, 16)
            connection.recv(1)  # it hangs up once it has closed its copies
        *sizes, error = _REPLY.unpack(reply)
    except (OSError, struct.error) as failure:
        raise RuntimeError(
            f"cannot reach the process that shared this memory ({failure}). It must still be "
            "running, as the same user, on this machine and in this network namespace"
        ) from None
    if not descriptors:
        cause = error.rstrip(b"\0").decode(errors="replace") or "the ticket is damaged"
        raise RuntimeError(f"the process that shared this memory cannot hand it over: {cause}")
    return list(zip(sizes, descriptors, strict=False))


class _Mapping:
    """It lives as long as the storage that is made from it."""

    def __init__(self, device: int, counter: tuple[bytes, int]) -> None:
        self._driver, self._device, self._counter = ctypes.CDLL("libcuda.so.1"), device, counter
        self._base, self._size, self._mapped = _Word(), 0, 0
        self.__cuda_array_interface__: dict[str, object] = {}

    def _call(self, name: str, *arguments: Any) -> None:
        words = (_Word(each) if isinstance(each, int) else each for each in arguments)
        if status := getattr(self._driver, name)(*words):
            raise RuntimeError(f"cannot map a shared tensor: {name} gave CUDA error {status}")

    def open(self, ticket: bytes, offset: int, size: int) -> None:
        _, server, secret, self._size = _TICKET.unpack(ticket)
        self._call("cuMemAddressReserve", ctypes.byref(self._base), self._size, 0, 0, 0)
        count = 0
        while self._mapped < self._size:
            pages = _ask(server, secret, count)
            count += len(pages)
            try:
                for page in pages:
                    self._map(*page)
            finally:
                for _, descriptor in pages:
                    os.close(descriptor)
        access = (ctypes.c_int * 3)(_ON_DEVICE, self._device, _READ_WRITE)
        self._call("cuMemSetAccess", self._base, self._size, access, 1)
        data = (self._base.value + offset, False)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data}

    def _map(self, size: int, descriptor: int) -> None:
        page = _Word()
        self._call(
            "cuMemImportFromShareableHandle", ctypes.byref(page), descriptor, _FILE_DESCRIPTOR
        )
        try:
            self._call("cuMemMap", self._base.value + self._mapped, size, 0, page, 0)
            self._mapped += size
        finally:
            self._call("cuMemRelease", page)

    def __del__(self, torch: Any = torch) -> None:  # which may be after this module has gone
        if self._mapped:
            torch.cuda.synchronize(self._device)
            self._call("cuMemUnmap", self._base, self._mapped)
        if self._base.value:
            self._call("cuMemAddressFree", self._base, self._size)
        torch.UntypedStorage._release_ipc_counter_cuda(*self._counter)


def _open(device: int, ticket: bytes, size: int, offset: int, *rest: Any) -> torch.UntypedStorage:
    counter, counter_offset, event, must_wait = rest
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        stream.query()  # which starts the device's context
        mapping = _Mapping(device, (counter, counter_offset))
        mapping.open(ticket, offset, size)
        if must_wait:
            torch.cuda.Event.from_ipc_handle(device, event).wait(stream)
        return torch.as_tensor(mapping, device=f"cuda:{device}").untyped_storage()


def accept_tickets() -> None:
    original = torch.UntypedStorage._new_shared_cuda

    def new_shared_cuda(*arguments: Any) -> Any:
        return (_open if arguments[1].startswith(_MAGIC) else original)(*arguments)

    torch.UntypedStorage._new_shared_cuda = staticmethod(new_shared_cuda)  # type: ignore[method-assign]
    vars(torch.storage)["_opens_tessalloc_tickets"] = True
