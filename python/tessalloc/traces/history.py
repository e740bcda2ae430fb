"""Turns a snapshot's history into a recording, and notes where it falls short of the job."""

from typing import NamedTuple

from tessalloc._diagnosis import stacks
from tessalloc._diagnosis.stacks import Frame, Stack
from tessalloc.traces import caveats
from tessalloc.traces.events import LARGEST_BLOCK, LARGEST_NUMBER, Recording

ALLOCATE, FREE, REFUSAL, FINAL = "alloc", "free", "oom", "final"
_DEEPEST = 512
_LONGEST_NAME = 1024


class Entry(NamedTuple):
    action: str
    address: int
    size: int
    stream: int
    frames: object = None  # as the file has them
    microseconds: int = 0


def _python_frame(frame: object) -> Frame | None:
    if not isinstance(frame, dict):
        return None
    file, line, name = frame.get("filename"), frame.get("line"), frame.get("name")
    if not (isinstance(file, str) and isinstance(name, str) and isinstance(line, int)):
        return None
    if not (0 <= line < 2**32 and (file.endswith(".py") or file.startswith("<"))):
        return None
    return Frame(file[-_LONGEST_NAME:].replace("\\", "/"), line, name[:_LONGEST_NAME])


class _Converter:
    def __init__(self, has_stacks: bool) -> None:
        self.recording = Recording()
        self._details, self._has_stacks = self.recording.details, has_stacks
        # By ids first, since PyTorch shares its frames and its lists of them.
        self._by_list: dict[int, int] = {}
        self._by_identity: dict[tuple[int, ...], int] = {}
        self._frames: dict[int, Frame | None] = {}
        self._by_frames: dict[tuple[Frame, ...], int] = {}
        self._is_stepping = False

    def _frame(self, frame: object) -> Frame | None:
        if id(frame) not in self._frames:
            self._frames[id(frame)] = _python_frame(frame)
        return self._frames[id(frame)]

    def stack_key(self, entry: Entry) -> int:
        # Autograd's threads have no Python frames, and neither has what came before the history.
        is_backward = self._has_stacks and entry.action in (ALLOCATE, REFUSAL)
        if not (isinstance(entry.frames, list) and (entry.frames or is_backward)):
            return 0
        if id(entry.frames) not in self._by_list:
            self._by_list[id(entry.frames)] = self._key_of(entry.frames[:_DEEPEST])
        return self._by_list[id(entry.frames)]

    def _key_of(self, written: list[object]) -> int:
        identity = tuple(map(id, written))
        if identity not in self._by_identity:
            frames = tuple(filter(None, map(self._frame, written)))
            if frames not in self._by_frames:
                self._by_frames[frames] = len(self._by_frames) + 1
                self._details.stacks[self._by_frames[frames]] = Stack(frames)
            self._by_identity[identity] = self._by_frames[frames]
        return self._by_identity[identity]

    def allocate(self, entry: Entry) -> None:
        self.recording.allocate(entry.address, entry.size, entry.stream)
        self._details.stack_keys[-1] = 0 if entry.action == FREE else self.stack_key(entry)

    def note_activity(self, entry: Entry) -> None:
        """A step ends with the first request after an optimizer's."""
        stack = self._details.stacks.get(self.stack_key(entry))
        is_stepping = stack is not None and stack.activity == stacks.STEPPING
        if self._is_stepping and not is_stepping:
            self.recording.mark("step")
        self._is_stepping = is_stepping

    def play(self, entries: list[Entry]) -> int:
        """Returns how many entries contradict earlier ones."""
        recording, contradictions = self.recording, 0
        began = latest = next((each.microseconds for each in entries if each.microseconds), 0)
        for entry in entries:
            if entry.microseconds > latest or (began and not self._details.times):
                latest = max(latest, entry.microseconds)
                self._details.times.extend((len(recording), latest - began))
            if entry.action == REFUSAL:
                continue
            is_live = entry.address in recording.live
            contradictions += is_live == (entry.action == ALLOCATE)
            if is_live:
                recording.free(entry.address)
            if entry.action == ALLOCATE:
                self.note_activity(entry)
                self.allocate(entry)
        return contradictions


def _final_refusal(entries: list[Entry]) -> int | None:
    """The place of a refusal after which the job did next to nothing."""
    requests = 0
    for index in reversed(range(len(entries))):
        if entries[index].action == REFUSAL:
            return index
        if (requests := requests + (entries[index].action == ALLOCATE)) > caveats.AFTERMATH:
            break
    return None


def convert(entries: list[Entry], final: list[Entry], has_final_state: bool) -> Recording:
    converter = _Converter(any(entry.frames for entry in entries))
    recording, notes = converter.recording, converter.recording.details.caveats

    # The history may start late. What it frees first, or never mentions, was live all along.
    seen: set[int] = set()
    for entry in (*entries, *final):
        if entry.action in (FREE, FINAL) and entry.address not in seen:
            converter.allocate(entry)
        seen.add(entry.address)
    if not entries:
        notes.append(caveats.NO_HISTORY)
    elif recording.peak_live_bytes:
        notes.append(caveats.begins_in_mid_run(recording.peak_live_bytes))

    last = _final_refusal(entries)
    lost = converter.play(entries[:last])
    if last is not None:
        refused = entries[last]
        recording.end_with(len(recording), LARGEST_NUMBER, min(refused.size, LARGEST_BLOCK))
        recording.details.stack_keys[-1] = converter.stack_key(refused)
        notes.append(caveats.ends_in_refusal(refused.size))
    elif has_final_state:
        lost += len(recording.live.keys() ^ {block.address for block in final})
        for block in final:
            if block.address not in recording.live:
                converter.allocate(block)
    if caught := [entry.size for entry in entries[:last] if entry.action == REFUSAL]:
        notes.append(caveats.caught_refusals(len(caught), max(caught)))
    if lost:
        notes.append(caveats.lost_events(lost))
    return recording
