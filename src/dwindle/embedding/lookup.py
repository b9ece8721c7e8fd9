"""Looks rows up in a table. Only those rows are made current, and the gradient holds each of them once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dwindle.ops import Value


class Occurrences(NamedTuple):
    """`order` lists the positions of the indices, row by row, and each row's begin at its offset."""

    rows: np.ndarray
    order: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, index: Tensor, count: int) -> "Occurrences":
        flat = index.cpu().numpy().astype(np.int64).ravel()
        if len(flat) and not 0 <= flat.min() <= flat.max() < count:
            wrong = flat.min() if flat.min() < 0 else flat.max()
            raise IndexError(f"index {wrong} is out of range for a table of {count} rows")
        bits = len(flat).bit_length()
        keys = np.sort(flat << bits | np.arange(len(flat)))  # Several times quicker than a stable argsort.
        ordered = keys >> bits
        offsets = np.flatnonzero(np.diff(ordered, prepend=-1))
        return cls(ordered[offsets], keys & ((1 << bits) - 1), offsets)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Value, table: Tensor, index: Tensor, found: Occurrences, padding: int | None, mode: str) -> Tensor:
        ctx.found, ctx.shape, ctx.padding, ctx.mode = found, table.shape, padding, mode
        out = table.new_empty(*index.shape, table.shape[1])  # A view could not be changed in place.
        torch.index_select(table, 0, index.flatten(), out=out.view(-1, table.shape[1]))
        return out

    @staticmethod
    def backward(ctx: Value, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, order, offsets = (torch.from_numpy(array).to(grad.device) for array in ctx.found)
        values = F.embedding_bag(order, grad.reshape(-1, ctx.shape[1]).contiguous(), offsets, mode=ctx.mode)
        if ctx.padding is not None:
            values[rows == ctx.padding] = 0
        return torch.sparse_coo_tensor(rows[None], values, ctx.shape, check_invariants=False), None, None, None, None


def with_gradient(
    function: Callable[..., Tensor], table: Tensor, index: Tensor, found: Occurrences, options: dict[str, Value]
) -> Tensor:
    """`function` is `F.embedding` or `F.embedding_bag`. The rows must be current."""
    rows, padding = torch.from_numpy(found.rows).to(table.device), options.get("padding_idx")
    padding = None if padding is None else padding % len(table)
    if options.get("max_norm") is not None:
        F.embedding(rows, table.detach(), max_norm=options["max_norm"], norm_type=options["norm_type"])
    if function is F.embedding:
        return _Gather.apply(table, index, found, padding, "mean" if options.get("scale_grad_by_freq") else "sum")
    each = np.arange(len(rows))
    small = _Gather.apply(table, rows, Occurrences(found.rows, each, each), None, "sum")
    padding = next(iter(each[found.rows == padding].tolist()), None)
    inverse = torch.searchsorted(rows, index.contiguous().long()).to(index.dtype)
    return function(inverse, small, **options | {"max_norm": None, "sparse": False, "padding_idx": padding})
