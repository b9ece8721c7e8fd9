"""Compiles functions with Numba, and gives them the few machine operations that Numba lacks."""

import hashlib
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.typing import Signature
from numba.extending import intrinsic

from dwindle.kernels.cpu.vectors import I32, I64, call

type Pointer = Any  # In compiled code, which indexes it.
type Intrinsic = tuple[Signature, Callable[..., ir.Value]]  # Its types, and what writes its instructions.

Words = types.CPointer(types.int64)
FLUSH_DENORMALS = 0x8040  # In x86's floating-point control register. Other processors are not slowed by them.
_builds: list[object] = []  # They own the machine code.


def compiled(signature: Signature, function: Callable[..., None], specialization: str = "") -> int:
    """The address of a C-callable build of `function`, from the disk if an earlier process made it.

    Numba's cache does not notice a change in the code that a function calls, so the name carries a hash of it.
    """
    function.__qualname__ = f"{function.__name__}_{digest(_sources() + specialization)}"
    _builds.append(build := _cached(partial(numba.cfunc, signature, error_model="numpy"), function))
    return build.address or 0


def _cached(compiler: Callable[..., CFunc], function: Callable[..., None]) -> CFunc:
    with suppress(Exception):
        return compiler(cache=True)(function)
    with suppress(Exception):  # A cached file may be damaged.
        FunctionCache(function).flush()
        return compiler(cache=True)(function)
    return compiler(cache=False)(function)  # No folder is writable, or the disk is full.


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@cache
def _sources() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py")))


@intrinsic
def words(typing: object, address: types.Type) -> Intrinsic:
    """The int64s at an address."""
    return Words(types.int64), lambda c, builder, s, args: builder.inttoptr(args[0], c.get_value_type(Words))


@intrinsic
def floats(typing: object, address: types.Type) -> Intrinsic:
    """The float64s at an address."""
    kind = types.CPointer(types.float64)
    return kind(types.int64), lambda c, builder, s, args: builder.inttoptr(args[0], c.get_value_type(kind))


def fetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    call(builder, "llvm.prefetch", ir.VoidType(), builder.inttoptr(address, cgutils.voidptr_t), I32(0), I32(3), I32(1))


@intrinsic(prefer_literal=True)
def prefetch(typing: object, address: types.Type, lines: types.Type) -> Intrinsic:
    """Start to bring so many lines into the cache. The address need not be a valid one."""

    def write(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        for line in range(lines.literal_value):
            fetch(builder, builder.add(args[0], I64(64 * line)))
        return context.get_dummy_value()

    return types.void(types.int64, lines), write


@intrinsic
def take_next(typing: object, counters: types.Type, index: types.Type) -> Intrinsic:
    """Add 1 to `counters[index]` atomically, and return what it was."""

    def write(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[1].type(1), "acq_rel")

    return types.int64(Words, types.int64), write


@intrinsic
def swap_float_mode(typing: object, keep: types.Type, add: types.Type) -> Intrinsic:
    """Set this thread's floating-point mode to `mode & keep | add`, and return what it was."""

    def write(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return I32(0)
        mode = cgutils.alloca_once(builder, I32)
        call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), mode)
        before = builder.load(mode)
        builder.store(builder.or_(builder.and_(before, args[0]), args[1]), mode)
        call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), mode)
        return before

    return types.int32(types.int32, types.int32), write
