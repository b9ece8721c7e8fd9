"""Saving and loading. Loading checks everything first, and then copies one parameter's state at a time."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dwindle import checks
from dwindle.optim import clock, decay, groups, shards, storage
from dwindle.optim.groups import Group
from dwindle.optim.kinds import members_of
from dwindle.optim.options import WHOLE_OPTIMIZER
from dwindle.optim.tensor_checks import check_state
from dwindle.units import WELL_ABOVE_ONE

if TYPE_CHECKING:
    from dwindle.optim.base import Optimizer

FORMAT_VERSION = 1
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
KEPT = ("params", "param_names", "capturable", "differentiable", "foreach", "fused", *groups.STORAGE, *WHOLE_OPTIMIZER)


def finish(state_dict: dict[str, Any], wide: bool) -> dict[str, Any]:
    """torch's state dict, made plain enough for `weights_only=True`, with a version if its storage is our own.

    `wide` tells that it is known not to be, which saves a look at every tensor.
    """
    for group in state_dict.get("param_groups", ()):
        for key in group.keys() & WHOLE_OPTIMIZER:
            del group[key]
        if "clock" in group:
            group["clock"] = int(group["clock"])
    states = state_dict.get("state", {})
    if not wide and _is_narrow(states):
        state_dict["format_version"] = FORMAT_VERSION
        copy = shards.sendable if shards.process_count() else dict
        states |= {key: copy(state) for key, state in states.items() if isinstance(state, dict)}
    return state_dict


def _is_narrow(states: dict[Any, Any]) -> bool:
    values = (value for state in states.values() if isinstance(state, dict) for value in state.values())
    return any(isinstance(value, Tensor) and value.itemsize < 4 for value in values)


def load(optimizer: "Optimizer", state_dict: Mapping[str, Any]) -> None:
    _check_outline(state_dict, len(optimizer.param_groups))
    saved_state = state_dict["state"]
    saved_groups, keys = _match(optimizer.param_groups, state_dict["param_groups"])
    listed = set(keys)
    if strays := [key for key in saved_state if key not in listed and str(key).isdigit()]:
        raise ValueError(f"the checkpoint has state under the key {strays[0]!r}, which none of its groups lists")
    notes: list[str] = []
    merged = [_merge(optimizer, index, saved, saved_state, notes) for index, saved in enumerate(saved_groups)]
    methods = [groups.interpret(optimizer, g, f"group {i} of the checkpoint: ")[0] for i, g in enumerate(merged)]
    params = [param for group in merged for param in group["params"]]
    work = []
    for param, member, key in zip(params, members_of(merged, methods), keys, strict=True):
        if state := saved_state.get(key):
            layout = storage.layout_of(param, member.method, member.name)
            _check_complete(state, layout, member.name)
            state = storage.narrowed(state)
            check_state(param, state, layout, f"{member.name} in the checkpoint")
            work.append((param, state, layout, member.group))
    if notes:
        warnings.warn(notes[0] + (f" ({len(notes) - 1} more groups differ too.)" if notes[1:] else ""), stacklevel=2)

    unowned = {key: deepcopy(value) for key, value in saved_state.items() if key not in listed}
    optimizer.state = defaultdict(dict, unowned)  # The old state goes first, so that memory holds only one.
    with storage.making_state():
        for param, state, layout, group in work:
            optimizer.state[param] = _copied(param, state, layout, group)
    for group, new in zip(optimizer.param_groups, merged, strict=True):
        group.clear()
        group.update(new)


def _check_outline(state_dict: Mapping[str, Any], group_count: int) -> None:
    saved = state_dict.get("param_groups")
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(saved, list | tuple):
        keys = ", ".join(map(repr, list(state_dict)[:5]))
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups', and this has {keys or 'nothing'}")
    if (version := state_dict.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version!r}, and this dwindle reads {FORMAT_VERSION}: upgrade it"
        )
    if len(saved) != group_count:
        raise ValueError(
            f"loaded state dict has a different number of parameter groups: {len(saved)}, and the optimizer has "
            f"{group_count}. Build the groups as the saved run did."
        )
    if not all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in saved):
        raise ValueError("a group of the checkpoint has no list of 'params', so the checkpoint is damaged")


def _match(ours: list[Group], saved: list[Group]) -> tuple[list[Group], list[Any]]:
    """The saved group for each of ours, and the saved key for each parameter: by name if possible, else by order."""
    keys = [key for group in saved for key in group["params"]]
    mine, theirs = ([[WRAPPERS.sub("", n) for n in g.get("param_names", ())] for g in side] for side in (ours, saved))
    wanted, named = ([name for group in side for name in group] for side in (mine, theirs))
    unique = len(set(wanted)) == len(wanted) == sum(len(g["params"]) for g in ours) and len(set(named)) == len(keys)
    if unique and len(named) == len(keys) and set(wanted) & set(named):
        if odd := sorted(set(wanted) ^ set(named)):
            side = "optimizer" if odd[0] in wanted else "checkpoint"
            raise ValueError(f"parameter {odd[0]!r} is only in the {side}: rename it in the checkpoint's 'param_names'")
        by_names = {frozenset(names): group for names, group in zip(theirs, saved, strict=True) if names}
        by_name = dict(zip(named, keys, strict=True))
        return [by_names.get(frozenset(n), g) for n, g in zip(mine, saved, strict=True)], [by_name[n] for n in wanted]
    for index, (group, other) in enumerate(zip(ours, saved, strict=True)):
        if len(group["params"]) != len(other["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's group: "
                f"group {index} has {len(other['params'])} parameters there and {len(group['params'])} here"
            )
    return saved, keys


def _merge(optimizer: "Optimizer", index: int, saved: Group, state: Mapping[Any, Any], notes: list[str]) -> Group:
    """A group with the checkpoint's settings, less those that the constructor keeps."""
    ours = optimizer.param_groups[index]
    ours = ours | {key: None for key in decay.NEW_UNITS if key in ours}
    _check_class(optimizer, saved, index)
    taken = deepcopy({key: value for key, value in saved.items() if key not in KEPT})
    if "param_names" not in ours and "param_names" in saved:
        taken["param_names"] = list(saved["param_names"])
    for key, value in taken.items():
        if isinstance(value, Tensor) and isinstance(ours.get(key), Tensor):
            taken[key] = value.to(ours[key].device)
    if optimizer.schedule is None:
        taken.pop("clock", None)
    else:
        counts = (s["step"] for key in saved["params"] if isinstance(s := state.get(key), Mapping) and "step" in s)
        counted = max((checks.number("a step count of the checkpoint", count) for count in counts), default=0)
        taken["clock"] = checks.whole("the checkpoint's clock", taken.get("clock", counted))
        if (
            "clock" not in saved
            and not counted
            and any(state.get(key) for key in saved["params"])
            and not optimizer._rule(ours).tallies
        ):
            notes.append(
                f"group {index}: the checkpoint counts no steps, so the schedule starts at 0. Set group['clock']."
            )
        if "clock" not in saved and "initial_lr" in saved:
            _unschedule(optimizer, taken, f"group {index}: ", notes)

    kinds = {True: "decoupled", False: "L2"}
    mine, theirs = optimizer._is_decoupled(ours), optimizer._is_decoupled(saved)
    if mine != theirs:
        if saved["weight_decay"]:
            notes.append(
                f"group {index}: the checkpoint's decay is {kinds[theirs]}, so your {kinds[mine]} decay stays."
            )
        return ours | {key: value for key, value in taken.items() if key not in decay.KEYS}
    # These describe the constructor's amount, and not the checkpoint's. The keys stay, for Distributed Checkpoint.
    merged = ours | {key: None for key in ("decay_steps",) if key in ours} | taken
    for key in ("weight_decay", "base_lr", "decay_steps"):
        checks.number(f"group {index} of the checkpoint: {key}", merged.get(key) or 0)
    if "base_lr" in ours and "base_lr" not in saved:  # torch keeps no α. A far higher rate shows that ours is not it.
        lr = checks.number(f"group {index} of the checkpoint: lr", merged["lr"])
        merged["base_lr"] = lr if lr > WELL_ABOVE_ONE * ours["base_lr"] else ours["base_lr"]
    cycle = optimizer._config.cycle(merged.get("clock") or 0)
    steps = cycle[1] - cycle[0] if cycle else None
    before, after = (_strength(group, "base_lr" in ours, steps) for group in (ours, merged))
    if not math.isclose(before, after, rel_tol=1e-6) or any(
        bool(ours.get(f)) != bool(merged.get(f)) for f in decay.FLAGS
    ):
        unit = "decay" if "base_lr" in ours else "weight_decay"
        flags = "".join(f", {flag}={merged[flag]}" for flag in decay.FLAGS if flag in merged)
        notes.append(
            f"group {index}: the checkpoint changes the decay from {unit}={before:.6g} to {unit}={after:.6g}{flags}. "
            f"To keep yours, set group[{unit!r}] after loading."
        )
    return merged


def _unschedule(optimizer: "Optimizer", group: Group, where: str, notes: list[str]) -> None:
    """torch's schedulers write `lr`, and ours multiplies it, so it must start from the unscheduled rate."""
    lr, initial = (checks.number(f"{where}the checkpoint's {key}", group[key]) for key in ("lr", "initial_lr"))
    scheduled = initial * clock.pace(optimizer._config, group["clock"])[0]
    if not math.isclose(lr, scheduled, rel_tol=1e-4) and lr != initial:
        notes.append(f"{where}a scheduler had set lr to {lr:.6g}, and schedule= goes on from {scheduled:.6g}.")
    group["lr"] = deepcopy(group["initial_lr"])


def _strength(group: Group, in_paper_unit: bool, steps: int | None) -> float:
    stretch = math.sqrt(group["decay_steps"] / steps) if group.get("decay_steps") and steps else 1
    return float(group["weight_decay"]) * stretch * (group["base_lr"] if in_paper_unit else 1)


def _check_class(optimizer: "Optimizer", saved: Group, index: int) -> None:
    name = type(optimizer).__name__
    if "momentum" in saved and "momentum" in optimizer._numbers:  # Three rules call their state momentum_buffer.
        theirs, ours = (("dampening" in keys, "centered" in keys) for keys in (saved, optimizer.defaults))
        if theirs != ours:
            raise ValueError(
                f"the checkpoint's momentum is not {name}'s (SGDW's includes the rate, SGD's does not, and RMSprop's "
                "is normalized): resume with the class that wrote it"
            )
    for key in ("lr", "weight_decay", *optimizer._numbers):
        if key not in saved:
            raise ValueError(f"group {index} of the checkpoint has no {key!r}: it is damaged, or not from {name}")


def _check_complete(state: Any, layout: storage.Layout, name: str) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f"the checkpoint's state of {name} is not a dict, so the checkpoint is damaged")
    rule = type(layout.variant.method.rule)()  # An option that was just turned on has no state yet.
    for key in (*rule.tallies, *rule.slots):
        if state.get(key) is None and state.get(key + storage.CODE) is None:
            raise ValueError(f"the checkpoint has no {key} for {name}: it is damaged, or from another optimizer")
    for key in state.keys() & layout.variant.tallies:
        checks.number(f"the checkpoint's {key} for {name}", state[key])


def _copied(param: Tensor, state: Mapping[str, Any], layout: storage.Layout, group: Group) -> dict[str, Any]:
    if layout.variant.method.rule.slots and not storage.stored_moments(state, layout.variant.method.rule.slots):
        return {}  # Old versions of torch's SGD saved None for a buffer that had not begun.
    new = storage.made_ready(param, state, layout, group, copy=True)
    return {key: deepcopy(value) if value is state.get(key) else value for key, value in new.items()}
