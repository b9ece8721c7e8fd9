"""The CPU kernel for some rows of a table. It needs no table of its own, and fetches rows ahead of their turn."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.extending import intrinsic
from torch import Tensor

from dwindle.kernels import record
from dwindle.kernels.cpu import threads
from dwindle.kernels.cpu.kernel import GRAPHS, LANES, NEXT, SMALLEST_TASK, register, word
from dwindle.kernels.cpu.native import (
    FLUSH_DENORMALS,
    Intrinsic,
    Pointer,
    Words,
    compiled,
    fetch,
    swap_float_mode,
    take_next,
)
from dwindle.kernels.cpu.vectors import I32, I64, TYPES, Lanes
from dwindle.kernels.element import BITS, Variant
from dwindle.kernels.record import Leaf, Node
from dwindle.kernels.table import Rows, Settings

TASK = 128  # Rows that a thread takes at a time.
AHEAD = 4  # Rows that it gets through while memory answers.
# The words of a job. The arrays' addresses come after NEXT.
COUNT, WIDTH, COLUMNS, GRAD_AT, INDICES_AT, SEEDS_AT, GROUPS_AT, SCALARS_AT, SETTINGS_AT = range(9)
ARRAYS_AT = NEXT + 8


def step(variant: Variant, arrays: Sequence[Tensor], rows: Rows, scalars: list[float], settings: Settings) -> None:
    count, width, alike = len(rows.indices), arrays[0].shape[1], isinstance(rows.groups, int)
    tables = [np.ascontiguousarray(x, np.int64) for x in (rows.indices, rows.seeds, rows.groups)]
    tables += [np.array(scalars, variant.scalar_dtype), settings.table]
    job = np.zeros(ARRAYS_AT + len(arrays), np.int64)
    job[:INDICES_AT] = count, width, settings.table.shape[1], 0 if rows.grad is None else rows.grad.data_ptr()
    job[INDICES_AT : SETTINGS_AT + 1] = [table.ctypes.data for table in tables]
    job[ARRAYS_AT:] = [array.data_ptr() for array in arrays]
    threads.prepare(_stepper(variant, alike), job.ctypes.data, count * width // SMALLEST_TASK)()


@cache
def _stepper(variant: Variant, alike: bool) -> threads.Job:
    name = register(record.of_step(variant))

    def step_rows(job: Pointer) -> None:
        mode = swap_float_mode(-1, FLUSH_DENORMALS)
        first = TASK * take_next(job, NEXT)
        while first < job[COUNT]:
            step_task(name, alike, job, first, min(first + TASK, job[COUNT]))
            first = TASK * take_next(job, NEXT)
        swap_float_mode(0, mode)

    return threads.JOB(compiled(types.void(Words), step_rows, f"{name} {alike}"))


@intrinsic(prefer_literal=True)
def step_task(
    typing: object, name: types.Literal, alike: types.Literal, job: Type, first: Type, last: Type
) -> Intrinsic:
    """Step some of a job's rows by the graph of that name. If they are `alike`, they are of one group."""
    arithmetic = GRAPHS[name.literal_value]

    def write(context: BaseContext, b: ir.IRBuilder, signature: object, args: list[ir.Value]) -> None:
        *_, job, first, last = args
        count, width, columns, grad = (word(b, job, i) for i in range(INDICES_AT))
        indices, seeds, groups = (
            b.inttoptr(word(b, job, i), I64.as_pointer()) for i in (INDICES_AT, SEEDS_AT, GROUPS_AT)
        )
        settings = b.inttoptr(word(b, job, SETTINGS_AT), TYPES["float64"].as_pointer())
        written = sorted(node.key for node in arithmetic.nodes if node.op is Leaf.ARRAY)
        bases = {key: word(b, job, ARRAYS_AT + key[0]) for key in written}

        def item(array: ir.Value, row: ir.Value) -> ir.Value:
            return b.load(b.gep(array, [row]))

        def address(base: ir.Value, dtype: str, index: ir.Value) -> ir.Value:
            return b.add(base, b.mul(b.mul(index, width), I64(BITS[dtype] // 8)))

        def leaf(node: Node, row: ir.Value) -> ir.Value:
            match node.op:
                case Leaf.GRAD:
                    return address(grad, node.key[1], row)
                case Leaf.ARRAY:
                    return address(bases[node.key], node.key[1], item(indices, row))
                case Leaf.PARAM_INDEX:
                    return b.trunc(item(seeds, row), I32)
                case Leaf.SCALAR:
                    return word(b, b.inttoptr(word(b, job, SCALARS_AT), TYPES[node.dtype].as_pointer()), node.key)
                case Leaf.SETTING:
                    return word(b, b.gep(settings, [b.mul(b.add(item(groups, row), I64(1)), columns)]), node.key)
                case _:
                    return word(b, settings, node.key)

        # What is read before the loop lets LLVM compute before it all that follows from that.
        fixed = (Leaf.SCALAR, Leaf.SHARED, *[Leaf.SETTING] * alike.literal_value)
        before = {node: leaf(node, I64(0)) for node in arithmetic.nodes if node.op in fixed}
        with cgutils.for_range_slice(b, first, last, I64(1)) as (row, _):
            ahead = b.add(row, I64(AHEAD))
            ahead = item(indices, b.select(b.icmp_signed("<", ahead, count), ahead, row))
            for key, base in bases.items():
                with cgutils.for_range_slice(
                    b, *(address(base, key[1], i) for i in (ahead, b.add(ahead, I64(1)))), I64(64)
                ) as (line, _):
                    fetch(b, line)
            lanes = Lanes(b, arithmetic, LANES, lambda node: before.get(node) or leaf(node, row))
            lanes.step(I64(0), width)

    return types.void(name, alike, Words, types.int64, types.int64), write
