"""A sequence of requests, in the form that the replay engine takes."""

from array import array

ALLOCATE, FREE, RECORD_STREAM = 0, 1, 2
MARKS = {"step": 3, "eval": 4, "epoch": 5}
LARGEST_NUMBER = 2**64 - 1
LARGEST_BLOCK = 2**50
_WORDS_PER_EVENT = 4


class Recording:
    """Checks each event as it is added, and raises ValueError for one that cannot have happened."""

    def __init__(self) -> None:
        self.words = array("Q")
        self.live: dict[int, int] = {}
        self.peak_live_bytes = 0
        self._live_bytes = 0

    def __len__(self) -> int:
        return len(self.words) // _WORDS_PER_EVENT

    def allocate(self, block: int, size: int, stream: int) -> None:
        if block in self.live:
            raise ValueError(f"block {block} is already live")
        if size > LARGEST_BLOCK:
            raise ValueError(f"{size} bytes is over the limit of 1 PiB")
        self.words.extend((ALLOCATE, block, size, stream))
        self.live[block] = size
        self._live_bytes += size
        self.peak_live_bytes = max(self.peak_live_bytes, self._live_bytes)

    def free(self, block: int) -> None:
        self._require_live(block)
        self._live_bytes -= self.live.pop(block)
        self.words.extend((FREE, block, 0, 0))

    def record_stream(self, block: int, stream: int) -> None:
        self._require_live(block)
        self.words.extend((RECORD_STREAM, block, 0, stream))

    def mark(self, name: str) -> None:
        if name not in MARKS:
            raise ValueError(f"a mark is one of {', '.join(MARKS)}")
        self.words.extend((MARKS[name], 0, 0, 0))

    def size_at(self, event: int) -> int:
        return self.words[event * _WORDS_PER_EVENT + 2]

    def marks_before(self, event: int, name: str) -> int:
        return self.words[: event * _WORDS_PER_EVENT : _WORDS_PER_EVENT].count(MARKS[name])

    def _require_live(self, block: int) -> None:
        if block not in self.live:
            raise ValueError(f"block {block} is not live")
