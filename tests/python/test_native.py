"""The package's copies of C structs and numbers agree with the headers."""

import ctypes

from conftest import run
from programs import succeeded
from simgpu import ROOT
from tessalloc._native import structs
from tessalloc._os import libraries
from tessalloc.traces import events

INCLUDE = ROOT / "allocator/include"
C_TYPES = {
    ctypes.c_int: "int",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_double: "double",
}


def claims():
    """C expressions that must be true."""
    for module in (structs, libraries):
        for mirror in vars(module).values():
            if not (isinstance(mirror, type) and issubclass(mirror, ctypes.Structure)):
                continue
            yield f"sizeof({mirror.c_name}) == {ctypes.sizeof(mirror)}"
            for name, kind in mirror._fields_:
                member = f"(({mirror.c_name}*)0)->{name}"
                yield f"offsetof({mirror.c_name}, {name}) == {getattr(mirror, name).offset}"
                yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
                if kind in C_TYPES:
                    yield f"_Generic({member}, {C_TYPES[kind]}: 1, default: 0)"
    for name, value in vars(structs).items():
        if name.isupper() and isinstance(value, int):
            yield f"TESSALLOC_{name} == {value}"
    kinds = {name: getattr(events, name) for name in ("ALLOCATE", "FREE", "RECORD_STREAM")}
    for name, value in (kinds | events.MARKS).items():
        yield f"TESSALLOC_EVENT_{name.upper()} == {value}"
    yield "sizeof(tessalloc_event) == 32"


def test_the_compiler_confirms_each_field_and_number(script):
    headers = ["dlfcn.h", "malloc.h", *(path.relative_to(INCLUDE) for path in INCLUDE.rglob("*.h"))]
    lines = [f"#include <{header}>" for header in headers]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims()]
    assert sum("offsetof(tessalloc_stats" in line for line in lines) > 20
    source = script("\n".join(lines), "mirrors.c")
    succeeded(run("cc", "-D_GNU_SOURCE", "-fsyntax-only", f"-I{INCLUDE}", source))
