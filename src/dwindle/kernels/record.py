"""Records the arithmetic of one element as a graph, which every back end is compiled from.

Running the plain Python of a rule on `Node`s settles its `if`s and the type of every literal, and shows which
values are the same for a whole tensor, so that a kernel computes those once, before its loop.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache, reduce
from operator import mul
from typing import NamedTuple

from dwindle import formats
from dwindle.formats import Format
from dwindle.kernels import element
from dwindle.kernels.element import BITS, Shared, Variant
from dwindle.ops import Value


class Op(Enum):
    """All that a back end has to implement. Each has one table from these to its code."""

    ADD, SUB, MUL, DIV, POW, NEG, ABS, SQRT, COS = "+", "-", "*", "/", "**", "neg", "abs", "sqrt", "cos"
    LT, LE, GT, GE, EQ, NE = "<", "<=", ">", ">=", "==", "!="
    AND, OR, XOR, SHL, SHR = "&", "|", "^", "<<", ">>"
    WHERE, MAXIMUM, MINIMUM, CAST, BITCAST = "where", "maximum", "minimum", "cast", "bitcast"
    SPREAD = "spread"  # Makes an array of a scalar.


class Leaf(Enum):
    """What a kernel is given. The first four differ between elements."""

    ARRAY, GRAD, INDEX, NOISE = auto(), auto(), auto(), auto()
    CONSTANT, SCALAR, SETTING, SHARED, PARAM_INDEX = auto(), auto(), auto(), auto(), auto()


COMPARISONS = (Op.LT, Op.LE, Op.GT, Op.GE, Op.EQ, Op.NE)
DTYPES = ("bool", "int32", "float32", "float64")  # Each converts to the next.
ACCEPTED = dict.fromkeys(Op, DTYPES[1:]) | {
    **dict.fromkeys((Op.DIV, Op.POW, Op.ABS, Op.SQRT, Op.COS), DTYPES[2:]),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), DTYPES[:2]),
    **dict.fromkeys((Op.SHL, Op.SHR), DTYPES[1:2]),
}


def _operator(op: Op, swapped: bool = False) -> Callable[["Node", Value], "Node"]:
    return lambda a, b: _apply(op, b, a) if swapped else _apply(op, a, b)


class Node:
    """One operation. It is `varying` if it differs between elements. A leaf has a `key` in place of `args`."""

    def __init__(self, op: Op | Leaf, dtype: str, varying: bool, *args: "Node", key: Value = None) -> None:
        self.op, self.dtype, self.varying, self.args, self.key = op, dtype, varying, args, key

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, swapped=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, swapped=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, swapped=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, swapped=True)
    __rpow__ = _operator(Op.POW, swapped=True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHL), _operator(Op.SHR)
    __lt__, __le__, __gt__, __ge__ = _operator(Op.LT), _operator(Op.LE), _operator(Op.GT), _operator(Op.GE)
    __eq__, __ne__ = _operator(Op.EQ), _operator(Op.NE)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __pow__(self, power: Value) -> "Node":
        if isinstance(power, Node) or power not in (0.5, 2, 3, 4):
            return _apply(Op.POW, self, power)
        return _apply(Op.SQRT, self) if power == 0.5 else reduce(mul, [self] * int(power))  # Exact and vectorized.

    def __neg__(self) -> "Node":
        return _apply(Op.NEG, self)

    def __abs__(self) -> "Node":
        return _apply(Op.ABS, self)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a value: use op.where, or make the choice a field of the rule")


class GraphOps:
    """The operations of `dwindle.ops` on nodes."""

    def sqrt(self, x: Value) -> Node:
        return _apply(Op.SQRT, x)

    def cos(self, x: Value) -> Node:
        return _apply(Op.COS, x)

    def where(self, condition: Node, a: Value, b: Value) -> Node:
        if not isinstance(condition, Node) or condition.dtype != "bool":
            raise TypeError("op.where needs a comparison of a rule's values as its condition")
        like: list[Node] = []
        if condition.varying and not any(isinstance(x, Node) and x.varying for x in (a, b)):
            # A choice between two scalars is as precise as the arrays that decide it.
            like = [next(n for n in reversed(_ordered([condition], {})) if n.op in COMPARISONS and n.varying).args[0]]
            like = [self.cast(like[0], "float32")] if like[0].dtype == "int32" and any(map(_is_float, (a, b))) else like
        a, b = _promote(a, b, *like)[:2]
        return Node(Op.WHERE, a.dtype, a.varying, condition, a, b)

    def maximum(self, a: Value, b: Value) -> Node:
        return _apply(Op.MAXIMUM, a, b)

    def minimum(self, a: Value, b: Value) -> Node:
        return _apply(Op.MINIMUM, a, b)

    def cast(self, x: Node, dtype: str) -> Node:
        if x.dtype != dtype and "bool" in (x.dtype, dtype):
            raise TypeError("a condition is not a number: use op.where")
        return x if x.dtype == dtype else Node(Op.CAST, dtype, x.varying, x)

    def bits(self, x: Node) -> Node:
        return Node(Op.BITCAST, "int32", x.varying, self.cast(x, "float32"))

    def from_bits(self, x: Node) -> Node:
        return Node(Op.BITCAST, "float32", x.varying, self.cast(x, "int32"))


GRAPH = GraphOps()


def _apply(op: Op, *args: Value) -> Node:
    nodes = _promote(*args)
    if nodes[0].dtype not in ACCEPTED[op]:
        raise TypeError(f"a rule cannot apply {op.value} to {nodes[0].dtype}, only to {' or '.join(ACCEPTED[op])}")
    return Node(op, "bool" if op in COMPARISONS else nodes[0].dtype, nodes[0].varying, *nodes)


def _promote(*args: Value) -> list[Node]:
    """The operands in one type. As in torch and JAX, arrays decide it, and scalars follow."""
    nodes = [x for x in args if isinstance(x, Node)]
    arrays = [x for x in nodes if x.varying]
    dtype = max((x.dtype for x in arrays or nodes), key=DTYPES.index, default="float64")
    if dtype in DTYPES[:2] and any(map(_is_float, args)):
        raise TypeError(f"a rule cannot mix {dtype} with a float: use op.cast or op.where")
    operands = [GRAPH.cast(x, dtype) if isinstance(x, Node) else Node(Leaf.CONSTANT, dtype, False, key=x) for x in args]
    return [x if x.varying or not arrays else Node(Op.SPREAD, dtype, True, x) for x in operands]


def _is_float(x: Value) -> bool:
    return x.dtype in DTYPES[2:] if isinstance(x, Node) else isinstance(x, float)


class Graph(NamedTuple):
    """Each node comes after its arguments. `arrays` and `scalars` are the results."""

    nodes: list[Node]
    arrays: list[Node]
    scalars: list[Node]

    def text(self) -> str:
        """All that the graph computes, to name its compiled code by."""
        number = {node: i for i, node in enumerate(self.nodes)}
        lines = [(n.op.name, n.dtype, n.key, [number[a] for a in n.args]) for n in self.nodes]
        return repr((lines, [number[n] for n in self.arrays + self.scalars]))


@cache
def of_step(variant: Variant, noise_is_given: bool = False) -> Graph:
    codes = [_stored(Leaf.ARRAY, i, dtype) for i, dtype in enumerate(variant.dtypes)]
    grad = _stored(Leaf.GRAD, None, variant.grad.dtype)
    scalars = [Node(Leaf.SCALAR, variant.scalar_dtype, False, key=i) for i in range(len(variant.scalars))]
    settings = [Node(Leaf.SETTING, "float64", False, key=i) for i in range(len(variant.columns))]
    shared = Shared(*(Node(Leaf.SHARED, "float64", False, key=i) for i in range(len(Shared._fields))))
    key = formats.noise_key(GRAPH.cast(scalars[-1], "int32"), Node(Leaf.PARAM_INDEX, "int32", False))
    noise = formats.noise(key, Node(Leaf.INDEX, "int32", True))
    if noise_is_given:
        noise = Node(Leaf.NOISE, "int32", True, key=0), Node(Leaf.NOISE, "int32", True, key=1)
    wide = [GRAPH.cast(scalar, "float64") for scalar in scalars]
    arrays, scalars = element.update(GRAPH, variant, codes, grad, wide, settings, shared, noise)
    scalars = [GRAPH.cast(scalar, variant.scalar_dtype) for scalar in scalars]
    return Graph(_ordered(arrays + scalars + codes, {}), arrays, scalars)


@cache
def of_gradient(grad: Format) -> Graph:
    g = grad.decode(GRAPH, _stored(Leaf.GRAD, None, grad.dtype))
    return Graph(_ordered([g], {}), [g], [])


def _stored(leaf: Leaf, index: int | None, dtype: str) -> Node:
    return Node(leaf, dtype if BITS[dtype] >= 32 else "int32", True, key=(index, dtype))


def _ordered(nodes: Iterable[Node], seen: dict[int, Node]) -> list[Node]:
    for node in nodes:
        if id(node) not in seen:
            _ordered(node.args, seen)
            seen[id(node)] = node
    return list(seen.values())
