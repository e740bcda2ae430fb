"""Fills the device, frees into the cache, and prints the errors of other libraries' requests."""

import contextlib
import ctypes
import json

import torch

import probes
import simgpu

total = torch.cuda.mem_get_info()[1]
libraries = {"dynamic": probes.load("neighbour")}
if not simgpu.active():  # NVIDIA's runtime cannot start on the simulated GPU
    libraries["static"] = probes.load("static_neighbour")


def fill_and_free():
    tensors = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            tensors.append(torch.empty(total // 200, dtype=torch.uint8, device="cuda"))


errors = {}
for linkage, library in libraries.items():
    for way in ("by_runtime", "by_driver", "by_handle"):
        fill_and_free()
        errors[f"{linkage} {way}"] = getattr(library, way)(ctypes.c_size_t(total >> 23 << 21))
fill_and_free()
square = torch.ones(64, 64, device="cuda")
(square @ square).sum().item()  # starts cuBLAS and loads kernels, which the headroom is for
print(json.dumps(errors))
