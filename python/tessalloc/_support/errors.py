"""The package's own exception."""


class TessallocError(RuntimeError):
    """Tessalloc cannot do what was asked. The message says what to do about it."""
