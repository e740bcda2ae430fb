"""Work is held back here, and the simulator reports any reuse or unmapping under it."""

import ctypes

import pytest
from kernels import MIB, address, block, cuda, fill, gpu, verify

import tessalloc


@pytest.fixture(autouse=True)
def held_work():
    gpu.simgpu_hold_work(1)


def test_temporaries_under_a_guard_are_reused_at_once():
    with cuda.stream_guard(cuda.Stream()):
        assert len({address(fill(block(64), seed)) for seed in range(5)}) == 1


def test_memory_of_one_stream_reaches_another_behind_its_work():
    side = cuda.Stream()
    for seed in range(4):
        verify(fill(block(700), seed), seed)
        with cuda.stream_guard(side):
            verify(fill(block(700), seed + 10), seed + 10)


@pytest.mark.parametrize("then", ["reuse", "empty_cache"])
def test_a_tensor_that_was_used_under_a_guard_waits_for_that_stream(then):
    side, tensor = cuda.Stream(), block(700)
    with cuda.stream_guard(side):
        verify(fill(tensor, 1), 1)
    del tensor
    fill(block(700), 2) if then == "reuse" else cuda.empty_cache()


def test_a_tensor_that_is_freed_under_a_guard_waits_for_that_stream():
    side, tensor = cuda.Stream(), block(700)
    with cuda.stream_guard(side):
        verify(fill(tensor, 1), 1)
        del tensor
    fill(block(700), 2)


def test_a_prefetched_batch_waits_for_the_step_that_read_it():
    side = cuda.Stream()
    with cuda.stream_guard(side):
        batch = fill(block(700), 1)
    cuda.current_stream().wait_stream(side)
    verify(batch, 1)
    with cuda.stream_guard(side):
        del batch
        fill(block(700), 2)


def test_a_tensor_may_outlive_its_stream():
    tensors = []
    for seed in range(6):
        with cuda.stream_guard(cuda.Stream()):
            tensors.append(fill(block(150), seed))
    for seed, tensor in enumerate(tensors):
        verify(tensor, seed)
    del tensors, tensor
    fill(block(950), 9)


def free_under_a_reader(mib, stream):
    """What happens to a collective's buffer. Python has no way to it before Paddle 3."""
    library = ctypes.CDLL(str(tessalloc.paddle.find().library))
    tensor, first_gpu = block(1), (ctypes.c_int8 * 16)(0, 2)
    holder = (ctypes.c_void_p * 2)()  # a shared_ptr: the object, and its counts
    allocate = library._ZN6paddle6memory11AllocSharedERKN3phi5PlaceEm
    allocate(holder, first_gpu, ctypes.c_size_t(mib * MIB))
    dense = tensor.value().get_tensor()
    native = ctypes.c_void_p.from_address(id(dense) + object.__basicsize__)
    library._ZN3phi11DenseTensor11ResetHolderERKSt10shared_ptrINS_10AllocationEE(native, holder)
    fill(tensor, 1, stream)
    record = "_ZN6paddle6memory12RecordStreamESt10shared_ptrIN3phi10AllocationEEP11CUstream_st"
    library[record](holder, ctypes.c_void_p(stream.cuda_stream))
    ctypes.c_int.from_address(holder[1] + 8).value -= 1  # which leaves the tensor's


def test_a_full_device_waits_for_a_block_that_paddle_holds_for_a_reader():
    side = cuda.Stream()
    free_under_a_reader(700, side)
    assert tessalloc.stats()["live_bytes"] == cuda.memory_allocated() + 700 * MIB
    verify(fill(block(700), 2), 2)
