"""Takes state and weights out of our storage formats."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from dwindle.formats import FLOATS, Weights
from dwindle.kernels.tensor import TORCH, load, pieces
from dwindle.optim import decay, shards, storage
from dwindle.optim.base import Optimizer
from dwindle.optim.groups import STORAGE, Group

OUR_KEYS = ("base_lr", "decay_steps", "clock", *decay.NEW_UNITS, *decay.FLAGS, *STORAGE)


@torch.no_grad()
def to_torch(optimizer: Any) -> dict[str, Any]:
    """A state dict for the torch class of the same name, with float32 moments in place of narrower ones.

    Under `schedule=`, `lr` is the next step's rate and `initial_lr` the unscheduled one, as `LambdaLR` expects.
    A weight's extra bits are left out: `full_weights` exports those.
    """
    optimizer = _unwrapped(optimizer)
    ours = next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("dwindle."))
    if not hasattr(torch.optim, ours.__name__):
        raise ValueError(f"torch has no {ours.__name__}, so it cannot go on with this run: save state_dict() instead")
    rows, saved = optimizer.describe(), optimizer.state_dict()
    state, groups = {}, []
    for group, packed, row in zip(optimizer.param_groups, saved["param_groups"], rows, strict=True):
        groups.append(_torch_group(optimizer, ours.__name__, packed, row))
        rule = optimizer._rule(group)
        for param, key in zip(group["params"], packed["params"], strict=True):
            if entries := _torch_state(param, storage.narrowed(saved["state"].get(key, {})), rule.tallies):
                state[key] = entries
    return {"state": state, "param_groups": groups}


def _torch_group(optimizer: Optimizer, name: str, packed: Group, row: dict[str, Any]) -> Group:
    where, native = f"group {row['group']}: torch.optim.{name}", optimizer._decouples
    switchable = "decoupled_weight_decay" in optimizer.defaults and not native
    if row["kind"] != "none":
        if not switchable and optimizer._is_decoupled(packed) != native:
            raise ValueError(f"{where} has no {row['kind']} decay, so it would train differently")
        for flag in decay.FLAGS:
            if packed.get(flag):
                raise ValueError(f"{where} has no {flag}, so it would train differently")
        if packed.get("decay_steps") and getattr(optimizer.schedule, "cycle_mult", 1) != 1:
            raise ValueError(f"{where} cannot rescale the decay at a restart, so it would train differently")
    group = deepcopy({key: value for key, value in packed.items() if key not in OUR_KEYS})
    if not switchable:
        group.pop("decoupled_weight_decay", None)
        group |= {"decoupled_weight_decay": True} if native else {}
    if packed.get("decay_steps"):
        group["weight_decay"] = row["weight_decay"]
    if optimizer.schedule is not None:
        group |= {"initial_lr": packed["lr"], "lr": row["lr"]}
    return group


def _torch_state(param: Tensor, state: dict[str, Any], tallies: dict[str, float]) -> dict[str, Any]:
    slots = [key.removesuffix(storage.CODE) for key in state if key.endswith(storage.CODE)]
    coded = storage.stored_moments(state, slots)
    decoded = {slot: torch.empty_like(shards.local(param), dtype=torch.float32) for slot in coded}
    if coded:
        sources = [(form, shards.local(tensor)) for form, tensor in coded.values()]
        storage.recode(sources, [(FLOATS["float32"], tensor) for tensor in decoded.values()])
    new = {}
    for key, value in state.items():
        if key.endswith(storage.CODE):
            slot = key.removesuffix(storage.CODE)
            new[slot] = shards.spread_like(param, decoded[slot])
        elif key != storage.EXTRA and (key != "step" or key in tallies):
            narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
            new[key] = value.float() if narrow else torch.tensor(float(value)) if key in tallies else deepcopy(value)
    return new


@torch.no_grad()
def full_weights(model: torch.nn.Module, optimizer: Any) -> dict[str, Any]:
    """A copy of the model's state dict with 16-bit floats in float32, and the optimizer's extra bits added."""
    state, done = _unwrapped(optimizer).state, {}
    weights = model.state_dict(keep_vars=True)
    for name, value in weights.items():
        if id(value) not in done:  # Tied weights stay tied.
            done[id(value)] = value, _full(value, state) if isinstance(value, Tensor) else deepcopy(value)
        weights[name] = done[id(value)][1]
    return weights


def _full(value: Tensor, state: Any) -> Tensor:
    if value.dtype not in (torch.bfloat16, torch.float16):
        return value.detach().clone()
    full, extra = value.detach().float(), state.get(value, {}).get(storage.EXTRA)
    if extra is not None:
        weights = Weights(FLOATS[storage.REAL[value.dtype]], str(extra.dtype).removeprefix("torch."))
        for out, *parts in pieces([shards.local(t) for t in (full, value.detach(), extra)]):
            out.copy_(weights.decode(TORCH, [load(part.to(out.device)) for part in parts]))
    return full


def _unwrapped(optimizer: Any) -> Optimizer:
    while not isinstance(optimizer, Optimizer) or "_optimizer" in vars(optimizer):
        inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")  # Accelerate, Lightning
        if inner is None:
            raise TypeError(f"expected one of dwindle's optimizers, not {type(optimizer).__name__}")
        optimizer = inner
    return optimizer
