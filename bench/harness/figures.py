"""How the suites search for a figure, and print it."""

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Figures = dict[str, Any]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def safe_ratio(falling: Sequence[float], fits: Callable[[float], bool]) -> float | None:
    """The lowest from which every larger one tried also fits."""
    safe = None
    for ratio in falling:
        if not fits(ratio):
            break
        safe = ratio
    return safe


def capacity_cell(falling: Sequence[float], figures: Figures, with_reserved: bool = True) -> str:
    safe = str(figures["safe"] or f"over {falling[0]}")
    return f"{safe} ({figures['reserved']:.2f})" if with_reserved else safe


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned, and valid Markdown."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print(flush=True)
