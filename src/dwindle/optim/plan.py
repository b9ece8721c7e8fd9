"""Checks the parameters that have a gradient, makes their state ready, and finds or builds their batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from operator import is_

import numpy as np
from torch import Tensor
from torch.autograd.graph import increment_version

from dwindle import torch_compat
from dwindle.kernels import atomic, choice
from dwindle.kernels.cuda.queued import is_capturing
from dwindle.kernels.table import Action, Number, Settings
from dwindle.ops import Value
from dwindle.optim import by_rows, distributed, rounding
from dwindle.optim.batch import Batch
from dwindle.optim.by_rows import RowStep
from dwindle.optim.groups import Member
from dwindle.optim.planned import Entry, Planned, plan_each
from dwindle.optim.state import REAL, State, StateSpec, is_ready, made_ready, spec_of
from dwindle.optim.tensor_checks import check_param, check_state

type States = dict[Tensor, State]

NO_STATE: State = {}
MOST_BATCHES = 16  # Sets of parameters that take turns, like the heads of a model, each keep their batch.


def checked_spec(param: Tensor, state: State, member: Member) -> StateSpec:
    """Raises whatever would stop this parameter's step, and changes nothing."""
    name = member.name
    spec = spec_of(param, member.method, name)
    check_param(param, name)
    distributed.check_gatherable(param, spec.arrays.values(), name)
    check_state(param, state, spec, name)
    return spec


@dataclass(slots=True)
class Bound:
    """A step that is ready to be taken. `changes` put any new state in place, and must come first."""

    batch: Batch
    params: list[Tensor]
    tensors: list[Tensor]
    changes: Sequence[Action]
    by_rows: Sequence[RowStep] = ()

    @property
    def queued(self) -> bool:
        return self.batch.queued and not self.by_rows

    def squares(self) -> Number:
        total = self.batch.squares(self.tensors)
        for step in self.by_rows:
            total = total + step.squares()
        return total

    def take(self, also: Sequence[Action]) -> None:
        """All of the step and of `also`, or nothing."""
        actions = [*self.changes]
        for kernel in self.batch.kernels:
            actions.append(kernel.prepare(self.tensors))
        for step in self.by_rows:
            actions.append(step.prepare())
        actions += also
        increment_version(self.params)  # Autograd cannot see a write through a pointer.
        atomic.run(actions, self.batch.native and not self.by_rows)


class Plan:
    def __init__(self, members: list[Member], settings: Settings, first_count: int) -> None:
        self.members, self.settings, self.first_count = members, settings, first_count
        self.batches: dict[bytes, Batch] = {}
        self.everyone = list(range(len(members)))
        self.planned: dict[int, Planned] = {}
        self.known: dict[object, tuple[StateSpec, bool]] = {}  # Parameters that look alike share one check.
        self.sparse: set[int] = set()  # The parameters that have had a gradient of some rows.

    def claim(self, params: list[Tensor], members: list[Member]) -> None:
        """From now on, the tables among these parameters get gradients of rows."""
        self._expect_rows(by_rows.claim(params, members))

    def _expect_rows(self, members: list[Member]) -> None:
        self.sparse |= {member.param_index - self.members[0].param_index for member in members}

    def bind(self, everyone: list[Tensor], state: States) -> Bound:
        grads = [param.grad for param in everyone]
        return self._bind_both(everyone, grads, state) if self.sparse else self._bind_dense(everyone, grads, state)

    def _bind_both(self, everyone: list[Tensor], grads: list[Value], state: States) -> Bound:
        """Gradients of some rows take steps of their own, beside the batch of the others."""
        steps, changes, dense = list[RowStep](), list[Action](), list(grads)
        for i in sorted(self.sparse):
            if (sparse := by_rows.sparse_of(everyone[i], grads[i], self.members[i])) is not None:
                with torch_compat.plain_tensors():
                    steps.append(self._row_step(everyone[i], sparse, self.members[i], state))
                    changes += _changes(steps[-1].entry, state)
                dense[i] = None
        bound = self._bind_dense(everyone, dense, state)
        if bound.by_rows:  # It has found more such gradients, and has started again with all of them.
            return bound
        params = bound.params + [step.entry.param for step in steps]
        return Bound(bound.batch, params, bound.tensors, [*bound.changes, *changes], steps)

    def _row_step(self, param: Tensor, sparse: Tensor, member: Member, state: States) -> RowStep:
        old = state.get(param, NO_STATE)
        if spec := by_rows.unchanged_spec(param, old, member):
            entry = Entry(param, member, spec, old, old)
        else:
            (entry,) = self._entries([param], [old], [member])
        return RowStep(entry, sparse, self.settings, self.first_count)

    def _bind_dense(self, everyone: list[Tensor], grads: list[Value], state: States) -> Bound:
        params, present = everyone, bytes([grad is not None for grad in grads])
        chosen = self.everyone
        if 0 in present:
            chosen = np.frombuffer(present, bool).nonzero()[0].tolist()
            params, grads = [params[i] for i in chosen], [grads[i] for i in chosen]
        in_order = len(state) == len(params) and all(map(is_, state, params))  # Hashing a tensor is slow.
        states = list(state.values() if in_order else map(state.get, params, repeat(NO_STATE)))
        batch = self.batches.get(present)
        if not batch and all(i in self.planned for i in chosen):
            batch = self._new_batch(present, [self.planned[i] for i in chosen], params, everyone)
        if batch and (tensors := batch.bind(params, states, grads)) is not None:
            return Bound(batch, params, tensors, ())

        members = [self.members[i] for i in chosen]
        if found := [
            m for p, g, m in zip(params, grads, members, strict=True) if by_rows.sparse_of(p, g, m) is not None
        ]:
            self._expect_rows(found)
            return self.bind(everyone, state)
        _refuse_capture()
        self.claim(params, members)
        entries = self._entries(params, states, members)
        planned = plan_each(entries, grads, self.first_count)
        self.planned.update(zip(chosen, planned, strict=True))
        batch = self._new_batch(present, planned, params, everyone)
        tensors = batch.bind(params, [entry.state for entry in entries], grads)
        assert tensors is not None
        return Bound(batch, params, tensors, [change for entry in entries for change in _changes(entry, state)])

    def _new_batch(self, present: bytes, planned: list[Planned], params: list[Tensor], everyone: list[Tensor]) -> Batch:
        _refuse_capture()
        batch = Batch(planned, params, everyone, self.settings)
        self.batches = (self.batches if len(self.batches) < MOST_BATCHES else {}) | {present: batch}
        return batch

    def check(self, params: dict[int, Tensor], state: States) -> None:
        """Raise whatever would stop the step of these parameters, which need no gradient yet."""
        states = [state.get(param, NO_STATE) for param in params.values()]
        with torch_compat.plain_tensors():
            self._checked(list(params.values()), states, [self.members[i] for i in params])

    def _checked(
        self, params: list[Tensor], states: list[State], members: list[Member]
    ) -> list[tuple[StateSpec, bool]]:
        """Each parameter's spec, and whether its state is ready."""
        tensors = [t for param, state in zip(params, states, strict=True) for t in (param, *state.values())]
        reader = choice.reader_for(params)(len(tensors))
        reader.read(tensors)
        addresses, prints, end = reader.addresses.tolist(), reader.prints.tolist(), 0
        results = []
        for param, old, member in zip(params, states, members, strict=True):
            start, end = end, end + 1 + len(old)
            looks = (
                member.group_index,
                getattr(param.grad, "dtype", None),
                torch_compat.is_flattened(param),
                *old,
                *prints[start:end],
            )
            if 0 in addresses[start:end] or looks not in self.known:  # The print of such a tensor says little.
                spec = checked_spec(param, old, member)
                self.known[looks] = spec, is_ready(param, old, spec)
            results.append(self.known[looks])
        return results

    def _entries(self, params: list[Tensor], states: list[State], members: list[Member]) -> list[Entry]:
        entries: list[Entry] = []
        owners: dict[int, Entry] = {}  # A parameter may be listed twice, and two may have been given one state.
        checked = self._checked(params, states, members)
        for param, old, member, (spec, ready) in zip(params, states, members, checked, strict=True):
            home = id(param if old is NO_STATE else old)
            if home in owners:
                new = _shared_state(owners[home], param, member, spec)
            elif (cast := rounding.was_cast(param, old)) or not ready:
                new = made_ready(param, old, spec, member.group, copy=cast)
            else:
                new = old
            entries.append(Entry(param, member, spec, old, new))
            owners.setdefault(home, entries[-1])
        return entries


def _refuse_capture() -> None:
    if is_capturing():  # Every replay would set the state to zero again.
        raise RuntimeError("take one step with these parameters before capturing step() in a CUDA graph")


def _shared_state(owner: Entry, param: Tensor, member: Member, spec: StateSpec) -> State:
    if not is_ready(param, owner.state, spec):
        raise ValueError(
            f"{owner.member.name} and {member.name} have one state, and need it in different forms: "
            "list each parameter in one group, and give each its own state"
        )
    return owner.state


def _changes(entry: Entry, state: States) -> Iterator[Action]:
    param, _, spec, old, new = entry
    if new is not old:
        yield state[param].clear
        yield partial(state[param].update, new)
    if rounding.was_cast(param, old):
        yield partial(distributed.local(param).data.copy_, rounding.recast(param, old, new, spec))
    if spec.variant.weights.extra:
        yield partial(setattr, param, rounding.DTYPE, REAL[param.dtype])
