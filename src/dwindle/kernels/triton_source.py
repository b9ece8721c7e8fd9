"""Writes a graph as Triton functions, which the kernels of `triton_device` call."""

import linecache
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dwindle.formats import Format
from dwindle.kernels import graph, table, triton_device
from dwindle.kernels.element import BITS, Variant
from dwindle.kernels.graph import COMPARISONS, Graph, Node

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
CALLS = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in (SYMBOLS | COMPARISONS).items()},
    "neg": "-{}",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "pow": "tl.exp(tl.log({}) * {})",
    "where": "tl.where({}, {}, {})",
    "maximum": "tl.where({0} > {1}, {0}, {1})",
    "minimum": "tl.where({0} < {1}, {0}, {1})",
    "spread": "{}",
}
IN_FLOAT32 = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}  # The plain ones are approximate.


class Functions(NamedTuple):
    prepare: Any  # (row, grad, group, shared) → what is the same for a whole tensor, and its new tallies.
    apply: Any  # (prepared, offsets, mask) steps a block, or decodes its gradient. The mask is None if it is aligned.


@cache
def of_step(variant: Variant) -> Functions:
    return _functions(graph.of_step(variant), len(variant.dtypes))


@cache
def of_gradient(grad: Format) -> Functions:
    return _functions(graph.of_gradient(grad), 0)


def _functions(arithmetic: Graph, written: int) -> Functions:
    names = {node: f"x{i}" for i, node in enumerate(arithmetic.nodes)}
    arrays = sorted((node for node in arithmetic.nodes if node.name == "array"), key=lambda node: node.key)
    uniform = [node for node in arithmetic.nodes if not node.varying]
    varying = [node for node in arithmetic.nodes if node.varying]
    passed = ["grad", *(f"at{i}" for i in range(written)), *(names[n.args[0]] for n in varying if n.name == "spread")]
    passed += [names[node.args[0]] for node in varying if node.name == "where" and not node.args[0].varying]
    passed = list(dict.fromkeys(passed))

    prepare = [f"at{i} = tl.load(row + {table.ADDRESSES + i})" for i in range(written)]
    prepare += [f"{names[node]} = {_expression(node, names, written)}" for node in uniform]
    tallies = "".join(f"{names[node]}, " for node in arithmetic.tallies)
    prepare += [f"return ({', '.join(passed)},)" + (f", ({tallies})" if written else "")]

    apply = [f"{name} = prepared[{i}]" for i, name in enumerate(passed)]
    apply += [f"{names[node]} = {_expression(node, names, written)}" for node in varying]
    for old, new in zip(arrays, arithmetic.arrays, strict=False):
        apply += [f"store(at{old.key[0]}, offsets, mask, {names[new]}, {_storage(old)})"]
    apply += [] if written else [f"return {names[arithmetic.arrays[0]]}"]
    return Functions(_jit("prepare(row, grad, group, shared)", prepare), _jit("apply(prepared, offsets, mask)", apply))


def _expression(node: Node, names: dict[Node, str], written: int) -> str:
    args, dtype = [names[arg] for arg in node.args], f"tl.{node.dtype}"
    match node.name:
        case "constant":
            return f"tl.full((), {node.key if node.dtype == 'int32' else float(node.key)!r}, {dtype})"
        case "grad":
            return f"load(grad, offsets, mask, {_storage(node)})"
        case "array":
            return f"load(at{node.key[0]}, offsets, mask, {_storage(node)})"
        case "index":
            return "offsets.to(tl.int32)"
        case "tally":
            return f"tl.load(tl.load(row + {table.ADDRESSES + written + node.key}).to(tl.pointer_type({dtype})))"
        case "place":
            return f"tl.load(row + {table.PLACE}).to(tl.int32)"
        case "setting":
            return f"tl.load(group + {node.key})"
        case "shared":
            return f"tl.load(shared[{node.key}])"
        case "cast" | "bitcast":
            return f"{args[0]}.to({dtype}, bitcast={node.name == 'bitcast'})"
    return (CALLS | (IN_FLOAT32 if node.dtype == "float32" else {}))[node.name].format(*args)


def _storage(node: Node) -> str:
    dtype = node.key[1]
    return f"tl.{dtype}" if BITS[dtype] >= 32 else f"tl.int{BITS[dtype]}"


def _jit(signature: str, body: list[str]) -> Any:
    source = "".join([f"def {signature}:\n", *(f"    {line}\n" for line in body)])
    filename = f"<dwindle {hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # Triton reads it.
    scope = {"__name__": __name__, "tl": tl, "load": triton_device.load, "store": triton_device.store}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[signature.partition("(")[0]])
