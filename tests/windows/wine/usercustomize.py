"""Makes wine refuse a second first instance of a pipe, as Windows does.

scripts/wine.sh puts this folder on PYTHONPATH, so it reaches every Python that a test starts.
"""

import _winapi

_create_pipe = _winapi.CreateNamedPipe


def _exists(address):
    try:
        _winapi.WaitNamedPipe(address, 1)
    except OSError as error:
        return error.winerror == _winapi.ERROR_SEM_TIMEOUT  # all its instances are busy
    return True


def _create_pipe_as_windows_does(address, mode, *options):
    if not mode & _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE:
        return _create_pipe(address, mode, *options)
    import ctypes

    kernel32 = ctypes.WinDLL("kernel32")
    mutex = kernel32.CreateMutexW(None, False, "first instances of pipes")
    _winapi.WaitForSingleObject(mutex, _winapi.INFINITE)
    try:
        if _exists(address):
            raise ctypes.WinError(5)  # ERROR_ACCESS_DENIED
        return _create_pipe(address, mode, *options)
    finally:
        kernel32.ReleaseMutex(mutex)
        _winapi.CloseHandle(mutex)


_winapi.CreateNamedPipe = _create_pipe_as_windows_does
