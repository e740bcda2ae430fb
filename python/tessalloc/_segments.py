"""Which kind of device memory the settings ask for."""

import os
import re


def are_mapped(settings: str) -> bool:
    """False for `segments:plain`. The core has checked `settings` and TESSALLOC_CONF by now."""
    text = f"{os.environ.get('TESSALLOC_CONF', '')},{settings}".lower()
    return re.findall(r"segments\W+(\w+)", text)[-1:] != ["plain"]
