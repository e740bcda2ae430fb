"""libtessalloc, through ctypes."""
