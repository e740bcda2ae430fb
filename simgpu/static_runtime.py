"""Finds the entry points of a CUDA runtime that is linked into a stripped x86-64 library.

Each one tells profilers its own name, so it is the function that refers to that string.
"""

import mmap
import re
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile

_NAME = re.compile(rb"cuda(?!Error)[A-Z][A-Za-z0-9]+(?:_v2)?(?=\0)")
# lea, movq or movhps, with an address relative to the next instruction.
_LOAD = re.compile(rb"[\x8d\x7e\x16][\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=(....))", re.DOTALL)
_RELOCATION = np.dtype([("slot", "<u8"), ("kind", "<u8"), ("target", "<u8")])
_RELATIVE = 8
_UNWIND_HEADER_BYTES = 12


def entry_points(library: Path) -> dict[str, int]:
    """Each one's offset from where the library is loaded."""
    with library.open("rb") as file:
        image = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        sections = {section.name: section.header for section in ELFFile(file).iter_sections()}

    def search(pattern: re.Pattern[bytes], name: str):
        section = sections[name]
        for match in pattern.finditer(
            image, section.sh_offset, section.sh_offset + section.sh_size
        ):
            yield match.start() - section.sh_offset + section.sh_addr, match

    def table(name: str, kind: np.dtype, skip: int = 0):
        start = sections[name].sh_offset
        return np.frombuffer(image[start + skip : start + sections[name].sh_size], kind)

    names = {address: match[0].decode() for address, match in search(_NAME, ".rodata")}
    for slot, kind, target in table(".rela.dyn", _RELOCATION).tolist():
        if kind == _RELATIVE and target in names:
            names[slot] = names[target]
    unwinding = table(".eh_frame_hdr", np.dtype("<i4"), _UNWIND_HEADER_BYTES)
    functions = unwinding[::2].astype(np.int64) + sections[".eh_frame_hdr"].sh_addr

    named: dict[int, set[str]] = {}
    for address, match in search(_LOAD, ".text"):
        target = (
            address + len(match[0] + match[1]) + int.from_bytes(match[1], "little", signed=True)
        )
        if target in names:
            function = int(functions[np.searchsorted(functions, address, "right") - 1])
            named.setdefault(function, set()).add(names[target])

    # Paddle's own functions name some in their messages, but are linked ahead of the runtime.
    return {min(found): function for function, found in sorted(named.items()) if len(found) == 1}
