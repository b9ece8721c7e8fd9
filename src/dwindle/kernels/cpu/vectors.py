"""Writes a graph as a loop of SIMD instructions, for a Numba intrinsic.

The vectors are explicit, so speed does not hang on LLVM proving that the arrays do not overlap. Nothing is
reordered or contracted, so every vector width gives the same bits.
"""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils

from dwindle.kernels.element import BITS
from dwindle.kernels.record import COMPARISONS, Graph, Leaf, Node, Op

I32, I64 = ir.IntType(32), ir.IntType(64)
TYPES = {"float32": ir.FloatType(), "float64": ir.DoubleType(), "int32": I32, "bool": ir.IntType(1)}

type Code = Callable[..., ir.Value]  # Takes the builder, the node, the type of its result, and its arguments.


def _method(on_floats: str, on_integers: str = "") -> Code:
    return lambda b, node, kind, *args: getattr(b, on_floats if _takes_floats(node) else on_integers)(*args)


def _function(name: str) -> Code:
    def write(b: ir.IRBuilder, node: Node, kind: ir.Type, *args: ir.Value) -> ir.Value:
        return call(b, f"llvm.{name}.{f'v{kind.count}' if node.varying else ''}f{BITS[node.dtype]}", kind, *args)

    return write


def _compare(b: ir.IRBuilder, node: Node, symbol: str, *args: ir.Value) -> ir.Value:
    on_floats = b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered  # NaN differs from everything.
    return (on_floats if _takes_floats(node) else b.icmp_signed)(symbol, *args)


def _cast(b: ir.IRBuilder, node: Node, kind: ir.Type, x: ir.Value) -> ir.Value:
    casts = {"int32": b.fptosi, "float32": b.fptrunc, "float64": b.fpext}
    return (casts[node.dtype] if _takes_floats(node) else b.sitofp)(x, kind)


def _takes_floats(node: Node) -> bool:
    return node.args[0].dtype.startswith("float")


CODE: dict[Op | Leaf, Code] = {
    Leaf.CONSTANT: lambda b, node, kind: kind(node.key if node.dtype == "int32" else float(node.key)),
    **{op: _method(f"f{op.name.lower()}", op.name.lower()) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG)},
    **{op: _method("", name) for op, name in {Op.AND: "and_", Op.OR: "or_", Op.XOR: "xor"}.items()},
    **{op: _method("", name) for op, name in {Op.SHL: "shl", Op.SHR: "ashr", Op.WHERE: "select"}.items()},
    **{op: _function(name) for op, name in {Op.POW: "pow", Op.ABS: "fabs", Op.SQRT: "sqrt", Op.COS: "cos"}.items()},
    **dict.fromkeys(COMPARISONS, lambda b, node, kind, *args: _compare(b, node, node.op.value, *args)),
    Op.MAXIMUM: lambda b, node, kind, *args: b.select(_compare(b, node, ">", *args), *args),
    Op.MINIMUM: lambda b, node, kind, *args: b.select(_compare(b, node, "<", *args), *args),
    Op.CAST: _cast,
    Op.BITCAST: lambda b, node, kind, x: b.bitcast(x, kind),
    Op.SPREAD: lambda b, node, kind, x: _spread(b, kind.count, x),
}


class Lanes:
    """Computes `count` elements at a time. `leaf` gives the value of a scalar leaf or the address of an array."""

    def __init__(self, builder: ir.IRBuilder, graph: Graph, count: int, leaf: Callable[[Node], ir.Value]) -> None:
        self.builder, self.graph, self.count = builder, graph, count
        stored = [node for node in graph.nodes if node.op in (Leaf.ARRAY, Leaf.GRAD)]
        self.addresses = {node.key: leaf(node) for node in stored}
        # Narrow codes are cheapest to unpack in pairs: all the even elements, and then all the odd ones.
        self.paired = all(BITS[node.key[1]] < 32 for node in stored)
        self.values: dict[Node, ir.Value] = {}
        for node in graph.nodes:
            if not node.varying:
                self.values[node] = self._operate(node) if node.args or node.op is Leaf.CONSTANT else leaf(node)

    def compute(self, start: ir.Value) -> list[ir.Value]:
        """The graph's arrays, for the elements from `start` on."""
        for node in self.graph.nodes:
            if node.op is Leaf.INDEX:
                order = [*range(0, self.count, 2), *range(1, self.count, 2)] if self.paired else range(self.count)
                first = _spread(self.builder, self.count, self.builder.trunc(start, I32))
                self.values[node] = self.builder.add(first, _integers(list(order)))
            elif node.varying:
                self.values[node] = self._operate(node) if node.args else self._load(node.key, start)
        return [self.values[node] for node in self.graph.arrays]

    def sweep(self, start: ir.Value, stop: ir.Value, body: Callable[[ir.Value], None], *narrower: int) -> None:
        """Call `body` with each start from `start` to `stop`, in whole vectors, `narrower` ones and single elements."""
        b = self.builder
        for count in (self.count, *narrower, 1):
            self.count, self.paired = count, self.paired and count > 1
            end = b.sub(stop, b.and_(b.sub(stop, start), I64(self.count - 1)))
            with cgutils.for_range_slice(b, start, end, I64(self.count)) as (i, _):
                body(i)
            start = end

    def step(self, start: ir.Value, stop: ir.Value) -> None:
        """Compute and store the graph's arrays from `start` to `stop`."""

        def body(i: ir.Value) -> None:
            for key, value in zip(written, self.compute(i), strict=True):
                self._store(key, i, value)

        written = sorted(node.key for node in self.graph.nodes if node.op is Leaf.ARRAY)
        self.sweep(start, stop, body, 8)  # For the rows of narrow tables.

    def _store(self, key: tuple[int, str], start: ir.Value, value: ir.Value) -> None:
        b, bits = self.builder, BITS[key[1]]
        if bits < 32:
            value = b.lshr(value, _like(value, 32 - bits))
            if self.paired:
                even, odd = _halves(b, value)
                value, bits = b.or_(even, b.shl(odd, _like(odd, bits))), 2 * bits
            if bits < 32:
                value = b.trunc(value, ir.VectorType(ir.IntType(bits), value.type.count))
        b.store(value, self._pointer(key, start, value.type), align=1)

    def _load(self, key: tuple[int, str], start: ir.Value) -> ir.Value:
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

    def _pointer(self, key: tuple[int, str], start: ir.Value, kind: ir.Type) -> ir.Value:
        offset = self.builder.mul(start, I64(BITS[key[1]] // 8))
        array = self.builder.inttoptr(self.addresses[key], cgutils.voidptr_t)
        return self.builder.bitcast(self.builder.gep(array, [offset]), kind.as_pointer())

    def _operate(self, node: Node) -> ir.Value:
        kind = ir.VectorType(TYPES[node.dtype], self.count) if node.varying else TYPES[node.dtype]
        return CODE[node.op](self.builder, node, kind, *(self.values[arg] for arg in node.args))


def _spread(builder: ir.IRBuilder, count: int, scalar: ir.Value) -> ir.Value:
    blank = ir.VectorType(scalar.type, count)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, I32(0)), blank, _integers([0] * count))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def add_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """The sum of a vector, as a float64."""
    while vector.type.count > 1:
        vector = builder.fadd(*_halves(builder, vector))
    return builder.fpext(builder.extract_element(vector, I32(0)), TYPES["float64"])


def _halves(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    half = vector.type.count // 2
    return [builder.shuffle_vector(vector, vector, _integers(list(range(i, i + half)))) for i in (0, half)]


def _integers(values: list[int]) -> ir.Value:
    return ir.VectorType(I32, len(values))(values)


def _like(vector: ir.Value, value: int) -> ir.Value:
    return _integers([value] * vector.type.count)
