"""Finds what would stop a parameter's step or send it out of bounds, and says how to fix it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dwindle import formats
from dwindle.kernels.fingerprints import PLAIN, is_backed
from dwindle.optim import shards
from dwindle.optim.storage import CODE, EXTRA, REAL, Layout, find, format_of, is_dense


def check_readable(tensor: Tensor, name: str) -> None:
    if type(tensor) in PLAIN and tensor.layout == torch.strided and not is_backed(tensor):
        raise RuntimeError(f"{name} has lost its memory (its storage was freed or shrunk): restore it before the step")


def check_param(param: Tensor, name: str) -> None:
    part = shards.local(param)
    check_readable(part, name)
    if not is_dense(part) and any(n > 1 and not stride for n, stride in zip(part.shape, part.stride(), strict=True)):
        raise RuntimeError(f"{name} is an expanded view, whose elements share memory: clone() it")
    if part.is_conj() or part.is_neg():
        raise RuntimeError(f"{name} is a lazily conjugated or negated view: clone() it")
    if shards.is_partial(param):
        raise RuntimeError(f"{name} is a Partial DTensor: redistribute it to Shard or Replicate")


def check_grad(param: Tensor, grad: Tensor, name: str) -> None:
    if grad.shape != param.shape or grad.device != param.device:
        raise RuntimeError(
            f"{name} has shape {tuple(param.shape)} on {param.device}, and its gradient has {tuple(grad.shape)} "
            f"on {grad.device}: clear the gradient and compute it again"
        )
    check_readable(shards.local(grad), f"the gradient of {name}")


def check_state(param: Tensor, state: Mapping[str, Any], layout: Layout, name: str) -> None:
    if not state:
        return
    slots = layout.variant.method.rule.slots
    for key, value in state.items():
        if key in ("step", *layout.tallies):
            if not isinstance(value, int | float | Tensor) or (isinstance(value, Tensor) and value.numel() != 1):
                raise ValueError(f"the {key} of {name} must be one number, not {value!r}")
            check_readable(value, f"the {key} of {name}")  # type: ignore[arg-type]
        elif value is not None and isinstance(key, str) and (key == EXTRA or key.removesuffix(CODE) in slots):
            _check_array(param, value, key, f"the {key} of {name}")
    stored = [format_of(key, t) for slot in slots for key, t in find(state, slot)]
    for slot, kind in slots.items():
        if any(
            key != slot and format_of(key, t) != formats.moment_format(kind, "compact") for key, t in find(state, slot)
        ):
            raise ValueError(f"the {slot}{CODE} of {name} has the wrong dtype: do not cast an optimizer's state")
    if formats.Ratio8() in stored and stored[1:2] != [formats.Unsigned16()]:
        raise ValueError(f"the state of {name} has a compact first moment without its second: restore both or clear it")


def _check_array(param: Tensor, value: Any, key: str, name: str) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.shape != param.shape:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, and the parameter has {tuple(param.shape)}: "
            "use this model's state, in the same order, or clear this parameter's"
        )
    coded = key == EXTRA or key.endswith(CODE)
    known = value.dtype in (torch.int8, torch.int16) if coded else value.dtype in REAL
    if not known or value.is_complex() != param.is_complex() or value.layout != torch.strided:
        raise ValueError(f"{name} is {value.dtype}, which it is never stored as: do not cast an optimizer's state")
    if value.is_meta > param.is_meta or shards.is_distributed(value) > shards.is_distributed(param):
        raise ValueError(f"{name} is a meta or distributed tensor, and the parameter is not: gather its values first")
    check_readable(shards.local(value), name)
