"""Finds a checkpoint's groups and keys for an optimizer's, and merges the checkpoint's settings into its groups."""

import math
from collections.abc import Mapping
from copy import deepcopy

from torch import Tensor

from dwindle import checks
from dwindle.optim import clock, decay
from dwindle.optim.spec import FLAGS, STORAGE, Group, Spec
from dwindle.optim.wrappers import plain_name
from dwindle.units import OUR_KEYWORDS, WELL_ABOVE_ONE

KEPT = ("params", "param_names", "capturable", "differentiable", "foreach", "fused", *STORAGE)


def match(ours: list[Group], saved: list[Group]) -> tuple[list[Group], list[object]]:
    """The saved group for each of ours, and the saved key for each parameter: by name if possible, else by order."""
    keys = [key for group in saved for key in group["params"]]
    mine, theirs = ([list(map(plain_name, g.get("param_names", ()))) for g in side] for side in (ours, saved))
    wanted, named = ([name for group in side for name in group] for side in (mine, theirs))
    unique = len(set(wanted)) == len(wanted) == sum(len(g["params"]) for g in ours) and len(set(named)) == len(keys)
    if unique and len(named) == len(keys) and set(wanted) & set(named):
        if odd := sorted(set(wanted) ^ set(named)):
            side = "optimizer" if odd[0] in wanted else "checkpoint"
            raise ValueError(f"parameter {odd[0]!r} is only in the {side}: rename it in the checkpoint's 'param_names'")
        by_name = dict(zip(named, keys, strict=True))
        by_names = {frozenset(names): group for names, group in zip(theirs, saved, strict=True) if names}
        found = [
            by_names.get(frozenset(names)) or _nearest(i, ours, saved, theirs, names) for i, names in enumerate(mine)
        ]
        return found, [by_name[name] for name in wanted]
    if len(saved) != len(ours):
        raise ValueError(
            f"loaded state dict has a different number of parameter groups: {len(saved)}, and the optimizer has "
            f"{len(ours)}. Build the groups as the saved run did."
        )
    for index, (group, other) in enumerate(zip(ours, saved, strict=True)):
        if len(group["params"]) != len(other["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's group: "
                f"group {index} has {len(other['params'])} parameters there and {len(group['params'])} here"
            )
    return saved, keys


def _nearest(index: int, ours: list[Group], saved: list[Group], theirs: list[list[str]], names: list[str]) -> Group:
    """For a group whose members have changed: the one in its position, or else the one with most of them."""
    if len(saved) == len(ours):
        return saved[index]
    return max(zip(saved, theirs, strict=True), key=lambda pair: len(set(names).intersection(pair[1])))[0]


def merged(
    spec: Spec, index: int, ours: Group, saved: Group, state: Mapping[object, object], notes: list[str]
) -> Group:
    """A group with the checkpoint's settings, less those that the constructor keeps."""
    ours = ours | {key: None for key in OUR_KEYWORDS if key in ours}
    _check_class(spec, ours, saved, index)
    taken = deepcopy({key: value for key, value in saved.items() if key not in KEPT + spec.config.reserved})
    if "param_names" not in ours and "param_names" in saved:
        taken["param_names"] = list(saved["param_names"])
    for key, value in taken.items():
        if isinstance(value, Tensor) and isinstance(ours.get(key), Tensor):
            taken[key] = value.to(ours[key].device)
    if spec.config.schedule is None and "clock" not in ours:
        taken.pop("clock", None)
    elif spec.config.schedule is not None:
        counts = (s["step"] for key in saved["params"] if isinstance(s := state.get(key), Mapping) and "step" in s)
        counted = max((checks.number("a step count of the checkpoint", count) // 1 for count in counts), default=0)
        taken["clock"] = checks.whole("the checkpoint's clock", taken.get("clock", counted))
        if (
            "clock" not in saved
            and not counted
            and any(state.get(key) for key in saved["params"])
            and not spec.algorithm.rule(ours).scalars
        ):
            notes.append(
                f"group {index}: the checkpoint counts no steps, so the schedule starts at 0. Set group['clock']."
            )
        if "clock" not in saved and "initial_lr" in saved:
            _unschedule(spec, taken, f"group {index}: ", notes)

    kinds = {True: "decoupled", False: "L2"}
    mine, theirs = spec.is_decoupled(ours), spec.is_decoupled(saved)
    if mine != theirs:
        if saved["weight_decay"]:
            notes.append(
                f"group {index}: the checkpoint's decay is {kinds[theirs]}, so your {kinds[mine]} decay stays."
            )
        return ours | {key: value for key, value in taken.items() if key not in decay.KEYS}
    return _with_saved_decay(spec, ours, taken, f"group {index}", notes)


def _with_saved_decay(spec: Spec, ours: Group, taken: Group, name: str, notes: list[str]) -> Group:
    has_steps, relative = spec.config.cycle_steps(0) is not None, "base_lr" in ours and spec.needs_base_rate(ours)
    # This describes the constructor's amount, and not the checkpoint's. The key stays, for Distributed Checkpoint.
    group = ours | ({"decay_steps": None} if has_steps and "decay_steps" in ours else {}) | taken
    for key in ("weight_decay", *["base_lr"] * relative, *["decay_steps"] * has_steps):
        checks.number(f"{name} of the checkpoint: {key}", group.get(key) or 0)
    if relative and "base_lr" not in taken:  # torch keeps no α. A far higher rate shows that ours is not it.
        lr = checks.number(f"{name} of the checkpoint: lr", group["lr"])
        group["base_lr"] = lr if lr > WELL_ABOVE_ONE * ours["base_lr"] else ours["base_lr"]
    cycle = spec.config.cycle(clock.now(spec.config, [group]))
    before, after = (_strength(side, relative, cycle[1] - cycle[0] if cycle else None) for side in (ours, group))
    if not math.isclose(before, after, rel_tol=1e-6) or any(bool(ours.get(f)) != bool(group.get(f)) for f in FLAGS):
        unit, flags = "decay" if relative else "weight_decay", "".join(f", {f}={group[f]}" for f in FLAGS if f in group)
        notes.append(
            f"{name}: the checkpoint changes the decay from {unit}={before:.6g} to {unit}={after:.6g}{flags}. "
            f"To keep yours, set group[{unit!r}] after loading."
        )
    return group


def _unschedule(spec: Spec, group: Group, where: str, notes: list[str]) -> None:
    """torch's schedulers write `lr`, and ours multiplies it, so it must start from the unscheduled rate."""
    lr, initial = (checks.number(f"{where}the checkpoint's {key}", group[key]) for key in ("lr", "initial_lr"))
    scheduled = initial * clock.pace(spec.config, group["clock"])[0]
    if not math.isclose(lr, scheduled, rel_tol=1e-4) and lr != initial:
        notes.append(f"{where}a scheduler had set lr to {lr:.6g}, and schedule= goes on from {scheduled:.6g}.")
    group["lr"] = deepcopy(group["initial_lr"])


def _strength(group: Group, in_paper_unit: bool, steps: int | None) -> float:
    stretch = math.sqrt(group["decay_steps"] / steps) if group.get("decay_steps") and steps else 1
    return float(group["weight_decay"]) * stretch * (group["base_lr"] if in_paper_unit else 1)


def _check_class(spec: Spec, ours: Group, saved: Group, index: int) -> None:
    name, numbers = spec.name, spec.numbers(ours)
    if "momentum" in saved and "momentum" in numbers:  # Four rules call their state momentum_buffer.
        theirs, mine = ([key in keys for key in ("dampening", "centered", "ns_steps")] for keys in (saved, spec.keys))
        if theirs != mine:
            raise ValueError(
                f"the checkpoint's momentum is not {name}'s (SGDW's includes the rate, SGD's does not, and RMSprop's "
                "is normalized): resume with the class that wrote it"
            )
    if bool(saved.get("use_muon", True)) != bool(ours.get("use_muon", True)) and "ns_steps" in spec.keys:
        raise ValueError(f"group {index} of the checkpoint differs in use_muon: build the groups as the saved run did")
    for key in numbers:
        if key not in saved:
            raise ValueError(f"group {index} of the checkpoint has no {key!r}: it is damaged, or not from {name}")
