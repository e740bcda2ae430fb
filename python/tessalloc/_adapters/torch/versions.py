"""The releases of torch that versions.txt lists."""

from pathlib import Path


def _tested_with(route: str) -> tuple[str, ...]:
    rows = map(str.split, Path(__file__).with_suffix(".txt").read_text().splitlines())
    return tuple(row[0] for row in rows if route in row and row[0] != "#")


SHIM, PLUGGABLE = _tested_with("shim"), _tested_with("pluggable")
# Such as "2.10", since a shim is also compiled for any other patch release.
OLDEST_SHIM, NEWEST = (version.rpartition(".")[0] for version in (SHIM[0], SHIM[-1]))
