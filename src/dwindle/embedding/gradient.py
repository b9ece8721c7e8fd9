"""A table's gradient is kept as its rows, and shown as the dense gradient that torch's layer would have."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dwindle import torch_compat
from dwindle.ops import Value

# Calls that need only the rows, since the zeros of the others add nothing and stay zero.
NORMS = {"norm", "linalg_vector_norm", "_foreach_norm"}
SCALINGS = {
    "mul_",
    "div_",
    "__imul__",
    "__idiv__",
    "_foreach_mul_",
    "_foreach_div_",
    "_amp_foreach_non_finite_check_and_unscale_",
}
CLEARINGS = {"zero_", "_foreach_zero_"}
# Properties and methods that read no value.
METADATA = {
    *("register_hook", "register_post_accumulate_grad_hook", "_post_accumulate_grad_hooks"),
    *("shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad", "grad_fn", "grad_dtype"),
    *("is_leaf", "retains_grad", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized", "_version"),
    *(
        "size",
        "dim",
        "numel",
        "nelement",
        "element_size",
        "is_floating_point",
        "is_complex",
        "__len__",
        "requires_grad_",
    ),
}


def name_of(function: Callable[..., Value]) -> str:
    """That of the property, for its getter or setter."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__", "__delete__") else name  # type: ignore[attr-defined]


def replaced[T](value: Value, kind: type[T], change: Callable[[T], Value]) -> Value:
    """The arguments of a call, with each of one class changed."""
    if type(value) in (list, tuple):
        return type(value)(replaced(item, kind, change) for item in value)
    if type(value) is dict:
        return {key: replaced(item, kind, change) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def summed(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a sparse gradient's rows, each row once."""
    indices, values = torch_compat.sparse_parts(sparse)
    if not sparse.is_coalesced() and not (indices[0, 1:] > indices[0, :-1]).all():
        indices, values = torch_compat.sparse_parts(sparse.coalesce())
    return indices[0], values


class RowGradient(Tensor):
    """Any call that needs more than the rows makes the table's gradient dense, and gets that."""

    table: Tensor
    sparse: Tensor

    @staticmethod
    def of(table: Tensor, sparse: Tensor) -> "RowGradient":
        shown = (
            torch.full((), math.nan, dtype=sparse.dtype, device=sparse.device)
            .expand(sparse.shape)
            .as_subclass(RowGradient)
        )
        shown.table, shown.sparse = table, sparse
        return shown

    def made_dense(self) -> Tensor | None:
        return vars(self.sparse).get("dense")

    def dense(self) -> Tensor:
        if (dense := self.made_dense()) is None:
            dense = vars(self.sparse)["dense"] = self.sparse.to_dense()
            if self.table.grad is self.sparse:
                self.table.grad = dense
        return dense

    def rows(self) -> Tensor:
        indices, values = summed(self.sparse)
        if len(indices) != len(torch_compat.sparse_parts(self.sparse)[1]):
            self.sparse.copy_(torch.sparse_coo_tensor(indices[None], values, self.sparse.shape, check_invariants=False))
        return torch_compat.sparse_parts(self.sparse)[1]

    @classmethod
    def __torch_function__(
        cls, function: Value, types: object, args: Sequence[Value] = (), kwargs: Value = None
    ) -> Value:
        name, kwargs = name_of(function), kwargs or {}
        with torch_compat.plain_tensors():
            if name in METADATA:
                return function(*args, **kwargs)
            if name in ("data", "detach") and len(args) == 1 and args[0].made_dense() is None:
                return args[0]
            if name in CLEARINGS or _needs_only_rows(name, args, kwargs):
                part = (lambda g: g.sparse) if name in CLEARINGS else RowGradient.rows
                first = replaced(args[0], cls, lambda g: part(g) if g.made_dense() is None else g.dense())
                result = function(first, *args[1:], **kwargs)
                return args[0] if result is first else result
            args, kwargs = replaced((args, kwargs), cls, RowGradient.dense)
        return function(*args, **kwargs)


def _needs_only_rows(name: str, args: Sequence[Value], kwargs: dict[str, Value]) -> bool:
    others = [x for x in (*args[1:], *kwargs.values()) if not (x is None or x is False or isinstance(x, torch.dtype))]
    if name in ("clamp_", "clip_") and not args[1:]:
        low, high = (kwargs.get(key) for key in ("min", "max"))
        return all(isinstance(x, int | float) for x in others) and (low or 0) <= 0 <= (high or 0)
    if name in NORMS:
        order = next(iter(others), 2)
        whole = kwargs.get("dim") is None and len(others) <= 1
        return whole and (order == "fro" or (isinstance(order, int | float) and 0 < order < math.inf))
    return name in SCALINGS and all(
        isinstance(x, int | float) or (type(x) is Tensor and x.numel() == 1) for x in others
    )
