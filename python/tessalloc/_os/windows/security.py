"""Keeps kernel objects to this user."""

import ctypes
import functools
import sys
from ctypes import POINTER, byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR

from tessalloc._os.windows import kernel32

assert sys.platform == "win32"

READ_CONTROL = 0x20000
_OWNER_RIGHTS = "S-1-3-4"
_SDDL_REVISION_1 = 1
_SE_KERNEL_OBJECT, _OWNER_SECURITY_INFORMATION = 6, 1
_THIS_PROCESS_TOKEN = -4
_TOKEN_USER, _TOKEN_SESSION_ID, _TOKEN_ELEVATION = 1, 12, 20
_LONGEST_SID = 68

_function = functools.partial(kernel32.function, library="advapi32")
_parse_descriptor = _function(
    "ConvertStringSecurityDescriptorToSecurityDescriptorW", BOOL, LPCWSTR, DWORD, *[c_void_p] * 2
)
_get_security = _function(
    "GetSecurityInfo", DWORD, HANDLE, DWORD, DWORD, *[c_void_p] * 5, raises=False
)
_sid_as_text = _function("ConvertSidToStringSidW", BOOL, c_void_p, POINTER(LPWSTR))
_ask_token = _function("GetTokenInformation", BOOL, HANDLE, DWORD, c_void_p, DWORD, POINTER(DWORD))
_local_free = kernel32.function("LocalFree", c_void_p, c_void_p, raises=False)


class _Attributes(ctypes.Structure):
    c_name = "SECURITY_ATTRIBUTES"
    _fields_ = [("nLength", DWORD), ("lpSecurityDescriptor", c_void_p), ("bInheritHandle", BOOL)]


_attributes: dict[int, _Attributes] = {}


def _text_of(sid: c_void_p) -> str:
    text = LPWSTR()
    _sid_as_text(sid, text)
    try:
        return str(text.value)
    finally:
        _local_free(text)


def _of_this_process(kind: int, size: int) -> ctypes.Array[ctypes.c_char]:
    answer = ctypes.create_string_buffer(size)
    _ask_token(_THIS_PROCESS_TOKEN, kind, answer, size, DWORD())
    return answer


def user() -> str:
    """The user's security identifier, such as S-1-5-21-1-2-3-1001."""
    found = _of_this_process(_TOKEN_USER, 16 + _LONGEST_SID)  # a TOKEN_USER, and the SID behind it
    return _text_of(c_void_p.from_buffer(found))


def only_this_user(rights: int) -> int:
    """The address of SECURITY_ATTRIBUTES that give this user those rights, and nobody any other."""
    if rights not in _attributes:
        # An elevated process would make Administrators the owner. Without an entry for the
        # owner's rights, the owner could always give itself more.
        owner, descriptor = user(), c_void_p()
        text = f"O:{owner}D:P(A;;{rights:#x};;;{owner})(A;;{READ_CONTROL:#x};;;{_OWNER_RIGHTS})"
        _parse_descriptor(text, _SDDL_REVISION_1, byref(descriptor), None)
        _attributes.setdefault(rights, _Attributes(ctypes.sizeof(_Attributes), descriptor, False))
    return ctypes.addressof(_attributes[rights])


def is_owned_by_this_user(handle: int) -> bool:
    """Anyone can choose a name, but only this user and administrators can choose that owner."""
    owner, descriptor = c_void_p(), c_void_p()
    wanted = (_SE_KERNEL_OBJECT, _OWNER_SECURITY_INFORMATION)
    if error := _get_security(handle, *wanted, byref(owner), None, None, None, byref(descriptor)):
        raise ctypes.WinError(error)
    try:
        return bool(owner) and _text_of(owner) == user()
    finally:
        _local_free(descriptor)


@functools.cache
def session_and_elevation() -> tuple[int, int]:
    """A user's processes that agree in these see the same sections, and may open each other."""
    session, elevation = (
        DWORD.from_buffer(_of_this_process(kind, 4)).value
        for kind in (_TOKEN_SESSION_ID, _TOKEN_ELEVATION)
    )
    return session, int(bool(elevation))
