"""The Triton kernels. One program takes one piece of one tensor, and the arithmetic comes from `source`."""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as its own types, so only its constants have one.

import triton
import triton.language as tl

from dwindle.kernels import table

PIECE = tl.constexpr(1 << 14)  # Enough elements to pay for a program's float64 scalars.
NARROW = tl.constexpr(256)  # A block of the general path. A wider one would take registers from the aligned path.
TINY = tl.constexpr(2.0**-72)
GRAD, SETTINGS, SIZE = tl.constexpr(table.GRAD), tl.constexpr(table.SETTINGS), tl.constexpr(table.SIZE)
PIECES, DONE, ADDRESSES = tl.constexpr(table.PIECES), tl.constexpr(table.DONE), tl.constexpr(table.ADDRESSES)


@triton.jit(do_not_specialize_on_alignment=["grads", "eta", "cycle_steps", "max_grad_norm", "grad_squares"])
def step(
    rows, pieces, grads, settings, eta, cycle_steps, max_grad_norm, grad_squares, skipped,
    PREPARE: tl.constexpr, APPLY: tl.constexpr, BLOCK: tl.constexpr,
    ARRAYS: tl.constexpr, SCALARS: tl.constexpr, CLIPPED: tl.constexpr,
):  # fmt: skip
    row, grad, start, stop = _piece(rows, pieces, grads)
    total = tl.load(grad_squares)
    finite = total < float("inf")
    if CLIPPED:
        tl.store(skipped, 1, mask=(finite == 0) & (tl.program_id(0) == 0))
    if finite & (total >= 0):  # A loss scaler's overflow is negative, since it needs no warning.
        shared = (eta, cycle_steps, max_grad_norm, grad_squares)
        prepared, scalars = PREPARE(row, grad, settings + tl.load(row + SETTINGS), shared)
        addresses = grad
        for i in tl.static_range(ARRAYS):
            addresses = addresses | tl.load(row + ADDRESSES + i)
        aligned_stop = _aligned_stop(addresses, start, stop, BLOCK)
        while start < aligned_stop:
            APPLY(prepared, _block(start, BLOCK), None)
            start += BLOCK
        while start < stop:
            APPLY(prepared, _block(start, NARROW), _block(start, NARROW) < stop)
            start += NARROW
        if _is_last(row + DONE, tl.load(row + PIECES)):  # Every other piece has read the old scalars by now.
            for i in tl.static_range(SCALARS):
                tl.store(tl.load(row + ADDRESSES + ARRAYS + i).to(tl.pointer_type(scalars[i].dtype)), scalars[i])


@triton.jit(do_not_specialize_on_alignment=["grads"])
def squares(
    rows, pieces, grads, sums, done, total,
    PREPARE: tl.constexpr, APPLY: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    row, grad, start, stop = _piece(rows, pieces, grads)
    prepared = PREPARE(row, grad, None, None)
    part = _sum_squares(prepared, grad, start, stop, 1.0, APPLY, BLOCK, DTYPE)
    if part == float("inf"):  # Perhaps only the squares overflowed.
        part = _sum_squares(prepared, grad, start, stop, TINY, APPLY, BLOCK, DTYPE) / TINY / TINY
    tl.store(sums + tl.program_id(0), part)
    count = tl.num_programs(0)
    if _is_last(done, count):  # One program adds in a fixed order, so that replicas get the same norm.
        wide, first = tl.zeros((BLOCK,), tl.float64), 0
        while first < count:
            wide += tl.load(sums + _block(first, BLOCK), mask=_block(first, BLOCK) < count, other=0.0, volatile=True)
            first += BLOCK
        tl.store(total, tl.sum(wide))


@triton.jit
def _sum_squares(prepared, grad, start, stop, scale, APPLY: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
    lanes, rest = tl.zeros((BLOCK,), DTYPE), tl.zeros((NARROW,), DTYPE)
    aligned_stop = _aligned_stop(grad, start, stop, BLOCK)
    while start < aligned_stop:
        block = scale * APPLY(prepared, _block(start, BLOCK), None)
        lanes += block * block
        start += BLOCK
    while start < stop:
        narrow = scale * APPLY(prepared, _block(start, NARROW), _block(start, NARROW) < stop)
        rest += narrow * narrow
        start += NARROW
    return (tl.sum(lanes) + tl.sum(rest)).to(tl.float64)


@triton.jit
def load(address, offsets, mask, DTYPE: tl.constexpr):
    """A block of an array as its format expects it: narrow codes at the top of an int32."""
    if mask is None:
        value = tl.load(tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16) + offsets)
    else:
        value = tl.load(address.to(tl.pointer_type(DTYPE)) + offsets, mask=mask, other=0)
    if DTYPE.primitive_bitwidth < 32:
        value = value.to(tl.int32) << (32 - DTYPE.primitive_bitwidth)
    return value


@triton.jit
def store(address, offsets, mask, value, DTYPE: tl.constexpr):
    if DTYPE.primitive_bitwidth < 32:
        value = (value >> (32 - DTYPE.primitive_bitwidth)).to(DTYPE)
    if mask is None:
        tl.store(tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16) + offsets, value)
    else:
        tl.store(address.to(tl.pointer_type(DTYPE)) + offsets, value, mask=mask)


@triton.jit
def power(base, exponent):
    size = tl.exp(tl.log(tl.abs(base)) * exponent)
    half = exponent / 2 - tl.floor(exponent / 2)
    signed = tl.where(half == 0, size, tl.where(half == 0.5, -size, float("nan")))
    return tl.where(exponent == 0, 1.0, tl.where(base < 0, signed, size))


@triton.jit
def _piece(rows, pieces, grads):
    row = rows + tl.load(pieces + 2 * tl.program_id(0))
    start = tl.load(pieces + 2 * tl.program_id(0) + 1)
    return row, tl.load(grads + tl.load(row + GRAD)), start, tl.minimum(start + PIECE, tl.load(row + SIZE))


@triton.jit
def _block(start, BLOCK: tl.constexpr):
    return start // BLOCK * BLOCK + tl.arange(0, BLOCK)  # The division shows the compiler that it is aligned.


@triton.jit
def _aligned_stop(addresses, start, stop, BLOCK: tl.constexpr):
    """How far whole blocks of 16-byte loads go. A view can start anywhere, and then they go nowhere."""
    return tl.where(addresses % 16 == 0, stop - (stop - start) % BLOCK, start)


@triton.jit
def _is_last(counter, count):
    """Whether this program is the last of `count` to get here. If so, it resets the counter."""
    tl.debug_barrier()  # One thread speaks for all of the program's.
    last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, mask=last)
    return last
