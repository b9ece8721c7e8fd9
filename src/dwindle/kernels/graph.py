"""Records the arithmetic of one element as a graph, which the CPU and CUDA kernels are compiled from.

Running the plain Python of a rule on `Node`s settles its `if`s and the type of every literal, and shows which
values are the same for a whole tensor, so that a kernel computes those once, before its loop.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from dwindle import formats
from dwindle.formats import Format
from dwindle.kernels import element
from dwindle.kernels.element import BITS, Shared, Variant
from dwindle.ops import Value

COMPARISONS = {"lt": "<", "gt": ">", "ge": ">=", "eq": "=="}


def _operator(name: str, swapped: bool = False) -> Callable[["Node", Value], "Node"]:
    return lambda a, b: _apply(name, b, a) if swapped else _apply(name, a, b)


class Node:
    """One operation. It is `varying` if it differs between elements. A leaf has a `key` in place of `args`."""

    def __init__(self, name: str, dtype: str, varying: bool, *args: "Node", key: Any = None) -> None:
        self.name, self.dtype, self.varying, self.args, self.key = name, dtype, varying, args, key

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__, __ge__ = _operator("lt"), _operator("gt"), _operator("ge")
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Node":
        return _apply("neg", self)

    def __abs__(self) -> "Node":
        return _apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a value: use op.where, or make the choice a field of the rule")


class GraphOps:
    """The operations of `dwindle.ops` on nodes."""

    def sqrt(self, x: Node) -> Node:
        return _apply("sqrt", x)

    def where(self, condition: Node, a: Value, b: Value) -> Node:
        if condition.varying and not any(isinstance(x, Node) and x.varying for x in (a, b)):
            # A choice between two scalars is as precise as the arrays that decide it.
            a = _promote(a, condition.args[0])[0] if isinstance(a, float | Node) else _spread(_constant(a, "int32"))
        a, b = _promote(a, b)
        return Node("where", a.dtype, a.varying, condition, a, b)

    def maximum(self, a: Value, b: Value) -> Node:
        return _apply("maximum", a, b)

    def minimum(self, a: Value, b: Value) -> Node:
        return _apply("minimum", a, b)

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else Node("cast", dtype, x.varying, x)

    def bits(self, x: Node) -> Node:
        return Node("bitcast", "int32", x.varying, x)

    def from_bits(self, x: Node) -> Node:
        return Node("bitcast", "float32", x.varying, x)


GRAPH = GraphOps()


def _apply(name: str, *args: Value) -> Node:
    nodes = _promote(*args)
    return Node(name, "bool" if name in COMPARISONS else nodes[0].dtype, nodes[0].varying, *nodes)


def _promote(*args: Value) -> list[Node]:
    """The operands in one type. As in torch and JAX, arrays decide it, and scalars follow."""
    nodes = [x for x in args if isinstance(x, Node)]
    arrays = [x for x in nodes if x.varying]
    dtype = max((x.dtype for x in arrays or nodes), key=["int32", "float32", "float64"].index, default="float64")
    operands = [GRAPH.cast(x, dtype) if isinstance(x, Node) else _constant(x, dtype) for x in args]
    return [_spread(x) for x in operands] if arrays else operands


def _constant(value: float, dtype: str) -> Node:
    return Node("constant", dtype, False, key=value)


def _spread(x: Node) -> Node:
    return x if x.varying else Node("spread", x.dtype, True, x)


class Graph(NamedTuple):
    """Each node comes after its arguments. The leaves are "array", "grad", "index", "noise", and these scalars:
    "constant", "tally", "setting", "shared" and "place"."""

    nodes: list[Node]
    arrays: list[Node]
    tallies: list[Node]

    def text(self) -> str:
        """All that the graph computes, to name its compiled code by."""
        number = {node: i for i, node in enumerate(self.nodes)}
        lines = [(n.name, n.dtype, n.key, [number[a] for a in n.args]) for n in self.nodes]
        return repr((lines, [number[n] for n in self.arrays + self.tallies]))


@cache
def of_step(variant: Variant, noise_is_given: bool = False) -> Graph:
    codes = [_stored("array", i, dtype) for i, dtype in enumerate(variant.dtypes)]
    grad = _stored("grad", None, variant.grad.dtype)
    tallies = [Node("tally", variant.tally, False, key=i) for i in range(len(variant.tallies))]
    settings = [Node("setting", "float64", False, key=i) for i in range(len(variant.columns))]
    shared = Shared(*(Node("shared", "float64", False, key=i) for i in range(len(Shared._fields))))
    key = formats.noise_key(GRAPH.cast(tallies[0], "int32"), Node("place", "int32", False))
    noise = formats.noise(key, Node("index", "int32", True))
    if noise_is_given:
        noise = Node("noise", "int32", True, key=0), Node("noise", "int32", True, key=1)
    wide = [GRAPH.cast(tally, "float64") for tally in tallies]
    arrays, tallies = element.update(GRAPH, variant, codes, grad, wide, settings, shared, noise)
    tallies = [GRAPH.cast(tally, variant.tally) for tally in tallies]
    return Graph(_ordered(arrays + tallies, {}), arrays, tallies)


@cache
def of_gradient(grad: Format) -> Graph:
    g = grad.decode(GRAPH, _stored("grad", None, grad.dtype))
    return Graph(_ordered([g], {}), [g], [])


def _stored(name: str, index: int | None, dtype: str) -> Node:
    return Node(name, dtype if BITS[dtype] >= 32 else "int32", True, key=(index, dtype))


def _ordered(nodes: Iterable[Node], seen: dict[int, Node]) -> list[Node]:
    for node in nodes:
        if id(node) not in seen:
            _ordered(node.args, seen)
            seen[id(node)] = node
    return list(seen.values())
