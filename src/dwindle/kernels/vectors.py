"""Writes a graph as a loop of SIMD instructions, for a Numba intrinsic.

The vectors are explicit, so speed does not hang on LLVM proving that the arrays do not overlap. Nothing is
reordered or contracted, so every vector width gives the same bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from dwindle.kernels.element import BITS
from dwindle.kernels.graph import COMPARISONS, Graph, Node

I32, I64 = ir.IntType(32), ir.IntType(64)
TYPES = {"float32": ir.FloatType(), "float64": ir.DoubleType(), "int32": I32}
ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
ON_INTEGERS = {"and": "and_", "or": "or_", "shr": "ashr"}
FUNCTIONS = {"sqrt": "llvm.sqrt", "abs": "llvm.fabs", "pow": "llvm.pow"}


class Lanes:
    """Computes `count` elements at a time. `leaf` gives the value of a scalar leaf or the address of an array."""

    def __init__(self, builder: ir.IRBuilder, graph: Graph, count: int, leaf: Callable[[Node], Any]) -> None:
        self.builder, self.graph, self.count = builder, graph, count
        stored = [node for node in graph.nodes if node.name in ("array", "grad")]
        self.addresses = {node.key: leaf(node) for node in stored}
        # Narrow codes are cheapest to unpack in pairs: all the even elements, and then all the odd ones.
        self.paired = all(BITS[node.key[1]] < 32 for node in stored)
        self.values: dict[Node, Any] = {}
        for node in graph.nodes:
            if not node.varying:
                self.values[node] = self._operate(node) if node.args or node.name == "constant" else leaf(node)

    def compute(self, start: Any) -> list[Any]:
        """The graph's arrays, for the elements from `start` on."""
        for node in self.graph.nodes:
            if node.name == "index":
                order = [*range(0, self.count, 2), *range(1, self.count, 2)] if self.paired else range(self.count)
                first = self._spread(self.builder.trunc(start, I32))
                self.values[node] = self.builder.add(first, _integers(list(order)))
            elif node.varying:
                self.values[node] = self._operate(node) if node.args else self._load(node.key, start)
        return [self.values[node] for node in self.graph.arrays]

    def sweep(self, start: Any, stop: Any, body: Callable[[Any], None]) -> None:
        """Call `body` with each start from `start` to `stop`, a vector at a time and then an element at a time."""
        b = self.builder
        tail = b.sub(stop, b.and_(b.sub(stop, start), I64(self.count - 1)))
        for first, last in ((start, tail), (tail, stop)):
            with cgutils.for_range_slice(b, first, last, I64(self.count)) as (i, _):
                body(i)
            self.count, self.paired = 1, False

    def store(self, key: tuple[int, str], start: Any, value: Any) -> None:
        b, bits = self.builder, BITS[key[1]]
        if bits < 32:
            value = b.lshr(value, _like(value, 32 - bits))
            if self.paired:
                even, odd = _halves(b, value)
                value, bits = b.or_(even, b.shl(odd, _like(odd, bits))), 2 * bits
            if bits < 32:
                value = b.trunc(value, ir.VectorType(ir.IntType(bits), value.type.count))
        b.store(value, self._pointer(key, start, value.type), align=1)

    def _load(self, key: tuple[int, str], start: Any) -> Any:
        b, bits = self.builder, BITS[key[1]]
        group = 2 if self.paired else 1
        kind = ir.VectorType(TYPES[key[1]] if bits >= 32 else ir.IntType(group * bits), self.count // group)
        value = b.load(self._pointer(key, start, kind), align=1, typ=kind)
        if bits >= 32:
            return value
        value = b.zext(value, ir.VectorType(I32, kind.count))
        shift = _like(value, 32 - bits)
        if not self.paired:
            return b.shl(value, shift)
        even, odd = b.shl(value, shift), b.shl(b.lshr(value, _like(value, bits)), shift)
        return b.shuffle_vector(even, odd, _integers(list(range(self.count))))

    def _pointer(self, key: tuple[Any, str], start: Any, kind: ir.Type) -> Any:
        offset = self.builder.mul(start, I64(BITS[key[1]] // 8))
        array = self.builder.inttoptr(self.addresses[key], cgutils.voidptr_t)
        return self.builder.bitcast(self.builder.gep(array, [offset]), kind.as_pointer())

    def _operate(self, node: Node) -> Any:
        b, name, args = self.builder, node.name, [self.values[arg] for arg in node.args]
        if name == "constant":
            return TYPES[node.dtype](node.key if node.dtype == "int32" else float(node.key))
        if name == "spread":
            return self._spread(args[0])
        if name == "where":
            return b.select(*args)
        source = node.args[0].dtype
        compare = b.icmp_signed if source == "int32" else b.fcmp_ordered
        if name in COMPARISONS:
            return compare(COMPARISONS[name], *args)
        if name in ("maximum", "minimum"):
            return b.select(compare(">" if name == "maximum" else "<", *args), *args)
        kind = ir.VectorType(TYPES[node.dtype], self.count) if node.varying else TYPES[node.dtype]
        if name == "bitcast":
            return b.bitcast(args[0], kind)
        if name == "cast":
            casts = {"int32": b.fptosi, "float32": b.fptrunc, "float64": b.fpext}
            return (b.sitofp if source == "int32" else casts[node.dtype])(args[0], kind)
        if name in FUNCTIONS:
            suffix = (f"v{self.count}" if node.varying else "") + f"f{BITS[node.dtype]}"
            return call(b, f"{FUNCTIONS[name]}.{suffix}", kind, *args)
        return getattr(b, ON_INTEGERS.get(name, name) if source == "int32" else ON_FLOATS[name])(*args)

    def _spread(self, scalar: Any) -> Any:
        blank = ir.VectorType(scalar.type, self.count)(ir.Undefined)
        first = self.builder.insert_element(blank, scalar, I32(0))
        return self.builder.shuffle_vector(first, blank, _integers([0] * self.count))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def add_lanes(builder: ir.IRBuilder, vector: Any) -> Any:
    """The sum of a vector, as a float64."""
    while vector.type.count > 1:
        vector = builder.fadd(*_halves(builder, vector))
    return builder.fpext(builder.extract_element(vector, I32(0)), TYPES["float64"])


def _halves(builder: ir.IRBuilder, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [builder.shuffle_vector(vector, vector, _integers(list(range(i, i + half)))) for i in (0, half)]


def _integers(values: list[int]) -> Any:
    return ir.VectorType(I32, len(values))(values)


def _like(vector: Any, value: int) -> Any:
    return _integers([value] * vector.type.count)
