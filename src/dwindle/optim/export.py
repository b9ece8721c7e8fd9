"""Takes state and weights out of our storage formats."""

from copy import deepcopy

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from dwindle.formats import FLOATS
from dwindle.ops import Value
from dwindle.optim import checkpoint, distributed, rounding
from dwindle.optim.optimizer import Optimizer
from dwindle.optim.spec import FLAGS, STORAGE, Group
from dwindle.optim.state import CODE, EXTRA, REAL, Moment, State, recode, stored_moments
from dwindle.optim.wrappers import unwrapped
from dwindle.rules import Rule
from dwindle.units import OUR_KEYWORDS

OUR_KEYS = ("base_lr", "decay_steps", "clock", *OUR_KEYWORDS, *FLAGS, *STORAGE)


@torch.no_grad()
def to_torch(optimizer: torch.optim.Optimizer, dtype: torch.dtype | None = None) -> StateDict:
    """A state dict for the torch class of the same name, on a model of `dtype`.

    By default that is each parameter's own dtype, but float32 for float16, which cannot hold a second moment.
    Under `schedule=`, `lr` is the next step's rate and `initial_lr` the unscheduled one, as `LambdaLR` expects.
    A weight's extra bits are left out: `full_weights` exports those.

    It refuses what torch would train differently: a class or a kind of decay that torch lacks, `corrected_decay`,
    `cautious_decay`, a normalized decay over cycles that grow, and `Muon` on anything but matrices.

    Examples:
        >>> ours = dwindle.AdamW(model.parameters(), moments="compact")
        >>> ours.step_in_backward(model(inputs).sum())
        >>> torch.optim.AdamW(model.parameters()).load_state_dict(dwindle.to_torch(ours))
    """
    optimizer = _ours(optimizer)
    ours = next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("dwindle."))
    if not hasattr(torch.optim, ours.__name__):
        raise ValueError(f"torch has no {ours.__name__}, so it cannot go on with this run: save state_dict() instead")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"dtype is {dtype!r}: give that of the weights that torch will train, such as torch.float32")
    rows, saved = optimizer.describe(), optimizer.state_dict()
    state, groups = {}, []
    for group, packed, row in zip(optimizer.param_groups, saved["param_groups"], rows, strict=True):
        groups.append(_torch_group(optimizer, ours.__name__, packed, row))
        rule = optimizer.algorithm.rule(group)
        if ours.__name__ == "Muon" and (rule.elementwise or any(param.dim() != 2 for param in group["params"])):
            raise ValueError(f"group {row['group']}: torch.optim.Muon takes only matrices, and has no AdamW inside")
        for param, key in zip(group["params"], packed["params"], strict=True):
            own = torch.float32 if param.dtype == torch.float16 else param.dtype
            wanted = own if dtype is None or own.is_complex else dtype
            if optimizer.state.get(param) and (entries := _torch_state(param, saved["state"][key], rule, wanted)):
                state[key] = entries
    return {"state": state, "param_groups": groups}


def _torch_group(optimizer: Optimizer, name: str, packed: Group, row: dict[str, Value]) -> Group:
    where, native = f"group {row['group']}: torch.optim.{name}", optimizer.algorithm.decouples
    switchable = "decoupled_weight_decay" in optimizer.defaults and not native
    if row["kind"] != "none":
        if not switchable and optimizer.spec.is_decoupled(packed) != native:
            raise ValueError(f"{where} has no {row['kind']} decay, so it would train differently")
        for flag in FLAGS:
            if packed.get(flag):
                raise ValueError(f"{where} has no {flag}, so it would train differently")
        if packed.get("decay_steps") and getattr(optimizer.schedule, "cycle_mult", 1) != 1:
            raise ValueError(f"{where} cannot rescale the decay at a restart, so it would train differently")
    ours = OUR_KEYS if optimizer.config.reserved or optimizer.spec.needs_base_rate(packed) else STORAGE
    group = deepcopy({key: value for key, value in packed.items() if key not in ours})
    if not switchable:
        group.pop("decoupled_weight_decay", None)
        group |= {"decoupled_weight_decay": True} if "decoupled_weight_decay" in optimizer.defaults else {}
    if packed.get("decay_steps") and optimizer.config.cycle_steps(0):
        group["weight_decay"] = row["weight_decay"]
    if optimizer.schedule is not None:
        group |= {"initial_lr": packed["lr"], "lr": row["lr"]}
    return group


def _torch_state(param: Tensor, saved: State, rule: Rule, dtype: torch.dtype) -> State:
    state = checkpoint.narrowed(saved)
    stored = stored_moments(state, rule.slots)
    moments = {moment.slot: moment.tensor for moment in stored}
    if any(moment.format.suffix for moment in stored):
        moments = {slot: distributed.empty_like(param, torch.float32) for slot in moments}
        recode(param, stored, [Moment(slot, FLOATS["float32"], tensor) for slot, tensor in moments.items()])
    new = {
        key: deepcopy(value)
        for key, value in state.items()
        if key not in ("step", EXTRA, *moments, *rule.scalars) and not str(key).endswith(CODE)
    }
    for key in rule.scalars:  # torch counts in float32, and keeps any other number in the weights' dtype.
        new[key] = (
            torch.tensor(float(state[key]) // 1)
            if key == "step"
            else torch.tensor(float(state[key]), dtype=dtype.to_real())
        )
    return new | {slot: tensor.to(dtype, copy=True) for slot, tensor in moments.items()}


@torch.no_grad()
def full_weights(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Value]:
    """A copy of the model's state dict with 16-bit floats in float32, and the optimizer's extra bits added.

    Examples:
        >>> optimizer = dwindle.AdamW(model.bfloat16().parameters(), weight_bits=32)
        >>> dwindle.full_weights(model, optimizer)["weight"].dtype
        torch.float32
    """
    state, done = _ours(optimizer).state, {}
    weights = model.state_dict(keep_vars=True)
    for name, value in weights.items():
        if id(value) not in done:  # Tied weights stay tied.
            floats = isinstance(value, Tensor) and value.dtype in REAL
            done[id(value)] = value, rounding.full_weight(value, state.get(value, {})) if floats else deepcopy(value)
        weights[name] = done[id(value)][1]
    return weights


def _ours(optimizer: torch.optim.Optimizer) -> Optimizer:
    if not isinstance(inner := unwrapped(optimizer), Optimizer):
        raise TypeError(f"expected one of dwindle's optimizers, not {type(inner).__name__}")
    return inner
