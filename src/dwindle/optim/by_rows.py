"""The step of a parameter whose gradient has only some rows.

The other rows are left alone if an idle step would not move them, and are owed the step if the parameter has a ledger.
Otherwise all rows take it now.
"""

import warnings
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dwindle import torch_compat
from dwindle.embedding import idle, ledger, watched
from dwindle.embedding.gradient import RowGradient, summed
from dwindle.embedding.watched import Watched
from dwindle.kernels import choice, rows
from dwindle.kernels.element import NOISE_COUNT, Shared
from dwindle.kernels.fingerprints import PLAIN
from dwindle.kernels.table import Action, Operands, Rows, Settings
from dwindle.kernels.tensor.arrays import sum_of_squares
from dwindle.optim import rounding
from dwindle.optim.groups import Member
from dwindle.optim.planned import Entry
from dwindle.optim.state import State, StateSpec, stored_moments
from dwindle.optim.tensor_checks import check_grad

PATIENCE = 20  # Dense steps in a row after which a table says why.


def _may_go_by_rows(member: Member) -> bool:
    return member.method.rule.elementwise and not member.group.get("capturable")


def claim(params: list[Tensor], members: list[Member]) -> list[Member]:
    """Watch the tables among some parameters, and return those that are watched."""
    for param, member in zip(params, members, strict=True):
        if watched.MARK in vars(param) and _may_go_by_rows(member):
            watched.claim(param)
    return [member for param, member in zip(params, members, strict=True) if type(param) is Watched]


def sparse_of(param: Tensor, grad: Tensor | None, member: Member) -> Tensor | None:
    """The gradient as a sparse tensor, if it can be stepped by rows."""
    if type(grad) is RowGradient and grad.made_dense() is None:
        grad = grad.sparse
    if type(grad) is not Tensor or not grad.is_sparse or grad.sparse_dim() != 1 or not _may_go_by_rows(member):
        return None
    with torch_compat.plain_tensors():
        suits = type(param) in (*PLAIN, Watched) and param.is_contiguous() and param.is_floating_point()
        return grad if suits and param.numel() and not param.is_meta else None


def unchanged_spec(param: Tensor, state: State, member: Member) -> StateSpec | None:
    """The last step's, while its debt shows that nothing has touched the tensors. Any other debt is settled."""
    if not isinstance(param, Watched) or not (debt := param.ledger.debt):
        return None
    spec, outline = debt.plan
    if outline == _outline(state, member) and param.grad is not None and param.grad.dtype == param.dtype:
        return spec
    param.ledger.settle()
    return None


def _outline(state: State, member: Member) -> object:
    held = [(key, type(value), value.data_ptr() if isinstance(value, Tensor) else 0) for key, value in state.items()]
    return member.method, member.param_index, held


class RowStep:
    """It is made and taken with plain tensors, which settle nothing."""

    def __init__(self, entry: Entry, sparse: Tensor, settings: Settings, first_count: int) -> None:
        param, member, spec, old, state = entry
        check_grad(param, sparse, member.name)
        self.entry, self.sparse, self.settings = entry, sparse, settings
        self.arrays = [param, *(state[key] for key in spec.arrays)]
        indices, values = summed(sparse)
        self.indices, self.values = (
            indices.cpu().numpy(),
            values.detach().contiguous().view(len(indices), param[0].numel()),
        )
        if len(indices) and not 0 <= self.indices.min() <= self.indices.max() < len(param):
            raise IndexError(f"the sparse gradient of {member.name} has an index outside its {len(param)} rows")
        begun = (
            {} if "step" in state else {"step": spec.scalar(bool(stored_moments(old, spec.variant.method.rule.slots)))}
        )
        count = {NOISE_COUNT: rounding.counter(param, state, spec, first_count)} if spec.variant.stochastic else {}
        self.scalars = [(begun | state | count)[key] for key in spec.variant.scalars]

    def squares(self) -> float:
        return sum_of_squares([self.values])

    def prepare(self) -> Action:
        self.settings.wait()
        if isinstance(param := self.entry.param, Watched) and param.ledger.exposed == PATIENCE:
            param.ledger.exposed += 1
            warnings.warn(
                f"{self.entry.member.name} takes dense steps, because another tensor or an array shares its memory "
                "or its state's, as the argument of from_pretrained does. Delete that, or make it a copy.",
                stacklevel=2,
            )
        variant, table = self.entry.spec.variant, self.settings.table
        scalars, shared = [scalar.item() for scalar in self.scalars], Shared(*table[0, : len(Shared._fields)])
        step, after = idle.measure(variant, scalars, table[self.entry.member.group_index + 1].tolist(), shared)
        return partial(self._take, step, scalars, [*after, scalars[-1] + 1])

    @torch.no_grad()
    def _take(self, step: idle.Idle | None, before: list[float], after: list[float]) -> None:
        with torch_compat.plain_tensors():
            param, member, spec, _, _ = self.entry
            book = param.ledger if isinstance(param, Watched) else ledger.Ledger()
            with book.lock:
                book.catch_up(self.indices)
                others_wait = False
                if step is not None and watched.rows_pay(param, len(self.indices)):
                    others_wait = (step.is_still and not book.debt) or self._owe(book, step, after)
                if not others_wait:
                    book.settle()
                    self._take_densely()
                    return
                chosen = Rows(
                    self.indices, ledger.seeds(member.param_index, self.indices), member.group_index, self.values
                )
                rows.step(spec.kernel, spec.variant, self._matrices(), chosen, before, self.settings)
            for scalar, value in zip(self.scalars, after, strict=False):
                scalar.fill_(value)

    def _owe(self, book: ledger.Ledger, step: idle.Idle, after: list[float]) -> bool:
        """Enter this step as owed to the other rows, if they can wait."""
        param, member, spec, _, state = self.entry
        if not isinstance(param, Watched) or not watched.is_alone():
            return False
        if not (book.debt and book.debt.log.append(step)):
            book.settle()
            if not book.sees_every_read(self.arrays) or any(type(t) not in (Tensor, Watched) for t in self.arrays):
                return False
            kernel = choice.kernel_for(idle.catch_up(spec.variant), spec.device, choice.forced())
            debt = ledger.Debt.of(spec.variant, kernel, self._matrices(), member.param_index)
            debt.log.append(step)
            for array in self.arrays[1:]:
                watched.watch(array, book)
            debt.plan = spec, _outline(state, member)
            book.debt = debt
        book.debt.stamps[self.indices], book.debt.noise_count = book.debt.log.now, after[-1]
        return True

    def _matrices(self) -> list[Tensor]:
        return [array.data.view(len(array), -1) for array in self.arrays]

    def _take_densely(self) -> None:
        _, member, spec, _, _ = self.entry
        tensors = [self.sparse.to_dense().contiguous(), *(array.data for array in self.arrays), *self.scalars]
        at, split = np.arange(len(tensors))[None], 1 + len(self.arrays)
        numbers = np.array([[0], [member.group_index], [member.param_index], [tensors[0].numel()]])
        operands = Operands._make([*numbers, at[:, 1:split], at[:, split:]])
        addresses = np.array([tensor.data_ptr() for tensor in tensors])
        kernel = spec.kernel(spec.variant, spec.device, operands, addresses, self.settings)
        kernel.prepare(tensors)()
