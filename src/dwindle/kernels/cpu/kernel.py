"""The fused CPU kernel: one Numba call steps every tensor of a variant, on torch's threads."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.extending import intrinsic

from dwindle.formats import Format
from dwindle.kernels import record
from dwindle.kernels.cpu import threads
from dwindle.kernels.cpu.native import (
    FLUSH_DENORMALS,
    Intrinsic,
    Pointer,
    Words,
    compiled,
    digest,
    floats,
    swap_float_mode,
    take_next,
    words,
)
from dwindle.kernels.cpu.vectors import I32, I64, TYPES, Lanes, add_lanes
from dwindle.kernels.element import Variant
from dwindle.kernels.record import Graph, Leaf, Node
from dwindle.kernels.table import (
    ADDRESSES,
    DONE,
    GRAD,
    PARAM_INDEX,
    PIECES,
    SETTINGS,
    SIZE,
    Action,
    Operands,
    Settings,
    tables,
)
from dwindle.kernels.tensor.arrays import sum_of_squares

PIECE = 1 << 16  # Elements that a thread takes at a time.
SMALLEST_TASK = 1 << 14  # Less work than this is not worth handing to another thread.
MOST_TASKS = 512
TENSOR_COST = 256  # What starting on a tensor costs, in elements.
LANES = 32  # Several registers' worth, so that their long chains of arithmetic overlap.
SUM_LANES = 64  # Fixed, so that a norm is the same on every processor.

# The words of a job. The one that every thread writes has a cache line to itself.
TASKS, TASKS_AT, PIECES_AT, ROWS_AT, ADDRESSES_AT, SETTINGS_AT, SUMS_AT = range(7)
NEXT = 16


class CpuKernel:
    queued = False

    def __init__(
        self, variant: Variant, device: torch.device, operands: Operands, addresses: np.ndarray, settings: Settings
    ) -> None:
        self.variant, self.grads, self.settings = variant, operands.grad, settings
        rows, pieces = tables(operands, addresses, settings, PIECE)
        cost = (np.minimum(rows.ravel()[pieces[:, 0] + SIZE] - pieces[:, 1], PIECE) + TENSOR_COST).cumsum()
        total = int(cost[-1])
        # Few enough tasks for each to be a long run of memory, and enough for many threads to finish together.
        task = cost // max(SMALLEST_TASK, min(total // 64, PIECE), total // MOST_TASKS)
        tasks = np.concatenate([[0], np.flatnonzero(task[1:] != task[:-1]) + 1, [len(pieces)]], dtype=np.int64)
        self.sums = np.zeros(len(tasks) - 1)
        self.tables = (tasks, pieces, rows, addresses, settings.table, self.sums)  # Kept alive for their addresses.
        self.job = np.zeros(NEXT + 8, np.int64)
        self.job[: SUMS_AT + 1] = len(self.sums), *(array.ctypes.data for array in self.tables)
        self.cells, self.job_at = self.job.data, self.job.ctypes.data
        self.most_threads, self.native = total // SMALLEST_TASK, threads.openmp is not None
        self.stepper = _stepper(variant)
        self.alone = threads.prepare(self.stepper, self.job_at, 1) if self.most_threads < 2 else None
        self.summer = _summer(variant.grad) if variant.method.clipped else None

    def squares(self, tensors: Sequence[torch.Tensor]) -> float:
        self.cells[NEXT] = 0
        threads.prepare(self.summer or _summer(self.variant.grad), self.job_at, self.most_threads)()
        total: float = sum(self.sums.tolist())
        if total == math.inf:  # Perhaps only the squares overflowed.
            return sum_of_squares([tensors[at] for at in self.grads])
        return total

    def prepare(self, tensors: Sequence[torch.Tensor]) -> Action:
        if self.settings.live:
            self.settings.wait()
        self.cells[NEXT] = 0
        return self.alone or threads.prepare(self.stepper, self.job_at, self.most_threads)


GRAPHS: dict[str, Graph] = {}  # Numba can cache a function that closes over a name, but not over a graph.


@cache
def _stepper(variant: Variant) -> threads.Job:
    name = register(record.of_step(variant))

    def step(job: Pointer) -> None:
        tasks, pieces = words(job[TASKS_AT]), words(job[PIECES_AT])
        mode = swap_float_mode(-1, FLUSH_DENORMALS)
        task = take_next(job, NEXT)
        while task < job[TASKS]:
            piece = tasks[task]
            while piece < tasks[task + 1]:
                row = words(job[ROWS_AT] + 8 * pieces[2 * piece])
                grad = words(job[ADDRESSES_AT])[row[GRAD]]
                step_piece(name, row, grad, pieces[2 * piece + 1], floats(job[SETTINGS_AT]))
                piece += 1
            task = take_next(job, NEXT)
        swap_float_mode(0, mode)

    return threads.JOB(compiled(types.void(Words), step, name))


@cache
def _summer(grad_format: Format) -> threads.Job:
    name = register(record.of_gradient(grad_format))

    def sum_squares(job: Pointer) -> None:
        tasks, pieces = words(job[TASKS_AT]), words(job[PIECES_AT])
        mode = swap_float_mode(-1, FLUSH_DENORMALS)
        # Backwards, so that the step starts on the gradients that are still in the cache.
        task = job[TASKS] - 1 - take_next(job, NEXT)
        while task >= 0:
            piece, total = tasks[task], 0.0
            while piece < tasks[task + 1]:
                row = words(job[ROWS_AT] + 8 * pieces[2 * piece])
                grad = words(job[ADDRESSES_AT])[row[GRAD]]
                total += sum_piece(name, row, grad, pieces[2 * piece + 1])
                piece += 1
            floats(job[SUMS_AT])[task] = total
            task = job[TASKS] - 1 - take_next(job, NEXT)
        swap_float_mode(0, mode)

    return threads.JOB(compiled(types.void(Words), sum_squares, name))


def register(arithmetic: Graph) -> str:
    name = digest(arithmetic.text())
    GRAPHS[name] = arithmetic
    return name


@intrinsic(prefer_literal=True)
def step_piece(typing: object, name: types.Literal, row: Type, grad: Type, start: Type, settings: Type) -> Intrinsic:
    """Step one piece of a row by the graph of that name. The row's last piece to finish writes its scalars."""
    arithmetic = GRAPHS[name.literal_value]

    def write(context: BaseContext, b: ir.IRBuilder, signature: object, args: list[ir.Value]) -> None:
        _, row, grad, start, settings = args

        def scalar(index: int, dtype: str) -> ir.Value:
            return b.inttoptr(word(b, row, ADDRESSES + len(arithmetic.arrays) + index), TYPES[dtype].as_pointer())

        def leaf(node: Node) -> ir.Value:
            match node.op:
                case Leaf.GRAD:
                    return grad
                case Leaf.ARRAY:
                    return word(b, row, ADDRESSES + node.key[0])
                case Leaf.SCALAR:
                    return b.load(scalar(node.key, node.dtype))
                case Leaf.PARAM_INDEX:
                    return b.trunc(word(b, row, PARAM_INDEX), I32)
                case Leaf.SETTING:
                    return word(b, b.gep(settings, [word(b, row, SETTINGS)]), node.key)
                case _:
                    return word(b, settings, node.key)

        lanes = Lanes(b, arithmetic, LANES, leaf)
        lanes.step(start, _stop(b, row, start))

        done = b.gep(row, [I64(DONE)])
        finished = b.add(b.atomic_rmw("add", done, I64(1), "acq_rel"), I64(1))
        with b.if_then(b.icmp_signed("==", finished, word(b, row, PIECES))):
            b.store(I64(0), done)
            for index, node in enumerate(arithmetic.scalars):
                b.store(lanes.values[node], scalar(index, node.dtype))

    return types.void(name, Words, types.int64, types.int64, settings), write


@intrinsic(prefer_literal=True)
def sum_piece(typing: object, name: types.Literal, row: Type, grad: Type, start: Type) -> Intrinsic:
    """Sum the squares of one piece of a row's gradient, which the graph of that name decodes."""
    arithmetic = GRAPHS[name.literal_value]

    def write(context: BaseContext, b: ir.IRBuilder, signature: object, args: list[ir.Value]) -> ir.Value:
        _, row, grad, start = args
        kind = TYPES[arithmetic.arrays[0].dtype]
        sums = {count: cgutils.alloca_once_value(b, ir.VectorType(kind, count)(None)) for count in (SUM_LANES, 1)}

        def body(i: ir.Value) -> None:
            total, (g,) = sums[lanes.count], lanes.compute(i)
            b.store(b.fadd(b.load(total), b.fmul(g, g)), total)

        lanes = Lanes(b, arithmetic, SUM_LANES, lambda node: grad)
        lanes.sweep(start, _stop(b, row, start), body)
        wide, tail = (add_lanes(b, b.load(total)) for total in sums.values())
        return b.fadd(wide, tail)

    return types.float64(name, Words, types.int64, types.int64), write


def word(b: ir.IRBuilder, pointer: ir.Value, index: int) -> ir.Value:
    return b.load(b.gep(pointer, [I64(index)]))


def _stop(b: ir.IRBuilder, row: ir.Value, start: ir.Value) -> ir.Value:
    end, size = b.add(start, I64(PIECE)), word(b, row, SIZE)
    return b.select(b.icmp_signed("<", end, size), end, size)
