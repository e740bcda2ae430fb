"""Kernels on the simulated GPU compute nothing, so these tests write and read with its own."""

import ctypes

import paddle
import simgpu

MIB = 2**20
gpu = simgpu.controls()
cuda = paddle.device.cuda


def block(mib):
    return paddle.empty([int(mib * MIB) // 4], "float32")


def address(tensor):
    return tensor.value().get_tensor()._ptr()


def _launch(kernel, tensor, seed, stream):
    device = tensor.place.gpu_device_id()
    handle = (stream or cuda.current_stream(device)).cuda_stream
    pointers = map(ctypes.c_void_p, (handle, address(tensor)))
    kernel(device, *pointers, ctypes.c_size_t(4 * tensor.shape[0]), ctypes.c_uint64(seed))
    return tensor


def fill(tensor, seed, stream=None):
    return _launch(gpu.simgpu_fill, tensor, seed, stream)


def verify(tensor, seed, stream=None):
    return _launch(gpu.simgpu_verify, tensor, seed, stream)


def violations():
    return gpu.simgpu_take_violations().decode()
