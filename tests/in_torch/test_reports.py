"""The patterns of failures that PyTorch's users have reported, scaled to 1 GiB. Those of a
neighbour's cudaMalloc and of sharing are in test_neighbours.py and test_sharing.py."""

import ctypes
import random

import torch

import probes
import tessalloc
from helpers import MIB, empty, fill_device, gpu


def assert_tight():
    stats = tessalloc.stats()
    assert stats["peak_reserved_bytes"] <= 1.05 * stats["peak_live_bytes"] + 4 * MIB
    assert (stats["ooms"], stats["cache_flushes"]) == (0, 0)


def test_survivors_in_a_huge_freed_block_do_not_pin_it():
    """pytorch/pytorch#35901"""
    survivors = []
    for _ in range(4):
        empty(700 * MIB)
        survivors += [empty(size * MIB) for size in (11, 14, 18)]
    assert_tight()


def test_training_alternates_with_larger_validation_batches():
    """huggingface/pytorch-image-models#80"""
    metrics = []
    for _ in range(40):
        for scale in (1, 1, 1, 4):
            activations = [empty(scale * size * MIB) for size in (90, 60, 45, 25, 7)]
            metrics.append(empty(4000))
            del activations
    assert_tight()


def test_ascending_lengths():
    """rapidsai/crossfit#18"""
    for length in range(20, 330, 7):
        batch = [empty(length * MIB + 1) for _ in range(3)]
        del batch
    assert_tight()


def test_a_new_length_in_every_batch():
    """PaddlePaddle/Paddle#36189"""
    draw = random.Random(4)
    for _ in range(300):
        frames = draw.randrange(100, 1600)
        layers = [empty(frames * width * 1024) for width in (200, 80, 80, 160, 40)]
        del layers
    assert_tight()


def test_new_streams_on_every_step_hoard_nothing():
    """vllm-project/vllm#52951"""
    for _ in range(300):
        buffers = []
        for _ in range(2):
            with torch.cuda.stream(torch.cuda.Stream()):
                buffers.append(empty(100 * MIB))
        del buffers
    assert_tight()


def test_new_external_streams_on_every_step_hoard_little():
    for _ in range(300):
        handle = ctypes.c_void_p()
        gpu.cudaStreamCreate(ctypes.byref(handle))
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            empty(100 * MIB)[:1024].zero_()
        gpu.cudaStreamDestroy(handle)
    assert torch.cuda.max_memory_reserved() <= 300 * MIB
    assert gpu.simgpu_reservations() <= 3


def test_a_recorded_split_block_is_found_on_a_full_device():
    """pytorch/pytorch#189504"""
    empty(100 * MIB)
    recorded, side = empty(40 * MIB), torch.cuda.Stream()
    rest = fill_device(2 * MIB)
    gpu.simgpu_hold_work(1)
    with torch.cuda.stream(side):
        recorded[:MIB].zero_()
    recorded.record_stream(side)
    del recorded
    empty(40 * MIB)[:MIB].zero_()
    assert len(rest) * 2 + 40 == 1024


def test_large_blocks_freed_behind_a_small_survivor():
    """pytorch/pytorch#123548, with the setting that made merged holes unusable"""
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:128")
    for _ in range(100):
        blocks = [empty(100 * MIB) for _ in range(3)]
        survivor = empty(6 * MIB)
        del blocks
    assert survivor.is_cuda
    assert_tight()


def test_peak_statistics_and_cudnns_workspace_query():
    """pytorch/pytorch#133281, rapidsai/rmm#1362. cuDNN itself cannot run here."""
    kept = [empty(64 * MIB) for _ in range(12)][::2]
    assert torch.cuda.max_memory_allocated() == 12 * 64 * MIB
    assert probes.load("c10_probe").largest_block() == (1024 - 64 * len(kept)) * MIB
