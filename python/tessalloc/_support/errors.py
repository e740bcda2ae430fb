"""The package's own exception."""

import contextlib
from collections.abc import Iterator


class TessallocError(RuntimeError):
    """Tessalloc cannot do what was asked. The message says what to do about it."""


@contextlib.contextmanager
def ending_the_job() -> Iterator[None]:
    """For the import hook: `try: import torch` must not let the job run on without Tessalloc."""
    try:
        yield
    except (TessallocError, ValueError) as error:
        raise SystemExit(f"tessalloc: error: {error}") from None
