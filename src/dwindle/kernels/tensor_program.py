"""Runs a graph as torch operations, in place wherever a value is no longer needed.

Evaluating a rule on tensors directly would allocate for every operation, and take about twice as long.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels import graph
from dwindle.kernels.element import Variant
from dwindle.kernels.graph import Node
from dwindle.ops import NUMBERS

ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "lt", "gt", "ge", "eq")},
    **{name: getattr(NUMBERS, name) for name in ("sqrt", "where", "maximum", "minimum")},
    "div": operator.truediv,
}
ON_TENSORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "sqrt")},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "maximum": lambda a, b, out=None: torch.clamp(b, min=a, out=out),
    "minimum": lambda a, b, out=None: torch.clamp(b, max=a, out=out),
    "clamp": lambda low, high, x, out=None: torch.clamp(x, low, high, out=out),
    "add_scaled": lambda x, s, y, out=None: torch.add(x, y, alpha=s, out=out),
    "add_mul": lambda x, s, y, z, out=None: torch.addcmul(x, y, z, value=s, out=out),
    "add_div": lambda x, s, y, z, out=None: torch.addcdiv(x, y, z, value=s, out=out),
}
COMMUTING = ("add", "mul", "and", "or", "xor")


class Call(NamedTuple):
    function: Callable[..., Any]
    args: list[int]
    result: int
    reuse: int | None = None  # An argument that the result may overwrite.
    spent: Sequence[int] = ()  # Values to let go of afterwards.


class Program:
    def __init__(self, variant: Variant) -> None:
        arithmetic = graph.of_step(variant, noise_is_given=True)
        # torch's compound operations may round differently, which stochastic rounding would show as whole codes.
        forms = _forms(arithmetic, fuse=not variant.stochastic)
        slot = {node: i for i, node in enumerate(arithmetic.nodes)}
        slot |= {node: slot[node.args[0]] for node in arithmetic.nodes if node.name == "spread"}
        self.constants = [node.key if node.name == "constant" else None for node in arithmetic.nodes]
        self.leaves = [(slot[n], n.name, n.key) for n in arithmetic.nodes if not n.args and n.name != "constant"]
        self.arrays, self.tallies = ([slot[n] for n in nodes] for nodes in (arithmetic.arrays, arithmetic.tallies))
        self.scalar_calls = [
            Call(_on_numbers(n), [slot[a] for a in n.args], slot[n])
            for n in arithmetic.nodes
            if n.args and not n.varying
        ]
        last_use = {arg: node for node, (_, args) in forms.items() for arg in args if _is_tensor(arg)}
        shared = {n for node in forms if node.name == "bitcast" for n in (node, *node.args)}
        self.calls = []
        self.boxed: dict[tuple[int, str], int] = {}  # Where to put a number as a tensor of some dtype.
        for node, (name, args) in forms.items():
            spent = [arg for arg in args if last_use.get(arg) is node and slot[arg] not in self.arrays]
            free = [a for a in spent if a.dtype == node.dtype and a.name not in ("grad", "noise") and a not in shared]
            reuse = slot[free[0]] if free and name in ON_TENSORS else None
            function = ON_TENSORS.get(name) or _without_out(node)
            operands = [slot[a] for a in args]
            if name in COMMUTING and not _is_tensor(args[0]):
                operands.reverse()  # Some devices take a scalar on the CPU only in second place.
            if name in COMMUTING and not all(map(_is_tensor, args)):
                operands[1] = self._box(operands[1], node)
            self.calls.append(Call(function, operands, slot[node], reuse, [slot[a] for a in spent]))

    def _box(self, slot: int, user: Node) -> int:
        """torch would make a tensor of a number at every call, which takes as long as a small operation."""
        return self.boxed.setdefault((slot, user.dtype), len(self.constants) + len(self.boxed))

    def prepare(self, **scalars: Sequence[float]) -> list[Any]:
        """The values that are the same for every element, from the "tally", "setting" and "shared" numbers."""
        values: list[Any] = self.constants.copy()
        for slot, name, key in self.leaves:
            if name in scalars:
                values[slot] = scalars[name][key]
        for function, args, result, *_ in self.scalar_calls:
            values[result] = function(*[values[i] for i in args])
        return values + [torch.tensor(values[i], dtype=getattr(torch, d), device="cpu") for i, d in self.boxed]

    def run(self, prepared: list[Any], arrays: list[Tensor], grad: Tensor, noise: Sequence[Tensor]) -> list[Tensor]:
        """The new arrays. Each is its old one, overwritten, or shares no memory with any."""
        values = prepared.copy()
        for slot, name, key in self.leaves:
            if values[slot] is None:
                values[slot] = grad if name == "grad" else noise[key] if name == "noise" else arrays[key[0]]
        for function, args, result, reuse, spent in self.calls:
            operands = [values[i] for i in args]
            values[result] = function(*operands) if reuse is None else function(*operands, out=values[reuse])
            for i in spent:
                values[i] = None
        results = zip((values[i] for i in self.arrays), arrays, strict=True)
        return [new.clone() if new is not old and any(new is x for x in arrays) else new for new, old in results]


of_step = cache(Program)


def _forms(arithmetic: graph.Graph, fuse: bool) -> dict[Node, tuple[str, Sequence[Node]]]:
    """The operation and the arguments for each tensor that has to be computed, in order."""
    uses = Counter([*arithmetic.arrays, *(arg for node in arithmetic.nodes for arg in node.args)])
    forms, needed = {}, set(arithmetic.arrays)
    for node in reversed(arithmetic.nodes):
        if node in needed and node.args and _is_tensor(node):
            args = sorted(node.args, key=_is_tensor) if node.name in ("maximum", "minimum") else node.args
            forms[node] = (fuse and node.name == "add" and _compound(node, uses)) or _clamp(node) or (node.name, args)
            needed.update(forms[node][1])
    return dict(reversed(forms.items()))


def _compound(total: Node, uses: Counter[Node]) -> tuple[str, Sequence[Node]] | None:
    """x + s·y, x + s·y·z or x + s·y/z as one operation, for a scalar s."""

    def scaled(node: Node) -> bool:
        return node.name == "mul" and uses[node] == 1 and not _is_tensor(node.args[0])

    orders = [(x, term) for x, term in (total.args, total.args[::-1]) if _is_tensor(x) and uses[term] == 1]
    for x, term in orders:
        if term.name in ("mul", "div") and scaled(term.args[0]) and _is_tensor(term.args[1]):
            return f"add_{term.name}", (x, *term.args[0].args, term.args[1])
    return next((("add_scaled", (x, *term.args)) for x, term in orders if scaled(term)), None)


def _clamp(node: Node) -> tuple[str, Sequence[Node]] | None:
    if node.name != "maximum" or node.args[1].name != "minimum":
        return None
    low, high, x = node.args[0], *node.args[1].args
    return None if _is_tensor(low) or _is_tensor(high) else ("clamp", (low, high, x))


def _is_tensor(node: Node) -> bool:
    return node.varying and node.name != "spread"


def _on_numbers(node: Node) -> Callable[..., Any]:
    if node.name == "cast":
        kind = np.dtype(node.dtype).type
        return lambda x: kind(x).item() if abs(x) < 3e38 else x
    return ON_NUMBERS[node.name]


def _without_out(node: Node) -> Callable[..., Any]:
    if node.name in graph.COMPARISONS:
        return getattr(operator, node.name)
    dtype = getattr(torch, node.dtype)
    if node.name == "bitcast":
        return lambda x: x.view(dtype)
    if node.name == "cast":
        return lambda x: x.to(dtype)
    if not node.args[0].varying:
        return lambda condition, a, b: (a if condition else b).clone()
    return lambda condition, a, b: torch.where(
        condition, a if isinstance(a, Tensor) else condition.new_full((), a, dtype=dtype), b
    )
