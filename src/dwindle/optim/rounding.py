"""What rounding has to remember of a parameter for longer than any optimizer's state lasts.

That is the count which seeds its noise, and the dtype that its extra bits extend. They are attributes of the parameter.
A checkpoint has no key for the count, since Distributed Checkpoint needs the same keys in every run. Where it differs
from "step", the difference is saved as a fraction of that.
"""

import threading
from collections.abc import Iterable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from dwindle.formats import FLOATS, HALFWAY, Weights
from dwindle.kernels.tensor.arrays import TORCH, load, pieces, unload
from dwindle.optim import distributed
from dwindle.optim.state import EXTRA, REAL, State, StateSpec

COUNT, DTYPE = "dwindle_noise_count", "dwindle_extended_dtype"
PERIOD = 2**28
SIBLING_GAP = 40_503


class _Siblings(threading.local):
    """Optimizers of one tensor each that are built in a row. In each, the tensor has the same index."""

    def __init__(self) -> None:
        self.waiting: WeakSet[object] = WeakSet()


_siblings = _Siblings()


def first_count(optimizer: object, params: Sequence[Tensor]) -> int:
    """Where a new optimizer starts the count of a parameter that has none."""
    if len(params) != 1:
        return 0
    _siblings.waiting.add(optimizer)
    return (len(_siblings.waiting) - 1) * SIBLING_GAP % PERIOD


def begin(optimizer: object) -> None:
    """Once one of them has stepped or loaded, later optimizers are no longer their siblings."""
    if optimizer in _siblings.waiting:
        _siblings.waiting.clear()


@torch.inference_mode(False)
def counter(param: Tensor, state: State, spec: StateSpec, first: int) -> Tensor:
    count = getattr(param, COUNT, None)
    if count is None:  # ZeroRedundancyOptimizer may have put a saved state in place.
        step = float(state["step"])
        count = spec.scalar(unfolded(step) if step else first)
        state["step"].floor_()
    setattr(param, COUNT, count := count.to(spec.scalar_device))
    return count


def memos(params: list[Tensor]) -> list[tuple[Tensor, dict[str, object]]]:
    """A deep copy of a parameter leaves its attributes behind."""
    return [
        (param, memo) for param in params if (memo := {k: vars(param)[k] for k in (COUNT, DTYPE) if k in vars(param)})
    ]


def restore(saved: Iterable[tuple[Tensor, dict[str, object]]]) -> None:
    for param, memo in saved:
        vars(param).update(memo)


def folded(param: Tensor, step: Tensor | None) -> Tensor | None:
    """The "step" to save."""
    count = getattr(param, COUNT, None)
    if count is None or (step is not None and (getattr(step, "dtype", None) != torch.float64 or step == count.item())):
        return step
    whole = 0 if step is None else int(step)
    value = whole + (int(count) - whole) % PERIOD / (2 * PERIOD)
    return torch.tensor(value, dtype=torch.float64, device=count.device) if value else None


def unfolded(step: float) -> int:
    """The count in a saved "step"."""
    return (int(step) + round(step % 1 * 2 * PERIOD)) % PERIOD


def was_cast(param: Tensor, state: State) -> bool:
    """Whether the state has extra bits for weights of another dtype than the parameter's."""
    return state.get(EXTRA) is not None and getattr(param, DTYPE, REAL[param.dtype]) != REAL[param.dtype]


@torch.no_grad()
def full_weight(param: Tensor, state: State) -> Tensor:
    """A copy of a parameter in float32 or wider, with its extra bits."""
    full = param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)
    name, extra = getattr(param, DTYPE, REAL.get(param.dtype)), state.get(EXTRA)
    if extra is not None and name in ("bfloat16", "float16"):
        weights = Weights(FLOATS[name], str(extra.dtype).removeprefix("torch."))
        for out, bits in pieces([distributed.local(full), distributed.local(extra)]):
            seen = out.to(getattr(torch, name))
            joined = weights.decode(TORCH, [load(seen), load(bits.to(out.device))])
            out.copy_(
                torch.where(seen == out, joined, out)
            )  # A weight that has been overwritten since has no use for them.
    return full


@torch.no_grad()
def recast(param: Tensor, old: State, new: State, spec: StateSpec) -> Tensor:
    """The weights of a parameter that `was_cast`, joined by their extra bits. What is left of those goes into `new`."""
    full = distributed.local(full_weight(param, old))
    if full.dtype == param.dtype:
        return full
    arrays = [torch.empty_like(full, dtype=param.dtype), *([distributed.local(new[EXTRA])] if EXTRA in new else [])]
    for source, *parts in pieces([full, *arrays]):
        for part, code in zip(parts, spec.variant.weights.encode(TORCH, source, HALFWAY), strict=True):
            part.copy_(unload(code, part.dtype))
    return arrays[0]
