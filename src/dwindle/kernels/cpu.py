"""The fused CPU kernel: one Numba call steps every tensor of a variant, on torch's threads."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dwindle.formats import Format
from dwindle.kernels import graph, tensor, threads
from dwindle.kernels.element import Variant
from dwindle.kernels.graph import Graph, Node
from dwindle.kernels.native import FLUSH_DENORMALS, Words, compiled, digest, floats, swap_float_mode, take_next, words
from dwindle.kernels.table import (
    ABSENT,
    ADDRESSES,
    DONE,
    GRAD,
    PIECES,
    PLACE,
    SETTINGS,
    SIZE,
    Entry,
    Settings,
    Table,
)
from dwindle.kernels.vectors import I32, I64, TYPES, Lanes, add_lanes

PIECE = 1 << 16  # Elements that a thread takes at a time.
SMALLEST_TASK = 1 << 14  # Less work than this is not worth handing to another thread.
MOST_TASKS = 512
TENSOR_COST = 256  # What starting on a tensor costs, in elements.
SUM_LANES = 64  # Fixed, so that a norm is the same on every processor.

# The words of a job. The one that every thread writes has a cache line to itself.
TASKS, TASKS_AT, PIECES_AT, ROWS_AT, ADDRESSES_AT, SETTINGS_AT, SUMS_AT = range(7)
NEXT = 16


class CpuKernel:
    fused, queued = True, False

    def __init__(
        self, variant: Variant, device: torch.device, entries: list[Entry], addresses: np.ndarray, settings: Settings
    ) -> None:
        self.variant, self.entries, self.settings = variant, entries, settings
        table = Table(entries, addresses, settings, PIECE)
        rows, pieces, self.relocate = table.rows, table.pieces, table.relocate
        cost = np.minimum(rows.ravel()[pieces[:, 0] + SIZE] - pieces[:, 1], PIECE) + TENSOR_COST
        # Few enough tasks for each to be a long run of memory, and enough for many threads to finish together.
        task = np.cumsum(cost) // max(SMALLEST_TASK, min(cost.sum() // 64, PIECE), cost.sum() // MOST_TASKS)
        tasks = np.concatenate([[0], np.flatnonzero(task[1:] != task[:-1]) + 1, [len(pieces)]], dtype=np.int64)
        self.sums = np.zeros(len(tasks) - 1)
        self.tables = (tasks, pieces, rows, addresses, settings.table, self.sums)  # Kept alive for their addresses.
        self.job = np.zeros(NEXT + 8, np.int64)
        self.job[: SUMS_AT + 1] = len(self.sums), *(array.ctypes.data for array in self.tables)
        self.cells, self.job_at = self.job.data, self.job.ctypes.data
        self.most_threads = int(cost.sum() // SMALLEST_TASK)
        self.stepper = _stepper(variant)

    def squares(self, tensors: Sequence[torch.Tensor]) -> float:
        self._run(_summer(self.variant.grad))
        total = sum(self.sums.tolist())
        if total == math.inf:  # Perhaps only the squares overflowed.
            return tensor.squares([tensors[entry.grad] for entry in self.entries])
        return total

    def step(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.settings.live:
            self.settings.wait()
        self._run(self.stepper)

    def _run(self, function: Any) -> None:
        self.cells[NEXT] = 0
        threads.run(function, self.job_at, self.most_threads)


_GRAPHS: dict[str, Graph] = {}  # Numba can cache a function that closes over a name, but not over a graph.


@cache
def _stepper(variant: Variant) -> Any:
    name = _register(graph.of_step(variant))

    def step(job: Any) -> None:
        tasks, pieces = words(job[TASKS_AT]), words(job[PIECES_AT])
        mode = swap_float_mode(-1, FLUSH_DENORMALS)
        task = take_next(job, NEXT)
        while task < job[TASKS]:
            piece = tasks[task]
            while piece < tasks[task + 1]:
                row = words(job[ROWS_AT] + 8 * pieces[2 * piece])
                grad = words(job[ADDRESSES_AT])[row[GRAD]]
                if grad != ABSENT:
                    step_piece(name, row, grad, pieces[2 * piece + 1], floats(job[SETTINGS_AT]))
                piece += 1
            task = take_next(job, NEXT)
        swap_float_mode(0, mode)

    return _job(step, name)


@cache
def _summer(grad_format: Format) -> Any:
    name = _register(graph.of_gradient(grad_format))

    def sum_squares(job: Any) -> None:
        tasks, pieces = words(job[TASKS_AT]), words(job[PIECES_AT])
        mode = swap_float_mode(-1, FLUSH_DENORMALS)
        # Backwards, so that the step starts on the gradients that are still in the cache.
        task = job[TASKS] - 1 - take_next(job, NEXT)
        while task >= 0:
            piece, total = tasks[task], 0.0
            while piece < tasks[task + 1]:
                row = words(job[ROWS_AT] + 8 * pieces[2 * piece])
                grad = words(job[ADDRESSES_AT])[row[GRAD]]
                if grad != ABSENT:
                    total += sum_piece(name, row, grad, pieces[2 * piece + 1])
                piece += 1
            floats(job[SUMS_AT])[task] = total
            task = job[TASKS] - 1 - take_next(job, NEXT)
        swap_float_mode(0, mode)

    return _job(sum_squares, name)


def _register(arithmetic: Graph) -> str:
    name = digest(arithmetic.text())
    _GRAPHS[name] = arithmetic
    return name


def _job(function: Callable[[Any], None], name: str) -> Any:
    build = compiled(types.void(Words), function, name)
    job: Any = threads.Job(build.address)
    job.build = build  # It owns the machine code.
    return job


@intrinsic(prefer_literal=True)
def step_piece(typing: Any, name: Any, row: Any, grad: Any, start: Any, settings: Any) -> Any:
    """Step one piece of a row by the graph of that name. The row's last piece to finish writes its tallies."""
    arithmetic = _GRAPHS[name.literal_value]

    def write(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        _, row, grad, start, settings = args

        def tally(index: int, dtype: str) -> Any:
            return b.inttoptr(_word(b, row, ADDRESSES + len(arithmetic.arrays) + index), TYPES[dtype].as_pointer())

        def leaf(node: Node) -> Any:
            match node.name:
                case "grad":
                    return grad
                case "array":
                    return _word(b, row, ADDRESSES + node.key[0])
                case "tally":
                    return b.load(tally(node.key, node.dtype))
                case "place":
                    return b.trunc(_word(b, row, PLACE), I32)
                case "setting":
                    return _word(b, b.gep(settings, [_word(b, row, SETTINGS)]), node.key)
                case _:
                    return _word(b, settings, node.key)

        def body(i: Any) -> None:
            for key, value in zip(written, lanes.compute(i), strict=True):
                lanes.store(key, i, value)

        wide = "+avx512f" in context.codegen().magic_tuple()[2]
        lanes = Lanes(b, arithmetic, 32 if wide else 16, leaf)
        written = sorted(node.key for node in arithmetic.nodes if node.name == "array")
        lanes.sweep(start, _stop(b, row, start), body)

        done = b.gep(row, [I64(DONE)])
        finished = b.add(b.atomic_rmw("add", done, I64(1), "acq_rel"), I64(1))
        with b.if_then(b.icmp_signed("==", finished, _word(b, row, PIECES))):
            b.store(I64(0), done)
            for index, node in enumerate(arithmetic.tallies):
                b.store(lanes.values[node], tally(index, node.dtype))

    return types.void(name, Words, types.int64, types.int64, settings), write


@intrinsic(prefer_literal=True)
def sum_piece(typing: Any, name: Any, row: Any, grad: Any, start: Any) -> Any:
    """Sum the squares of one piece of a row's gradient, which the graph of that name decodes."""
    arithmetic = _GRAPHS[name.literal_value]

    def write(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> Any:
        _, row, grad, start = args
        kind = TYPES[arithmetic.arrays[0].dtype]
        sums = {count: cgutils.alloca_once_value(b, ir.VectorType(kind, count)(None)) for count in (SUM_LANES, 1)}

        def body(i: Any) -> None:
            total, (g,) = sums[lanes.count], lanes.compute(i)
            b.store(b.fadd(b.load(total), b.fmul(g, g)), total)

        lanes = Lanes(b, arithmetic, SUM_LANES, lambda node: grad)
        lanes.sweep(start, _stop(b, row, start), body)
        wide, tail = (add_lanes(b, b.load(total)) for total in sums.values())
        return b.fadd(wide, tail)

    return types.float64(name, Words, types.int64, types.int64), write


def _word(b: ir.IRBuilder, pointer: Any, index: int) -> Any:
    return b.load(b.gep(pointer, [I64(index)]))


def _stop(b: ir.IRBuilder, row: Any, start: Any) -> Any:
    end, size = b.add(start, I64(PIECE)), _word(b, row, SIZE)
    return b.select(b.icmp_signed("<", end, size), end, size)
