"""Reads the text format of traces. docs/formats.md describes it."""

from typing import TextIO

from tessalloc.traces.events import LARGEST_FILE, LARGEST_NUMBER, TOO_LARGE, Recording

LONGEST_LINE = 4096
MOST_IDLE_LINES = 1 << 20  # a whole spreadsheet of empty rows
_FORMS = {"a": "a ID BYTES STREAM", "f": "f ID", "r": "r ID STREAM", "m": "m step|eval|train|epoch"}
_FIELD_COUNTS = {kind: len(form.split()) for kind, form in _FORMS.items()}


def _number(text: str) -> int:
    if not (text.isascii() and text.isdigit()) or (number := int(text)) > LARGEST_NUMBER:
        raise ValueError(f"{text[:40]!r} is not a whole number from 0 to 2^64 - 1")
    return number


def _fields(line: str) -> list[str]:
    """Split by blanks, or as a spreadsheet saves them; never by both, or 1,024 would be two."""
    content = line.partition("#")[0].lower().replace('"', "")
    for separator in ";,":
        if separator in content:
            cells = [cell.strip() for cell in content.rstrip(separator + " \t\n").split(separator)]
            return cells if len(cells) > 1 else cells[0].split()
    return content.split()


def _add(recording: Recording, fields: list[str]) -> None:
    kind = fields[0]
    if kind not in _FORMS:
        raise ValueError(f"expected one of {', '.join(f'`{form}`' for form in _FORMS.values())}")
    if len(fields) != _FIELD_COUNTS[kind]:
        raise ValueError(f"expected `{_FORMS[kind]}`")
    if kind == "a":
        recording.allocate(_number(fields[1]), _number(fields[2]), _number(fields[3]))
    elif kind == "f":
        recording.free(_number(fields[1]))
    elif kind == "r":
        recording.record_stream(_number(fields[1]), _number(fields[2]))
    else:
        recording.mark(fields[1])


def read_trace(lines: TextIO) -> Recording:
    recording = Recording()
    characters = idle_lines = 0
    for number, line in enumerate(iter(lambda: lines.readline(LONGEST_LINE + 1), ""), start=1):
        try:
            if len(line.rstrip("\n")) > LONGEST_LINE:
                raise ValueError(f"it is longer than {LONGEST_LINE} characters")
            if (characters := characters + len(line)) > LARGEST_FILE:
                raise ValueError(TOO_LARGE)
            if fields := _fields(line):
                _add(recording, fields)
            elif (idle_lines := idle_lines + 1) > MOST_IDLE_LINES + 4 * len(recording):
                raise ValueError(
                    f"the lines without an event are over the limit of {MOST_IDLE_LINES:,}"
                )
        except ValueError as error:
            raise ValueError(f"line {number}: {error}: {line.strip()[:60]!r}") from None
    return recording
