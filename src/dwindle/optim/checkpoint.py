"""Saving and loading. A load checks everything and builds the new state aside, before anything changes."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableSequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from dwindle import checks, torch_compat
from dwindle.kernels.table import Action
from dwindle.optim import distributed, rounding, saved_groups
from dwindle.optim.groups import Member, members_of
from dwindle.optim.plan import States
from dwindle.optim.spec import Group, Spec
from dwindle.optim.state import CODE, EXTRA, REAL, State, made_ready, spec_of, stored_moments, zeros_like
from dwindle.optim.tensor_checks import check_state
from dwindle.rules import EXACT, Rule, Slot

FORMAT_VERSION = 1  # A checkpoint that names no version has this one.


def finished(spec: Spec, groups: list[Group], saved: StateDict) -> StateDict:
    """torch's state dict, complete, and plain enough for `weights_only=True`."""
    for group, packed in zip(groups, saved["param_groups"], strict=True):
        rule = spec.algorithm.rule(group)
        for param, key in zip(group["params"], packed["params"], strict=True):
            if state := _finished_state(param, saved["state"].get(key, {}), rule):
                saved["state"][key] = state
        for key in packed.keys() & spec.config.reserved:
            del packed[key]
        for key in packed.keys() - {"params", "param_names"}:
            packed[key] = _plain(
                packed[key].tolist() if key in spec.keys and isinstance(packed[key], np.ndarray) else packed[key]
            )
        if "clock" in packed and spec.config.schedule is not None:
            packed["clock"] = int(packed["clock"])
    return saved


def _finished_state(param: Tensor, state: State, rule: Rule) -> State:
    changes = {key: sent for key, value in state.items() if (sent := distributed.sendable(value)) is not value}
    if (step := rounding.folded(param, state.get("step"))) is not state.get("step"):
        changes["step"] = step
    lacking = [slot for slot in rule.slots if state.get(slot) is None and slot + CODE not in state]
    if len(lacking) < len(rule.slots):  # An option has been turned on since the last step.
        changes |= {slot: zeros_like(param, param.dtype) for slot in lacking}
    return state | changes if changes else state


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return list(map(_plain, value))
    return value


def narrowed(state: Mapping[str, object]) -> State:
    """Undoes `distributed.sendable`."""
    coded = {key: t for key, t in state.items() if isinstance(t, Tensor) and str(key).endswith((EXTRA, CODE))}
    return {**state, **{key: t.short() for key, t in coded.items() if t.dtype == torch.int32}}


def loaded(spec: Spec, groups: list[Group], saved: StateDict) -> tuple[States, list[Action]]:
    """The new state, and the actions that change the groups and the parameters' attributes."""
    _check_outline(saved)
    theirs, keys = saved_groups.match(groups, saved["param_groups"])
    listed, notes = set(keys), list[str]()
    if strays := [key for key in saved["state"] if key not in listed and str(key).isdigit()]:
        raise ValueError(f"the checkpoint has state under the key {strays[0]!r}, which none of its groups lists")
    merged = [saved_groups.merged(spec, i, groups[i], group, saved["state"], notes) for i, group in enumerate(theirs)]
    if torch_compat.preserves_state_dtype():
        merged = [group | _saved_format(spec, group, theirs[i], saved["state"]) for i, group in enumerate(merged)]
    methods = [spec.interpret(group, f"group {i} of the checkpoint: ")[0] for i, group in enumerate(merged)]

    state: States = defaultdict(dict, {key: deepcopy(v) for key, v in saved["state"].items() if key not in listed})
    changes: list[Action] = []
    params = [param for group in merged for param in group["params"]]
    for param, member, key in zip(params, members_of(merged, methods), keys, strict=True):
        changes += [partial(vars(param).pop, name, None) for name in (rounding.COUNT, rounding.DTYPE)]
        if entry := saved["state"].get(key):
            changes += _take(param, member, entry, state)
    if notes:
        warnings.warn(notes[0] + (f" ({len(notes) - 1} more groups differ too.)" if notes[1:] else ""), stacklevel=2)
    for group, new in zip(groups, merged, strict=True):
        changes += [group.clear, partial(group.update, new)]
    return state, changes


def _check_outline(saved: StateDict) -> None:
    groups = saved.get("param_groups")
    if not isinstance(saved.get("state"), Mapping) or not isinstance(groups, list | tuple):
        keys = ", ".join(map(repr, list(saved)[:5]))
        raise ValueError(f"an optimizer's checkpoint has 'state' and 'param_groups', and this has {keys or 'nothing'}")
    if (version := saved.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version!r}, and this dwindle reads {FORMAT_VERSION}: upgrade it"
        )
    if not all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in groups):
        raise ValueError("a group of the checkpoint has no list of 'params', so the checkpoint is damaged")


def _saved_format(spec: Spec, group: Group, saved: Group, state: Mapping[object, object]) -> Group:
    """The `moments` that leaves a group's saved tensors as they are."""
    entries = [entry for key in saved["params"] if isinstance(entry := state.get(key), Mapping)]
    if any(str(key).endswith(CODE) for entry in entries for key in entry):
        return {"moments": "compact"}
    slots = [slot for slot, kind in spec.algorithm.rule(group).slots.items() if kind not in EXACT]
    dtypes = {entry[slot].dtype for entry in entries for slot in slots if isinstance(entry.get(slot), Tensor)}
    usual = dtypes == {param.dtype for param in group["params"]} and not (
        group.get("moments") or spec.config["moments"]
    )
    return {} if usual or dtypes not in ({torch.float32}, {torch.bfloat16}) else {"moments": REAL[dtypes.pop()]}


def _take(param: Tensor, member: Member, entry: object, state: States) -> Iterator[Action]:
    """Put a copy of one parameter's checked entry into `state`."""
    name, rule = member.name, member.method.rule
    if not isinstance(entry, Mapping):
        raise ValueError(f"the checkpoint's state of {name} is not a dict, so the checkpoint is damaged")
    spec, entry = spec_of(param, member.method, name), narrowed(entry)
    for key in entry.keys() & spec.variant.scalars:
        checks.number(f"the checkpoint's {key} for {name}", entry[key])
    step = float(entry.get("step", 0))
    if spec.variant.stochastic and step:
        yield partial(setattr, param, rounding.COUNT, spec.scalar(rounding.unfolded(step)))
    if spec.variant.weights.extra:
        yield partial(setattr, param, rounding.DTYPE, REAL[param.dtype])
    held = {key for key, value in entry.items() if value is not None}
    # It may only carry the count of the noise, or be of torch's SGD, whose momentum has not begun.
    if (held == {"step"} and step < 1) or (held <= {"step", EXTRA} and rule.slots and not rule.scalars):
        return
    for key in (*rule.scalars, *rule.slots):
        if entry.get(key) is None and entry.get(key + CODE) is None:
            raise ValueError(f"the checkpoint has no {key} for {name}: it is damaged, or from another optimizer")
    check_state(param, entry, spec, f"{name} in the checkpoint")
    _check_squares(entry, rule, name)
    new = made_ready(param, entry | ({"step": step // 1} if "step" in entry else {}), spec, member.group, copy=True)
    state[param] = {key: deepcopy(value) if value is entry.get(key) else value for key, value in new.items()}


def _check_squares(entry: State, rule: Rule, name: str) -> None:
    for slot, form, tensor in stored_moments(entry, rule.slots):
        part = distributed.local(tensor).resolve_conj()
        squares = rule.slots[slot] in (Slot.SQUARE, Slot.EXACT_SQUARE) and not (form.suffix or part.is_meta)
        if squares and part.numel() and (torch.view_as_real(part) if part.is_complex() else part).min() < 0:
            raise ValueError(f"the checkpoint's {slot} for {name} has a negative square, so it is damaged")
