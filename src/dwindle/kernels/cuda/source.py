"""Writes a graph as Triton functions, which the kernels of `device` call."""

import linecache
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from dwindle.formats import Format
from dwindle.kernels import record, table
from dwindle.kernels.cuda import device
from dwindle.kernels.element import BITS, Variant
from dwindle.kernels.record import COMPARISONS, Graph, Leaf, Node, Op

INFIX = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR, *COMPARISONS)
CODE: dict[Op | Leaf, str] = {
    **{op: f"{{}} {op.value} {{}}" for op in INFIX},
    **{op: f"tl.{op.value}({{}})" for op in (Op.ABS, Op.SQRT, Op.COS)},
    Op.NEG: "-{}",
    Op.POW: "power({}, {})",
    Op.WHERE: "tl.where({}, {}, {})",
    Op.MAXIMUM: "tl.where({0} > {1}, {0}, {1})",
    Op.MINIMUM: "tl.where({0} < {1}, {0}, {1})",
    Op.CAST: "{}.to({dtype})",
    Op.BITCAST: "{}.to({dtype}, bitcast=True)",
    Op.SPREAD: "{}",
    Leaf.INDEX: "offsets.to(tl.int32)",
    Leaf.PARAM_INDEX: f"tl.load(row + {table.PARAM_INDEX}).to(tl.int32)",
    Leaf.SETTING: "tl.load(group + {key})",
    Leaf.SHARED: "tl.load(shared[{key}])",
}
IN_FLOAT32 = CODE | {Op.DIV: "tl.div_rn({}, {})", Op.SQRT: "tl.sqrt_rn({})"}  # The plain ones are approximate.


class Functions(NamedTuple):
    # (row, grad, group, shared) → what is the same for a whole tensor, and its new scalars.
    prepare: triton.JITFunction
    # (prepared, offsets, mask) steps a block, or decodes its gradient. The mask is None if it is aligned.
    apply: triton.JITFunction


@cache
def of_step(variant: Variant) -> Functions:
    return _functions(record.of_step(variant), len(variant.dtypes))


@cache
def of_gradient(grad: Format) -> Functions:
    return _functions(record.of_gradient(grad), 0)


def _functions(arithmetic: Graph, written: int) -> Functions:
    names = {node: f"x{i}" for i, node in enumerate(arithmetic.nodes)}
    arrays = sorted((node for node in arithmetic.nodes if node.op is Leaf.ARRAY), key=lambda node: node.key)
    uniform = [node for node in arithmetic.nodes if not node.varying]
    varying = [node for node in arithmetic.nodes if node.varying]
    passed = ["grad", *(f"at{i}" for i in range(written)), *(names[n.args[0]] for n in varying if n.op is Op.SPREAD)]
    passed += [names[node.args[0]] for node in varying if node.op is Op.WHERE and not node.args[0].varying]
    passed = list(dict.fromkeys(passed))

    prepare = [f"at{i} = tl.load(row + {table.ADDRESSES + i})" for i in range(written)]
    prepare += [f"{names[node]} = {_expression(node, names, written)}" for node in uniform]
    scalars = "".join(f"{names[node]}, " for node in arithmetic.scalars)
    prepare += [f"return ({', '.join(passed)},)" + (f", ({scalars})" if written else "")]

    apply = [f"{name} = prepared[{i}]" for i, name in enumerate(passed)]
    apply += [f"{names[node]} = {_expression(node, names, written)}" for node in varying]
    for old, new in zip(arrays, arithmetic.arrays, strict=False):
        apply += [f"store(at{old.key[0]}, offsets, mask, {names[new]}, {_storage(old)})"]
    apply += [] if written else [f"return {names[arithmetic.arrays[0]]}"]
    return Functions(_jit("prepare(row, grad, group, shared)", prepare), _jit("apply(prepared, offsets, mask)", apply))


def _expression(node: Node, names: dict[Node, str], written: int) -> str:
    args, dtype = [names[arg] for arg in node.args], f"tl.{node.dtype}"
    match node.op:
        case Leaf.CONSTANT:
            number = node.key if node.dtype == "int32" else f'float("{node.key}")'
            return f"tl.full((), {number}, {dtype})"
        case Leaf.GRAD:
            return f"load(grad, offsets, mask, {_storage(node)})"
        case Leaf.ARRAY:
            return f"load(at{node.key[0]}, offsets, mask, {_storage(node)})"
        case Leaf.SCALAR:
            return f"tl.load(tl.load(row + {table.ADDRESSES + written + node.key}).to(tl.pointer_type({dtype})))"
    return (IN_FLOAT32 if node.dtype == "float32" else CODE)[node.op].format(*args, dtype=dtype, key=node.key)


def _storage(node: Node) -> str:
    dtype = node.key[1]
    return f"tl.{dtype}" if BITS[dtype] >= 32 else f"tl.int{BITS[dtype]}"


def _jit(signature: str, body: list[str]) -> triton.JITFunction:
    source = "".join([f"def {signature}:\n", *(f"    {line}\n" for line in body)])
    filename = f"<dwindle {hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads it.
    scope = {"__name__": __name__, "tl": tl, "load": device.load, "store": device.store, "power": device.power}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[signature.partition("(")[0]])
