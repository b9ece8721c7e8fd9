"""Checks parameters and makes their state ready. Those that are alike in all that a check reads share one check."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dwindle.kernels import choice, fingerprints
from dwindle.kernels.element import Method
from dwindle.optim import shards, storage
from dwindle.optim.storage import Layout
from dwindle.optim.tensor_checks import check_grad, check_param, check_state

NO_STATE: dict[str, Any] = {}
MakeReader = Callable[[np.ndarray], fingerprints.Reader]


class Member(NamedTuple):
    """A parameter's position among all of the optimizer's and within its group, and how that group steps."""

    place: int
    position: int
    group_index: int
    group: dict[str, Any]
    method: Method

    @property
    def name(self) -> str:
        if self.position < len(names := self.group.get("param_names", ())):
            return f"parameter {names[self.position]!r}"
        return f"parameter {self.position} of group {self.group_index}"


class Kind(NamedTuple):
    """Parameters that lie in memory alike, as do their gradients and their state."""

    layout: Layout
    indices: list[int]


def members_of(groups: list[dict[str, Any]], methods: list[Any]) -> list[Member]:
    members: list[Member] = []
    shared: dict[Method, Method] = {}  # Equal methods become one object, which is quick to compare.
    for index, (group, method) in enumerate(zip(groups, methods, strict=True)):
        method = shared.setdefault(method, method)
        members += [Member(len(members) + i, i, index, group, method) for i in range(len(group["params"]))]
    return members


def checked_layout(param: Tensor, member: Member, state: Any) -> Layout:
    """Raises whatever would stop this parameter's step, and changes nothing."""
    name = member.name
    layout = storage.layout_of(param, member.method, name)
    check_param(param, name)
    shards.check_gatherable(param, layout.arrays.values(), name)
    check_state(param, state.get(param, NO_STATE), layout, name)
    if param.grad is not None:
        check_grad(param, param.grad, name)
    return layout


def checked_kinds(params: list[Tensor], members: Sequence[Member], state: Any, reader: MakeReader) -> list[Kind]:
    """The parameters that have a gradient, and those that could take one as they are, like a mixture's experts."""
    homes = list(map(id, map(state.get, params, params)))  # Equal for parameters that would share their state.
    shared = len(set(homes)) < len(homes)  # Then making one ready changes another.
    kinds = []
    for indices in ([i] for i in range(len(params))) if shared else _alike(params, members, state, reader):
        param, member = params[indices[0]], members[indices[0]]
        if param.grad is not None:
            kinds.append(Kind(checked_layout(param, member, state), indices))
        elif param.requires_grad:
            try:
                layout = checked_layout(param, member, state)
            except (TypeError, ValueError, RuntimeError):
                continue  # It is an error only once the parameter has to move.
            if storage.is_ready(param, state.get(param, NO_STATE), layout):
                kinds.append(Kind(layout, indices))
    if shared:
        _refuse_clashes(kinds, homes, params, members)
    return kinds


def _refuse_clashes(kinds: list[Kind], homes: list[int], params: list[Tensor], members: Sequence[Member]) -> None:
    needs: dict[int, tuple[int, object]] = {}
    for layout, (i,) in kinds:
        need = layout.arrays, layout.variant.tally, layout.tally_device, params[i].shape, params[i].stride()
        first, needed = needs.setdefault(homes[i], (i, need))
        if needed != need:
            raise ValueError(
                f"{members[first].name} and {members[i].name} have one state, and need it in different forms: "
                "list each parameter in one group, and give each its own state"
            )


def make_ready(kind: Kind, params: list[Tensor], members: Sequence[Member], state: Any) -> None:
    layout, first = kind.layout, params[kind.indices[0]]
    if storage.is_ready(first, state.get(first, NO_STATE), layout):
        return
    # State that starts from nothing is made once, and then copied.
    made = 1 if not state.get(first) and not layout.variant.method.rule.starts else len(kind.indices)
    for i in kind.indices[:made]:
        param = params[i]
        new = storage.made_ready(param, state.get(param, NO_STATE), layout, members[i].group)
        if not storage.is_ready(param, new, layout):  # A kernel trusts the layout of whatever is planned.
            raise RuntimeError(f"cannot make state that lies beside a {type(param).__name__} on {param.device}")
        state[param].clear()
        state[param].update(new)
    rest = kind.indices[made:]
    for i, items in zip(rest, storage.blanks_like(new, layout, len(rest)), strict=True):
        state[params[i]].update(items)


def reader_for(params: list[Tensor]) -> MakeReader:
    """The compiled reader, unless the user has asked for no compiler or there is no kernel for the device."""
    if choice.forced() == "tensor" or not all(p.is_cpu or p.is_cuda for p in params):
        return fingerprints.python_reader
    from dwindle.kernels import fast_fingerprints

    return fast_fingerprints.reader


def _alike(params: list[Tensor], members: Sequence[Member], state: Any, reader: MakeReader) -> list[list[int]]:
    states = list(map(state.get, params, repeat(NO_STATE)))
    tensors: list[Any] = [t for p, held in zip(params, states, strict=True) for t in (p, p.grad, *held.values())]
    marks = np.zeros((2, len(tensors)), np.int64)
    reader(marks)(tensors)
    addresses, prints = marks.tolist()
    found: dict[object, list[int]] = defaultdict(list)
    end = 0
    for i, (param, held) in enumerate(zip(params, states, strict=True)):
        start, end = end, end + 2 + len(held)
        if 0 in addresses[start:end]:  # A fingerprint says all about a tensor only if it has an address.
            found[i].append(i)
            continue
        awaited = (param.requires_grad, getattr(param, "grad_dtype", None)) if tensors[start + 1] is None else None
        found[id(members[i].method), awaited, shards.is_flattened(param), *held, *prints[start:end]].append(i)
    return list(found.values())
