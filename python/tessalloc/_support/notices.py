"""Lines for standard error that a job says once, though its ranks and workers all have cause."""

import hashlib
import os
import sys

_SAID = "TESSALLOC_SAID"  # which the processes that this one starts inherit


def say_once(text: str) -> None:
    said = os.environ.get(_SAID, "")
    mark = hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
    if mark not in said:
        os.environ[_SAID] = f"{said} {mark}".strip()
        print(f"tessalloc: {text}", file=sys.stderr, flush=True)


def warn_once(text: str) -> None:
    say_once(f"warning: {text}")
