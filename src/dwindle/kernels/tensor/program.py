"""Runs a graph as torch operations, in place wherever a value is no longer needed.

Evaluating a rule on tensors directly would allocate for every operation, and take about twice as long.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels import record
from dwindle.kernels.element import Variant
from dwindle.kernels.record import COMPARISONS, Graph, Leaf, Node, Op
from dwindle.ops import Value


class Compound(Enum):
    """Several operations that torch has as one."""

    CLAMP, ADD_SCALED, ADD_MUL, ADD_DIV = auto(), auto(), auto(), auto()


type Operation = tuple[Op | Leaf | Compound, Sequence[Node]]
type Code = Callable[..., Value]


def _where(condition: Value, a: Value, b: Value, dtype: torch.dtype) -> Tensor:
    if not isinstance(condition, Tensor):
        chosen, other = (a, b) if condition else (b, a)
        return chosen.clone() if isinstance(chosen, Tensor) else torch.full_like(other, chosen)
    return torch.where(condition, a if isinstance(a, Tensor) else condition.new_full((), a, dtype=dtype), b)


# For each operation, its code on NumPy's scalars and on tensors. Those in `TYPED` take the result's dtype too.
CODE: dict[Op | Leaf | Compound, tuple[Code | None, Code]] = {
    **{op: (getattr(operator, op.name.lower()),) * 2 for op in COMPARISONS},
    Op.ADD: (operator.add, torch.add),
    Op.SUB: (operator.sub, torch.sub),
    Op.MUL: (operator.mul, torch.mul),
    Op.DIV: (operator.truediv, torch.div),
    Op.POW: (operator.pow, torch.pow),
    Op.NEG: (operator.neg, torch.neg),
    Op.ABS: (abs, torch.abs),
    Op.SQRT: (np.sqrt, torch.sqrt),
    Op.COS: (np.cos, torch.cos),
    Op.AND: (operator.and_, torch.bitwise_and),
    Op.OR: (operator.or_, torch.bitwise_or),
    Op.XOR: (operator.xor, torch.bitwise_xor),
    Op.SHL: (operator.lshift, torch.bitwise_left_shift),
    Op.SHR: (operator.rshift, torch.bitwise_right_shift),
    Op.MAXIMUM: (lambda a, b: a if a > b else b, lambda a, b, out=None: torch.clamp(b, min=a, out=out)),
    Op.MINIMUM: (lambda a, b: a if a < b else b, lambda a, b, out=None: torch.clamp(b, max=a, out=out)),
    Op.WHERE: (lambda condition, a, b, dtype: a if condition else b, _where),
    Op.CAST: (lambda x, dtype: x.astype(dtype), lambda x, dtype: x.to(dtype)),
    Op.BITCAST: (lambda x, dtype: x.view(dtype), lambda x, dtype: x.view(dtype)),
    Compound.CLAMP: (None, lambda low, high, x, out=None: torch.clamp(x, low, high, out=out)),
    Compound.ADD_SCALED: (None, lambda x, s, y, out=None: torch.add(x, y, alpha=s, out=out)),
    Compound.ADD_MUL: (None, lambda x, s, y, z, out=None: torch.addcmul(x, y, z, value=s, out=out)),
    Compound.ADD_DIV: (None, lambda x, s, y, z, out=None: torch.addcdiv(x, y, z, value=s, out=out)),
}
TYPED = (Op.WHERE, Op.CAST, Op.BITCAST)
COMMUTING = (Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR)


class Call(NamedTuple):
    function: Code
    args: list[int]
    result: int
    reuse: int | None = None  # An argument that the result may overwrite.
    spent: Sequence[int] = ()  # Values to let go of afterwards.


class Program:
    """Every value has a slot in one list."""

    def __init__(self, variant: Variant) -> None:
        graph = record.of_step(variant, noise_is_given=True)
        # torch's compound operations may round differently, which stochastic rounding would show as whole codes.
        operations = _operations(graph, fuse=not variant.stochastic)
        slot = {node: i for i, node in enumerate(graph.nodes)}
        slot |= {node: slot[node.args[0]] for node in graph.nodes if node.op is Op.SPREAD}
        self.count = len(graph.nodes)
        self.numbers = [(slot[n], n) for n in graph.nodes if not n.args and not n.varying]
        self.inputs = [(slot[n], n) for n in graph.nodes if not n.args and n.varying]
        self.arrays, self.scalars = ([slot[n] for n in nodes] for nodes in (graph.arrays, graph.scalars))
        uniform = [n for n in graph.nodes if n.args and not n.varying]
        self.scalar_calls = [Call(_code(n.op, n), [slot[a] for a in n.args], slot[n]) for n in uniform]
        last_use = {arg: node for node, (_, args) in operations.items() for arg in args if _is_tensor(arg)}
        aliased = {n for node in operations if node.op is Op.BITCAST for n in (node, *node.args)}
        self.calls = []
        self.boxed: dict[tuple[int, str], int] = {}  # Where to put a number as a tensor of some dtype.
        for node, (op, args) in operations.items():
            spent = [arg for arg in args if last_use.get(arg) is node and slot[arg] not in self.arrays]
            free = [a for a in spent if a.dtype == node.dtype and a.op not in (Leaf.GRAD, Leaf.NOISE)]
            free = [a for a in free if a not in aliased and op not in TYPED]
            operands = [slot[a] for a in args]
            if op in COMMUTING and not _is_tensor(args[0]):
                operands.reverse()  # Some devices take a scalar on the CPU only in second place.
            if op in COMMUTING and not all(map(_is_tensor, args)):
                # torch would make a tensor of a number at every call, which takes as long as a small operation.
                operands[1] = self.boxed.setdefault((operands[1], node.dtype), self.count + len(self.boxed))
            reuse = slot[free[0]] if free else None
            self.calls.append(Call(_code(op, node), operands, slot[node], reuse, [slot[a] for a in spent]))

    def prepare(self, scalars: Sequence[float], settings: Sequence[float], shared: Sequence[float]) -> list[Value]:
        """The values that are the same for every element."""
        given = {Leaf.SCALAR: scalars, Leaf.SETTING: settings, Leaf.SHARED: shared}
        values: list[Value] = [None] * self.count
        with np.errstate(all="ignore"):
            for slot, node in self.numbers:
                values[slot] = np.dtype(node.dtype).type(given[node.op][node.key] if node.op in given else node.key)
            for function, args, result, *_ in self.scalar_calls:
                values[result] = function(*[values[i] for i in args])
        values = [None if value is None else value.item() for value in values]
        return values + [torch.tensor(values[i], dtype=getattr(torch, d), device="cpu") for i, d in self.boxed]

    def run(self, prepared: list[Value], arrays: list[Tensor], grad: Tensor, noise: Sequence[Tensor]) -> list[Tensor]:
        """The new arrays. Each is its old one, overwritten, or shares no memory with any."""
        values = prepared.copy()
        for slot, node in self.inputs:
            values[slot] = (
                grad if node.op is Leaf.GRAD else noise[node.key] if node.op is Leaf.NOISE else arrays[node.key[0]]
            )
        for function, args, result, reuse, spent in self.calls:
            operands = [values[i] for i in args]
            values[result] = function(*operands) if reuse is None else function(*operands, out=values[reuse])
            for i in spent:
                values[i] = None
        results = zip((values[i] for i in self.arrays), arrays, strict=True)
        return [new.clone() if new is not old and any(new is x for x in arrays) else new for new, old in results]


of_step = cache(Program)


def _code(op: Op | Leaf | Compound, node: Node) -> Code:
    code = CODE[op][node.varying]
    assert code
    return partial(code, dtype=getattr(torch, node.dtype) if node.varying else node.dtype) if op in TYPED else code


def _operations(graph: Graph, fuse: bool) -> dict[Node, Operation]:
    """The operation and the arguments for each tensor that has to be computed, in order."""
    uses = Counter([*graph.arrays, *(arg for node in graph.nodes for arg in node.args)])
    operations, needed = {}, set(graph.arrays)
    for node in reversed(graph.nodes):
        if node in needed and node.args and _is_tensor(node):
            args = sorted(node.args, key=_is_tensor) if node.op in (Op.MAXIMUM, Op.MINIMUM) else node.args
            operations[node] = (fuse and node.op is Op.ADD and _compound(node, uses)) or _clamp(node) or (node.op, args)
            needed.update(operations[node][1])
    return dict(reversed(operations.items()))


def _compound(total: Node, uses: Counter[Node]) -> Operation | None:
    """x + s·y, x + s·y·z or x + s·y/z as one operation, for a scalar s."""

    def scaled(node: Node) -> bool:
        return node.op is Op.MUL and uses[node] == 1 and not _is_tensor(node.args[0])

    orders = [(x, term) for x, term in (total.args, total.args[::-1]) if _is_tensor(x) and uses[term] == 1]
    for x, term in orders:
        if term.op in (Op.MUL, Op.DIV) and scaled(term.args[0]) and _is_tensor(term.args[1]):
            return Compound[f"ADD_{term.op.name}"], (x, *term.args[0].args, term.args[1])
    return next(((Compound.ADD_SCALED, (x, *term.args)) for x, term in orders if scaled(term)), None)


def _clamp(node: Node) -> Operation | None:
    if node.op is not Op.MAXIMUM or node.args[1].op is not Op.MINIMUM:
        return None
    low, high, x = node.args[0], *node.args[1].args
    return None if _is_tensor(low) or _is_tensor(high) else (Compound.CLAMP, (low, high, x))


def _is_tensor(node: Node) -> bool:
    return node.varying and node.op is not Op.SPREAD
