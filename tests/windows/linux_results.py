"""Run on Linux, this fills a folder with traces, and with what the commands make of them there.

Usage: python tests/windows/linux_results.py FOLDER [short]
"""

import json
import pickle
import shutil
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GIB = 1 << 30


def recorded_trace():
    """Two steps with a block of 5 GiB, as `--record` writes them. See docs/formats.md."""
    allocate, free, step = 1, 2, 4
    events = [(allocate, 5 * GIB), (step, 0), (allocate, 0x1A0D0A), (free, 0), (step, 0)]
    words = [number << 20 | kind for kind, number in events]
    return struct.pack(f"<8s{3 + len(words)}Q", b"\x89TESSTRC", 2, 1, 12 * GIB, *words)


def write_inputs(folder):
    """Sizes and addresses pass 32 bits, which is all that a `long` has on Windows."""
    frames = [{"filename": "C:\\größe\\数据.py", "line": 7, "name": "forward"}]
    actions = [("alloc", 0, 5), ("alloc", 8, 3), ("free_completed", 0, 5), ("alloc", 16, 6)]
    entries = [
        {
            "action": action,
            "addr": (1 << 46) + at * GIB,
            "size": size * GIB,
            "stream": 0,
            "frames": frames,
        }
        for action, at, size in actions
    ]
    snapshot = pickle.dumps({"segments": [], "device_traces": [entries]})
    (folder / "größe 数据.pickle").write_bytes(snapshot)
    shutil.copy(ROOT / "bench/traces/streams.trace.gz", folder)
    (folder / "job.trace").write_bytes(recorded_trace())
    yield ["replay", "größe 数据.pickle", "--capacity", "8GiB"]
    yield ["replay", "job.trace"]
    yield ["replay", "streams.trace.gz", "--capacity", "1.02x", "--pending-steps", "1", "--json"]
    yield ["report", "größe 数据.pickle", "-o", "数据.html"]


def write_further_inputs(folder):
    for trace in sorted(ROOT.glob("bench/traces/**/*.trace.gz")):
        shutil.copy(trace, folder)
    for name in ("classifier", "graphs", "generate", "diffusion"):
        yield ["replay", f"{name}.trace.gz", "--capacity", "1.01x", "--json"]
    yield ["replay", "classifier.trace.gz", "--capacity", "0.9x"]
    yield ["report", "job.trace", "-o", "job.html"]
    yield ["report", "classifier.trace.gz", "--capacity", "0.9x", "-o", "classifier.html"]
    yield ["replay", "größe 数据.pickle", "--capacity", "viel größer"]


def outcome(arguments, folder):
    """The status, the output and the page, byte for byte."""
    command = [sys.executable, "-m", "tessalloc", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, timeout=600)
    found = [str(result.returncode).encode(), result.stdout, result.stderr]
    if arguments[0] == "report":
        found.append((folder / arguments[-1]).read_bytes())
        (folder / arguments[-1]).unlink()
    return [each.decode() for each in found]


def main(folder, is_short):
    folder.mkdir(parents=True, exist_ok=True)
    commands = [*write_inputs(folder), *([] if is_short else write_further_inputs(folder))]
    results = [(arguments, outcome(arguments, folder)) for arguments in commands]
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] == ["short"])
