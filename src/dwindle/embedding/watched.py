"""A table, its moments and their aliases, as tensors that settle their ledger before anything reads or writes them."""

import copy
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter
from torch.nn import functional as F

from dwindle import torch_compat
from dwindle.embedding import lookup
from dwindle.embedding.gradient import METADATA, RowGradient, name_of, replaced
from dwindle.embedding.ledger import Ledger
from dwindle.ops import Value

MARK = "dwindle_table"  # The attribute of a parameter whose layer is ours.
ROW_COST = 5  # Stepping a row on its own takes this many times as long as in a dense step.
FIXED_COST = {"cpu": 1 << 18, "cuda": 1 << 26}  # Elements that a dense step gets through while one by rows starts.


def rows_pay(table: Tensor, count: int) -> bool:
    """Whether stepping so many rows is quicker than a dense step."""
    size = table.numel()
    return ROW_COST * count * (size // max(1, len(table))) + FIXED_COST.get(table.device.type, 1 << 22) < size


def is_alone() -> bool:
    """Replicas would catch up at different times, and so round differently."""
    return not (dist.is_available() and dist.is_initialized())


def claim(param: Tensor) -> None:
    """Until a dwindle optimizer calls this, a table is a plain parameter."""
    if type(param) is Parameter and is_alone() and rows_pay(param, 0):
        watch(param, Ledger())
        torch_compat.mark_as_parameter(param)


def settle_for(index: Tensor, table: Tensor) -> None:
    """Another subclass, such as a nested tensor, takes a call before the table can see it."""
    if type(index) is not Tensor and isinstance(table, Watched):
        table.ledger.settle()


def watch(tensor: Tensor, ledger: Ledger) -> None:
    tensor.__class__ = Watched
    vars(tensor)["ledger"] = ledger


class Watched(Tensor):
    ledger: Ledger

    @classmethod
    @torch_compat.never_compiled
    def __torch_function__(
        cls, function: Value, types: object, args: Sequence[Value] = (), kwargs: Value = None
    ) -> Value:
        name, kwargs = name_of(function), kwargs or {}
        if RowGradient in types:  # type: ignore[operator]
            return RowGradient.__torch_function__(function, types, args, kwargs) if name != "grad" else _set_grad(*args)
        with torch_compat.plain_tensors():
            if name in METADATA:
                return function(*args, **kwargs)
            if name == "grad" and isinstance(args[0], cls):
                return _shown(args[0], function(*args))
            if parts := _as_lookup(function, args):
                return _look_up(*parts, kwargs)
            replaced((args, kwargs), cls, lambda tensor: tensor.ledger.settle())
            if name == "data" and len(args) == 2 and isinstance(shown := _shown(args[0], args[0].grad), RowGradient):
                shown.dense()  # A cast is about to change both.
            result = function(*args, **kwargs)
            if name == "detach":  # It has to keep the class, and so a state dict that lives on slows nothing down.
                watch(result, args[0].ledger)
                vars(result)["_alias"] = args[0].ledger.note_alias(result)
            elif function is torch.autograd.grad:
                inputs = zip(args[1], result, strict=False)
                return tuple(g.to_dense() if isinstance(x, cls) and _shown(x, g) is not g else g for x, g in inputs)
        return result

    def as_subclass(self, cls: type[Value]) -> Value:
        return self.data.as_subclass(cls) if not self.requires_grad else self.view_as(self).as_subclass(cls)

    def plain(self) -> Tensor:
        """What a copy or a file holds."""
        plain = Parameter(self.data, self.requires_grad) if isinstance(self, Parameter) else self.data
        vars(plain).update({key: value for key, value in vars(self).items() if key != "ledger" and key[0] != "_"})
        return plain

    def __reduce_ex__(self, protocol: SupportsIndex) -> Value:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self.plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())


def _shown(table: Watched, grad: Tensor | None) -> Tensor | None:
    hidden = grad is not None and grad.is_sparse and not table.ledger.looks_sparse
    return RowGradient.of(table, grad) if hidden and grad is not None else grad


def _set_grad(tensor: Tensor, grad: RowGradient) -> None:
    with torch_compat.plain_tensors():
        if tensor is not grad.table or tensor.grad is not grad.sparse:
            tensor.grad = grad.dense()


def _as_lookup(function: Value, args: Sequence[Value]) -> tuple[Callable[..., Tensor], Watched, Tensor] | None:
    """The function, the table and the indices."""
    if function in (F.embedding, F.embedding_bag):
        index, table = args
    elif function is Tensor.__getitem__:
        table, index = args
    else:
        return None
    plain = type(index) is Tensor and index.dtype in (torch.int64, torch.int32) and not torch_compat.is_transforming()
    if not (
        plain
        and not index.is_nested
        and isinstance(table, Watched)
        and table.dim() == 2
        and index.device == table.device
    ):
        return None
    if function is not Tensor.__getitem__:
        return function, table, index
    return (F.embedding, table, torch.where(index < 0, index + len(table), index)) if index.dim() else None


def _look_up(function: Callable[..., Tensor], table: Watched, index: Tensor, options: dict[str, Value]) -> Tensor:
    ledger = table.ledger
    learns = (
        MARK in vars(table)
        and table.requires_grad
        and torch.is_grad_enabled()
        and is_alone()
        and not torch_compat.has_gradient_hooks(table)
    )
    if learns:
        ledger.looks_sparse = bool(options.get("sparse"))
    if ledger.debt or (learns and rows_pay(table, index.numel() // 4)):
        found = lookup.Occurrences.of(index, len(table))
        ledger.catch_up(found.rows)
        if learns and index.numel() and rows_pay(table, len(found.rows)):
            return lookup.with_gradient(function, table, index, found, options)
    return function(index, table, **options)
