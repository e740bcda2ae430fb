"""Takes the place of PyTorch's CUDA kernels, on every thread and below autograd and autocast.

The CUDA kernel still runs. It computes nothing, but checks its arguments and allocates its results
and temporaries as on a real device. The CPU's kernel then fills the results in.
"""

import contextlib
import functools
import itertools
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload

import simgpu.shape_only  # noqa: F401 (the CUDA side of convolutions)
from simgpu.computing import by_mode, machine, on_host

aten = torch.ops.aten

# They touch no bytes, or only through copies that the machine sees by itself.
_LEFT_ALONE = {"_local_scalar_dense", "record_stream", "resize_", "set_", "is_set_to", "is_pinned"}
_LEFT_ALONE |= {"_efficientzerotensor", "_fused_sdp_choice", "_pin_memory", "_resize_output_"}
_LEFT_ALONE |= {"_use_cudnn_ctc_loss"}
_ALLOCATORS = {"empty", "empty_strided"}
# They have one kernel for all devices, which launches without going through the dispatcher.
_LAUNCHING_COMPOSITES = ["aten::copy_"]
# Their CUDA kernels need cuSOLVER or cuFFT, which do not start here.
_NEEDS_A_LIBRARY = re.compile(r"_fft_|linalg_(?!vector_norm|cross)|cholesky|geqrf|ormqr|r_solve")
# Their schemas do not say that they write the running statistics.
_BATCH_NORMS = {"native_batch_norm", "batch_norm_update_stats"}

_CAN_REPLACE_KERNELS = hasattr(torch.library, "get_kernel")  # from torch 2.9
_libraries: list[torch.library.Library] = []


class _Thread(threading.local):
    operator: bytes | None = None  # whose CUDA kernel is running


_thread = _Thread()
_captured_draws = itertools.count(1)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _offset_of(generator: torch.Generator) -> int:
    if hasattr(generator, "get_offset"):  # from torch 2.1
        return generator.get_offset()
    return int(generator.get_state()[-8:].view(torch.int64))


class _Call:
    """An operator with its arguments."""

    def __init__(self, operator: "_Operator", args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.operator, self.args, self.kwargs = operator, list(args), kwargs
        self.named = dict(zip(operator.parameters, args, strict=False)) | kwargs
        for index, value in enumerate(args):
            if index in operator.tensor_positions and isinstance(value, int | float | complex):
                self.args[index] = self._wrap(value)
        written = operator.written
        if operator.base_name in _BATCH_NORMS and self.named.get("training", True):
            written = written | {"running_mean", "running_var"}
        if "grad_scale" in operator.parameters and self.named.get("grad_scale") is None:
            written = written - {"grads"}  # a fused optimizer writes them only to unscale them
        self.writes = [*_tensors([v for name, v in self.named.items() if name in written])]
        self.reads = [*_tensors([v for name, v in self.named.items() if name not in written])]

    def _wrap(self, number: complex) -> torch.Tensor:
        """Python sees a number where the dispatcher had a tensor that promotes as a number does."""
        other = next(_tensors(list(self.named.values())), None)
        dtype = None if other is None else torch.result_type(other, number)
        if other is not None and other.dim() and other.dtype == dtype:
            exact = {float: torch.double, int: torch.long, complex: torch.cdouble}
            dtype = exact.get(type(number), dtype)
        return torch.full((), number, dtype=dtype, device=on_host.CPU)

    def device(self, made: Any) -> int:
        on_device = (t for t in (*self.writes, *_tensors(made), *self.reads) if t.is_cuda)
        return next((t.get_device() for t in on_device), torch._C._cuda_getDevice())

    def new_results(self, made: Any) -> list[torch.Tensor]:
        results = made if len(self.operator.new_results) > 1 else [made]
        return [*_tensors(list(itertools.compress(results, self.operator.new_results)))]

    def computation(self, device: int, draw: int = 0) -> Callable[[], Any]:
        """It holds no CUDA tensor, so a graph can keep it."""
        kernel = on_host.kernel(self.operator.overload)
        args = on_host.alias(self.args)
        kwargs = {name: on_host.alias(value) for name, value in self.kwargs.items()}
        if not self.operator.is_random:
            return lambda: kernel(*args, **kwargs)
        source = self.named.get("generator") or torch.cuda.default_generators[device]
        del args[self.operator.generator_position :]

        def compute() -> Any:
            # The CUDA generator's state decides, so that saving and restoring it works.
            seed = hash((source.initial_seed(), _offset_of(source), draw)) % 2**63
            return kernel(*args, **kwargs | {"generator": torch.Generator().manual_seed(seed)})

        return compute


class _Operator:
    def __init__(self, overload: OpOverload, cuda_kernel: Callable[..., Any]):
        self.overload, self.cuda_kernel = overload, cuda_kernel
        if overload in (aten.pow.Scalar, aten.pow.Scalar_out):
            self.cuda_kernel = _allocate_powers

    @functools.cached_property
    def _described(self) -> bool:
        """Put off, since a job calls few of the operators."""
        schema = self.overload._schema
        self.name, self.base_name = schema.name.encode(), schema.name.partition("::")[2]
        self.parameters = [each.name for each in schema.arguments]
        self.tensor_positions = {
            index for index, each in enumerate(schema.arguments) if str(each.type) == "Tensor"
        }
        self.written = {
            each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write
        }
        self.outs = [each.name for each in schema.arguments if each.is_out]
        self.new_results = [each.alias_info is None for each in schema.returns]
        self.needs_a_library = bool(_NEEDS_A_LIBRARY.search(self.base_name))
        self.is_random = on_host.takes_generator(self.overload)
        self.generator_position = [*self.parameters, "generator"].index("generator")
        return True

    def __call__(self, keys: object, /, *args: Any, **kwargs: Any) -> Any:
        assert self._described
        with torch._C.DisableTorchFunction():
            call = _Call(self, args, kwargs)
            run = functools.partial(self.cuda_kernel, keys, *call.args, **kwargs)
            if _thread.operator:  # a step of another operator, perhaps on its temporaries
                made = run()
                writes = call.writes + call.new_results(made)
                machine.launch(_thread.operator, call.device(made), call.reads, writes)
                return made
            if self.base_name in _ALLOCATORS:
                return run()
            if self.base_name == "copy_" and args[0].device != args[1].device:
                return _copy_between_devices(run, *args[:2])
            with _below_autograd():
                return self._compute(call, run)

    def _compute(self, call: _Call, run: Callable[[], Any]) -> Any:
        if self.needs_a_library:
            return self._compute_before_allocating(call, waits=False)
        _thread.operator, failure = self.name, None
        machine.begin_operator(self.name)
        try:
            made = run()
        except Exception as error:
            failure = error.with_traceback(None)
        finally:
            _thread.operator = None
            read_back = machine.end_operator()
        if read_back:
            return self._compute_before_allocating(call, waits=True)
        if failure:
            try:
                raise failure
            finally:
                del failure  # or a cycle would keep the arguments alive

        device, results = call.device(made), call.new_results(made)
        if torch._C._cuda_isCurrentStreamCapturing():
            compute = call.computation(device, next(_captured_draws))
            replay = functools.partial(_compute_into, on_host.alias(results), compute)
            machine.launch(self.name, device, call.reads, call.writes + results, replay)
            return made
        machine.launch(self.name, device, call.reads, call.writes + results)
        computed = call.computation(device)()
        return self._merge(call, device, made, computed)

    def _merge(self, call: _Call, device: int, made: Any, computed: Any) -> Any:
        def merge(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, list | tuple):
                return list(map(merge, ours, theirs))
            if not isinstance(ours, torch.Tensor) or not ours.is_cuda:
                return None if ours is None else theirs
            if theirs is None:
                return ours
            if ours.shape != theirs.shape:  # kept for a backward kernel, which is the CPU's too
                return self._upload(device, theirs)
            on_host.alias(ours).copy_(theirs)
            return ours

        if len(self.new_results) <= 1:
            return merge(made, computed) if any(self.new_results) else made
        return tuple(
            merge(ours, theirs) if is_new else ours
            for is_new, ours, theirs in zip(self.new_results, made, computed, strict=True)
        )

    def _compute_before_allocating(self, call: _Call, waits: bool) -> Any:
        """An operator `waits` if it needs a value on the host, as `nonzero` needs its count."""
        device = call.device(None)
        machine.launch(self.name, device, call.reads, call.writes)
        if waits:
            torch.cuda.current_stream(device).synchronize()
        outs = [call.kwargs[name] for name in self.outs]
        fresh = [torch.empty(0, dtype=out.dtype, device=on_host.CPU) for out in outs]
        call.kwargs = call.kwargs | dict(zip(self.outs, fresh, strict=True))
        computed = call.computation(device)()
        for out, value in zip(outs, fresh, strict=True):
            machine.launch(self.name, device, [], [out.resize_(value.shape)])
            on_host.alias(out).copy_(value)
        if any(True for _ in _tensors(computed)):  # which kernels write after the wait
            machine.launch(self.name, device, call.reads, call.writes)
        if not all(self.new_results):
            return tuple(call.writes) if len(self.new_results) > 1 else call.writes[0]
        return self._upload(device, computed)

    def _upload(self, device: int, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self._upload(device, each) for each in value)
        if not isinstance(value, torch.Tensor):
            return value
        made = torch.empty_like(value, device=torch.device("cuda", device))
        machine.launch(self.name, device, [], [made])
        on_host.alias(made).copy_(value)
        return made


@contextlib.contextmanager
def _below_autograd() -> Iterator[None]:
    if not _CAN_REPLACE_KERNELS:  # a dispatch mode is there already
        yield
        return
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def _allocate_powers(_: object, base: complex, exponent: torch.Tensor, out: Any = None) -> Any:
    """PyTorch's kernel wraps the base in a kind of CUDA tensor that Python cannot take."""
    if out is not None:
        return out.resize_(exponent.shape)
    return torch.empty_like(exponent, dtype=torch.result_type(base, exponent))


def _compute_into(results: list[torch.Tensor], compute: Callable[[], Any]) -> None:
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.inference_mode():
        for result, value in zip(results, _tensors(compute()), strict=False):
            if value.numel():
                result.copy_(value)


def _copy_between_devices(run: Callable[[], Any], to: torch.Tensor, source: torch.Tensor) -> Any:
    """The machine makes these copies itself, unless one between two GPUs would need a kernel."""
    alike = to.dtype == source.dtype and to.shape == source.shape
    if not (to.is_cuda and source.is_cuda) or (
        alike and to.is_contiguous() and source.is_contiguous()
    ):
        return run()
    return to.copy_(source.contiguous().to(to.device))


def _replace(names: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name in names:
            namespace, _, rest = name.partition("::")
            base_name, _, overload_name = rest.partition(".")
            packet = getattr(getattr(torch.ops, namespace), base_name)
            overload = getattr(packet, overload_name or "default")
            if overload.is_view or base_name in _LEFT_ALONE:
                continue
            if not _libraries or _libraries[-1].ns != namespace:
                _libraries.append(torch.library.Library(namespace, "IMPL"))
            kernel = machine.without_gil(torch.library.get_kernel(overload, "CUDA"))
            ours = _Operator(overload, kernel)
            _libraries[-1].impl(overload, ours, "CUDA", with_keyset=True, allow_override=True)


def _with_cuda_kernels() -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))


@functools.cache
def _in_place_of(overload: OpOverload) -> Callable[..., Any] | None:
    """For `by_mode`. None if the operator has no CUDA kernel of its own."""
    name = overload.name()
    if "c10d::" in name or "c10d_functional" in name:  # the machine has its own NCCL
        return overload
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
    if not (has_kernel or name in _LAUNCHING_COMPOSITES):
        return None
    if overload.is_view or overload.overloadpacket.__name__ in _LEFT_ALONE:
        return overload
    ours = _Operator(overload, lambda _keys, *args, **kwargs: overload(*args, **kwargs))
    return functools.partial(ours, None)


def _replace_kernels() -> None:
    _replace([*(n for n in _with_cuda_kernels() if n.startswith("aten::")), *_LAUNCHING_COMPOSITES])
    load_library = torch.ops.load_library

    def load_and_replace(path: str) -> None:
        before = _with_cuda_kernels()
        load_library(path)
        _replace(sorted(_with_cuda_kernels() - before))

    torch.ops.load_library = load_and_replace


def install() -> None:
    """Covers ATen, and the libraries that are loaded from now on, such as torchvision's."""
    _replace_kernels() if _CAN_REPLACE_KERNELS else by_mode.install(_in_place_of)
    # The fused attention kernels keep state for their backward pass that the CPU's do not.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
