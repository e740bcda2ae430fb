"""Offsets in CPython's private structures on a 64-bit machine. A new minor version needs a row."""

from typing import NamedTuple


class FrameOffsets(NamedTuple):
    frame_in_state: int  # a PyThreadState's top frame, or its _PyCFrame
    frame_in_cframe: int  # -1 in a version that has none
    code_in_frame: int
    previous_in_frame: int
    instruction_in_frame: int
    locals_in_frame: int


BY_VERSION = {
    (3, 10): FrameOffsets(24, -1, 32, 24, 96, 352),
    (3, 11): FrameOffsets(56, 8, 32, 48, 56, 72),
    (3, 12): FrameOffsets(56, 0, 0, 8, 56, 72),
    (3, 13): FrameOffsets(72, -1, 0, 8, 56, 72),
    (3, 14): FrameOffsets(72, -1, 0, 8, 56, 80),
}
