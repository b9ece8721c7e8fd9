"""Finds what would stop a parameter's step or send it out of bounds, and says how to fix it."""

import torch
from torch import Tensor

from dwindle import formats
from dwindle.kernels.fingerprints import PLAIN, is_backed
from dwindle.optim import distributed
from dwindle.optim.state import CODE, EXTRA, REAL, State, StateSpec, is_dense, stored_moments


def check_readable(tensor: object, name: str) -> None:
    if (
        isinstance(tensor, Tensor)
        and type(tensor) in PLAIN
        and tensor.layout == torch.strided
        and not is_backed(tensor)
    ):
        raise RuntimeError(f"{name} has lost its memory (its storage was freed or shrunk): restore it before the step")


def check_param(param: Tensor, name: str) -> None:
    part = distributed.local(param)
    check_readable(part, name)
    if not is_dense(part) and any(n > 1 and not stride for n, stride in zip(part.shape, part.stride(), strict=True)):
        raise RuntimeError(f"{name} is an expanded view, whose elements share memory: clone() it")
    if part.is_conj() or part.is_neg():
        raise RuntimeError(f"{name} is a lazily conjugated or negated view: clone() it")
    if distributed.is_partial(param):
        raise RuntimeError(f"{name} is a Partial DTensor: redistribute it to Shard or Replicate")


def check_grad(param: Tensor, grad: Tensor, name: str) -> None:
    if grad.shape != param.shape or grad.device != param.device:
        raise RuntimeError(
            f"{name} has shape {tuple(param.shape)} on {param.device}, and its gradient has {tuple(grad.shape)} "
            f"on {grad.device}: clear the gradient and compute it again"
        )
    check_readable(distributed.local(grad), f"the gradient of {name}")


def check_state(param: Tensor, state: State, spec: StateSpec, name: str) -> None:
    slots = spec.variant.method.rule.slots
    for key, value in state.items():
        if key in ("step", *spec.scalars):
            if not isinstance(value, int | float | Tensor) or (isinstance(value, Tensor) and value.numel() != 1):
                raise ValueError(f"the {key} of {name} must be one number, not {value!r}")
            check_readable(value, f"the {key} of {name}")
        elif value is not None and isinstance(key, str) and (key == EXTRA or key.removesuffix(CODE) in slots):
            _check_array(param, value, key, f"the {key} of {name}")
    coded = {slot: form for slot, form, _ in stored_moments(state, slots) if form.suffix}
    for slot, form in coded.items():
        if form != formats.moment_format(slots[slot], "compact"):
            raise ValueError(f"the {slot}{CODE} of {name} has the wrong dtype: do not cast an optimizer's state")
    if formats.Ratio8() in coded.values() and [*slots][1] not in coded:
        raise ValueError(f"the state of {name} has a compact first moment without its second: restore both or clear it")


def _check_array(param: Tensor, value: object, key: str, name: str) -> None:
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
    if value.is_meta > param.is_meta or distributed.is_distributed(value) > distributed.is_distributed(param):
        raise ValueError(f"{name} is a meta or distributed tensor, and the parameter is not: gather its values first")
    check_readable(distributed.local(value), name)
