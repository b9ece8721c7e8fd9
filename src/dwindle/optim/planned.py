"""What a batch needs to know of one parameter. It holds no gradient or state, and serves until those change."""

from typing import NamedTuple

import torch
from torch import Tensor

from dwindle.kernels import choice, fingerprints
from dwindle.kernels.element import NOISE_COUNT
from dwindle.kernels.fingerprints import PLAIN, Reader
from dwindle.optim import distributed, rounding
from dwindle.optim.groups import Member
from dwindle.optim.state import State, StateSpec, is_dense, stored_moments


class Entry(NamedTuple):
    """A checked parameter, the state that it has, and the state that its step will have."""

    param: Tensor
    member: Member
    spec: StateSpec
    old: State
    state: State


class Planned(NamedTuple):
    member: Member
    spec: StateSpec
    spread: distributed.Spread
    wrapped: bool  # It is of a subclass, and the kernel gets its local part.
    dense: bool
    size: int
    grad_dtype: torch.dtype
    reader: type[Reader]
    prints: list[int]  # Of the parameter, its gradient as the kernel needs it, and its state.
    addresses: list[int]  # Of the same.
    counts: list[Tensor]  # Scalars that are in no state.
    places: list[int]  # Of the kernel's other arrays and its scalars: i in the state, or ~i among the counts.
    extents: list[int]  # The bytes that the parameter and each of those span.


@torch.inference_mode(False)
def plan_each(entries: list[Entry], grads: list[Tensor], first_count: int) -> list[Planned]:
    parts = [[distributed.local(t) for t in (entry.param, *entry.state.values())] for entry in entries]
    tensors = [t for (p, *held), grad in zip(parts, grads, strict=True) for t in (p, _model(p, grad.dtype), *held)]
    reader = choice.reader_for([part[0] for part in parts])(len(tensors))
    reader.read(tensors)
    prints, addresses, end, planned = reader.prints.tolist(), reader.addresses.tolist(), 0, []
    for (param, member, spec, old, state), (part, *held), grad in zip(entries, parts, grads, strict=True):
        counts = {}
        if "step" not in state:  # torch's SGD has none, and only needs to know whether it has begun.
            counts["step"] = spec.scalar(float(bool(stored_moments(old, spec.variant.method.rule.slots))))
        if spec.variant.stochastic:
            counts[NOISE_COUNT] = rounding.counter(param, state, spec, first_count)
        at = {key: i for i, key in enumerate(state)} | {key: ~i for i, key in enumerate(counts)}
        keys, named = (*spec.arrays, *spec.variant.scalars), dict(zip(state, held, strict=True)) | counts
        start, end = end, end + 2 + len(held)
        planned.append(
            Planned(
                member=member,
                spec=spec,
                spread=distributed.spread_of(param),
                wrapped=type(param) not in PLAIN,
                dense=is_dense(part),
                size=part.numel() * (2 if part.is_complex() else 1),
                grad_dtype=grad.dtype,
                reader=type(reader),
                prints=prints[start:end],
                addresses=addresses[start:end],
                counts=list(counts.values()),
                places=[at[key] for key in keys],
                extents=[fingerprints.extent(t) for t in (part, *map(named.__getitem__, keys))],
            )
        )
    return planned


def _model(param: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that lies in memory as the kernel needs the gradient to."""
    return param if dtype == param.dtype and is_dense(param) else torch.empty_like(param, dtype=dtype)
