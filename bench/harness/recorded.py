"""Turns a trace of a real job into a program."""

from bench.harness.program import Kind, Program, Tensor
from tessalloc.traces.events import ALLOCATE, FREE, MARKS, RECORD_STREAM, Recording

ENDS = {MARKS["step"]: Kind.END_STEP, MARKS["epoch"]: Kind.END_EPOCH}
PLAYERS_STREAMS = 64


def program_of_trace(recording: Recording, timed: bool) -> Program:
    """A trace has no operators, so if it is `timed`, each request counts as one that reads as much
    as it writes. Without their arithmetic they are quicker than real ones, and hide less of the
    allocator. Otherwise there are only requests and steps, which RMM and a real GPU can play."""
    program = Program()
    allocate = program.result if timed else program.empty
    tensors: dict[int, Tensor] = {}
    streams = {0: 0}

    def number(stream: int) -> int:
        return streams.setdefault(stream, len(streams) % PLAYERS_STREAMS)

    for index, (kind, block, size, stream) in enumerate(recording.events()):
        if timed and index == len(recording) // 2:
            program.add(Kind.END_WARM_UP)
        if kind == ALLOCATE:
            program.use_stream(number(stream))
            tensors[block] = allocate("recorded", size)
        elif kind == FREE:
            program.free(tensors.pop(block))
        elif kind == RECORD_STREAM and timed:
            program.record_stream(tensors[block], number(stream))
        elif kind in ENDS:
            program.add(ENDS[kind])
    return program
