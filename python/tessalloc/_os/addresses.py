"""Tests a pointer before it is followed."""

import ctypes
import os


def holds_word(address: int) -> bool:
    """The kernel reports a bad address as an error, where reading it would end the process."""
    reading, writing = os.pipe()
    try:
        return address > 0 and os.write(writing, ctypes.c_size_t.from_address(address)) > 0
    except OSError:
        return False
    finally:
        os.close(reading)
        os.close(writing)
