"""Every private name of torch that we use.

None is needed at import. Where one has gone, a function takes a slower public way, or says what to install.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler


def _find(name: str) -> Any:
    """The object "module:attribute", or None."""
    with contextlib.suppress(ImportError, AttributeError):
        return resolve_name(name)
    return None


def _require(found: Any, purpose: str) -> Any:
    if found is None:
        raise RuntimeError(f"torch {torch.__version__} lacks what dwindle needs to {purpose}: upgrade dwindle")
    return found


# Hooks

_GLOBAL_HOOKS = [_find(f"torch.optim.optimizer:_global_optimizer_{when}_hooks") for when in ("pre", "post")]
_PRE_HOOKS, _POST_HOOKS = (None, None) if None in _GLOBAL_HOOKS else _GLOBAL_HOOKS


def is_observed(optimizer: Any) -> bool:
    """Whether a hook or the profiler may be waiting for a step. torch's wrapper costs as much as a small one."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        return bool(own or _PRE_HOOKS or _POST_HOOKS or profiler._is_profiler_enabled or _PRE_HOOKS is None)
    except AttributeError:
        return True


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Callable[..., Any]]:
    return [*_require(getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", None), "load a state").values()]


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    saved = [(live, dict(_require(live, "step an optimizer unseen"))) for live in _GLOBAL_HOOKS]
    try:
        for live, _ in saved:
            live.clear()
        yield
    finally:
        for live, hooks in saved:
            live.update(hooks)


def tell_schedulers_of_a_step(optimizer: Any) -> None:
    optimizer._opt_called = True


def preserves_state_dtype() -> bool:
    """Whether this runs inside `torch.optim.preserve_state_dtype_on_load()`."""
    setting = _find("torch.optim._utils:_preserve_state_dtype_on_load")
    return setting is not None and bool(setting.get())


# Tracing and autograd

_count_modes = _find("torch._C:_len_torch_dispatch_stack") or (lambda: 1)


def never_compiled[F: Callable[..., Any]](function: F) -> F:
    """As `torch.compiler.disable`, whose wrapper adds a tenth to the step of a small model."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


def is_tracing() -> bool:
    """Whether `make_fx` or `FakeTensorMode` is taking note of operations."""
    if not _count_modes():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or is_fake(torch.empty(0, device="cpu"))


def is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


def constant_factor(node: Any) -> Tensor | None:
    """What the forward pass multiplied by at a node of the graph, if that is at hand without recomputing it."""
    saved = _require(getattr(node, "_raw_saved_other", None), "look for a scaled loss")
    return None if saved.unpack_hook else node._saved_other


# Devices


def raw_stream(index: int) -> int:
    """The handle of a GPU's current stream. A `torch.cuda.Stream` is slow to make."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw(index) if raw else torch.cuda.current_stream(index).cuda_stream


def cpu_has_bfloat16() -> bool:
    supported = _find("torch.cpu:_is_avx512_bf16_supported")
    return bool(supported and supported())


def native_library() -> ctypes.CDLL | None:
    """torch's own binary, which leads to the symbols of the libraries that it has loaded."""
    path = _find("torch._C:__file__")
    return ctypes.CDLL(path) if path else None


def tensor_internals(probe: Tensor) -> tuple[int, int, int, int]:
    """The addresses of a tensor's C++ object and its storage's, its dispatch keys, and those of lazy views.

    Its caller has a slower way if this raises an AttributeError.
    """
    views = torch._C.DispatchKey.Negative, torch._C.DispatchKey.Conjugate
    lazy = sum(torch._C.DispatchKeySet(key).raw_repr() for key in views)
    return probe._cdata, probe.untyped_storage()._cdata, torch._C._dispatch_keys(probe).raw_repr(), lazy


def for_each(method: str, tensors: list[Tensor], other: Tensor) -> None:
    """Call "copy_" or "mul_" on each of some tensors of one device, in a few launches."""
    if not (together := getattr(torch, f"_foreach_{method}", None)):
        for tensor in tensors:
            getattr(tensor, method)(other)
    else:
        together(tensors, [other] * len(tensors) if method == "copy_" else other)


# Tensor subclasses and sparse tensors


def plain_tensors() -> contextlib.AbstractContextManager[object]:
    """A block in which no subclass's `__torch_function__` is called."""
    return _require(getattr(torch._C, "DisableTorchFunctionSubclass", None), "step a table by its rows")()


def mark_as_parameter(tensor: Any) -> None:
    """As `Parameter(tensor)` does for a subclass."""
    tensor._is_param = True


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_backward_hooks", True))


def is_transforming() -> bool:
    """Whether this runs under `torch.vmap` or another transform of `torch.func`."""
    return getattr(torch._C, "_are_functorch_transforms_active", bool)()


def count_aliases(tensor: Tensor) -> int | None:
    """How many other tensors share its storage, or None if torch does not tell."""
    try:
        storages = tensor.untyped_storage(), (alone := torch.empty(1, device="cpu")).untyped_storage()
        users, least = (torch._C._storage_Use_Count(storage._cdata) for storage in storages)
    except AttributeError:
        return None
    del alone
    return users - least


def sparse_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values as they are. The public ones need it sorted and summed, which copies it."""
    return _require(getattr(sparse, "_indices", None), "read a sparse gradient")(), sparse._values()


# Sharding

_local_field = attrgetter("_local_tensor")


def local_shard(tensor: Any) -> Tensor:
    """This process's part of a DTensor. `to_local` takes longer than the step of a small tensor."""
    try:
        return _local_field(tensor)
    except AttributeError:
        return tensor.detach().to_local()


def is_flattened(param: Tensor) -> bool:
    """Whether FullyShardedDataParallel has made it a part of a flat parameter."""
    return hasattr(param, "_fsdp_flattened")


def without_collectives() -> contextlib.AbstractContextManager[object]:
    """Makes an error of each collective, which the other ranks would take for part of the training."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return contextlib.nullcontext()
    mode = _require(_find("torch.utils._python_dispatch:TorchDispatchMode"), "step an optimizer on one rank alone")

    def dispatch(self: object, operation: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if "c10d" in operation.namespace:
            raise RuntimeError("its step talks to other ranks")
        return operation(*args, **(kwargs or {}))

    return type("Alone", (mode,), {"__torch_dispatch__": dispatch})()
