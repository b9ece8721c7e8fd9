"""A parameter's state: which tensors it has, and how it gets there from any other format, layout or device."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dwindle import formats
from dwindle.formats import CODES, FLOATS, HALFWAY, Format, Weights
from dwindle.kernels import choice
from dwindle.kernels.element import BITS, Method, Variant
from dwindle.kernels.fingerprints import PLAIN, is_backed
from dwindle.kernels.tensor import TORCH, SerialKernel, TensorKernel, load, memory_order, pieces, unload
from dwindle.optim import pages, shards

EXTRA = "weight_extra"

CODE = formats.Unsigned16.suffix

CPU = torch.device("cpu")

REAL = {getattr(torch, name): name for name in FLOATS} | {torch.complex64: "float32", torch.complex128: "float64"}


class Layout(NamedTuple):
    """How one parameter is stepped, and what its state must then hold."""

    variant: Variant
    kernel: Any
    arrays: dict[str, torch.dtype]
    tallies: dict[str, float]  # With their starting values.
    tally_device: torch.device


def layout_of(param: Tensor, method: Method, name: str) -> Layout:
    part, grad = shards.local(param), param.grad
    if part.dtype not in REAL:
        raise TypeError(f"{name} is {part.dtype}: use float64, float32, bfloat16, float16, complex64 or complex128")
    if part.layout != torch.strided or part.is_nested:
        raise TypeError(f"{name} is not a dense tensor: make it one with to_dense()")
    grad_dtype = (getattr(param, "grad_dtype", None) if grad is None else grad.dtype) or part.dtype
    if grad_dtype not in REAL or grad_dtype.is_complex != part.is_complex():
        raise TypeError(f"{name} is {part.dtype}, and its gradient is {grad_dtype}: cast the gradient")
    kind = SerialKernel if type(part) not in PLAIN else None if is_dense(part) else TensorKernel
    return _layout(method, part.dtype, grad_dtype, part.device, kind, torch.get_default_dtype(), choice.forced())


@cache
def _layout(
    method: Method,
    dtype: torch.dtype,
    grad: torch.dtype,
    device: torch.device,
    kernel: Any,
    default: torch.dtype,
    forced: str | None,
) -> Layout:
    narrow = BITS[REAL[dtype]] == 16
    moments = "bfloat16" if narrow else REAL[dtype]
    if method.moments and not dtype.is_complex:
        moments = method.moments
    weights = Weights(FLOATS[REAL[dtype]], formats.EXTRAS[method.weight_bits or 16] if narrow else None)
    slots = {key: formats.moment_format(slot, moments) for key, slot in method.rule.slots.items()}
    tally = "float64" if default == torch.float64 else "float32"  # As in torch.
    variant = Variant(
        method._replace(moments=None, weight_bits=None), weights, FLOATS[REAL[grad]], (*slots.values(),), tally
    )
    if variant.stochastic:  # A float32 count stalls at 2²⁴, and every later step would round alike.
        variant = replace(variant, tally="float64")

    arrays = {EXTRA: getattr(torch, weights.extra)} if weights.extra else {}
    arrays |= {key + f.suffix: dtype if dtype.is_complex else getattr(torch, f.dtype) for key, f in slots.items()}
    # torch's SGD counts no steps, but stochastic rounding and a skipped first step both need the count.
    tallies = ({"step": 0.0} if variant.stochastic or method.clipped else {}) | method.rule.tallies
    kernel = kernel or choice.kernel_for(variant, device, forced)
    return Layout(variant, kernel, arrays, tallies, device if kernel.queued else CPU)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one run of memory, in any order."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def is_ready(param: Tensor, state: Mapping[str, Any], layout: Layout) -> bool:
    """Whether a kernel can take this state as it is."""
    arrays = all(_fits(param, state.get(key), dtype) for key, dtype in layout.arrays.items())
    return arrays and all(_is_tally(state.get(key), layout) for key in _tally_keys(state, layout))


@contextmanager
def making_state() -> Iterator[None]:
    """The block in which to call `made_ready`. The state outlives any `inference_mode` that the first step is in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def made_ready(
    param: Tensor, state: Mapping[str, Any], layout: Layout, group: Mapping[str, Any], copy: bool = False
) -> dict[str, Any]:
    """A checked `state`, completed and converted. With `copy` it shares no tensor with the old one."""
    rule, part = layout.variant.method.rule, shards.local(param)
    if not state and not rule.starts:  # The usual case, and zero is the same in every format.
        zeros = {key: shards.spread_like(param, pages.zeros_like(part, d)) for key, d in layout.arrays.items()}
        return {key: make_tally(start, layout) for key, start in layout.tallies.items()} | zeros
    found = {slot: pair for slot in rule.slots for pair in find(state, slot)}
    new: dict[str, Any] = {}
    for key in _tally_keys(state, layout):
        value = state.get(key, float(bool(found)) if key == "step" else layout.tallies.get(key))
        if rule.slots and not found and not rule.tallies:
            value = 0.0  # torch's SGD starts afresh when momentum is turned on.
        keep = not copy and _is_tally(value, layout)
        new[key] = value if keep else make_tally(float(value), layout)

    same_formats = all(key in layout.arrays and t.dtype == layout.arrays[key] for key, t in found.values())
    convert = not same_formats or any(group[start] for slot, start in rule.starts.items() if slot not in found)
    for key, dtype in layout.arrays.items():
        old = None if convert and key != EXTRA else state.get(key)
        if not copy and _fits(param, old, dtype):
            new[key] = old
            continue
        fresh = (pages.zeros_like if old is None else pages.empty_like)(part, dtype)
        if old is not None:  # Only the extra bits can differ in dtype here.
            source = shards.local_like(param, old)
            fresh.copy_(source if source.dtype == dtype else _resized(source, dtype))
        new[key] = shards.spread_like(param, fresh)
    if convert:
        sources = [
            (format_of(*found[slot]), shards.local_like(param, found[slot][1]))
            if slot in found
            else _constant(part, group[rule.starts[slot]] if slot in rule.starts else 0.0)
            for slot in rule.slots
        ]
        targets = [shards.local(new[key]) for key in layout.arrays if key != EXTRA]
        recode(sources, list(zip(layout.variant.moments, targets, strict=True)))
    replaced = {EXTRA, *new, *rule.slots, *(slot + CODE for slot in rule.slots)}
    return new | {key: value for key, value in state.items() if key not in replaced}


def blanks_like(new: Mapping[str, Tensor], layout: Layout, count: int) -> Iterator[Iterable[tuple[str, Tensor]]]:
    """The items of more states like one that was just made from nothing."""
    columns = [map(torch.clone if key in layout.tallies else pages.zeros_like, [t] * count) for key, t in new.items()]
    return map(zip, [new] * count, zip(*columns, strict=True))


def narrowed(state: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `shards.sendable`."""
    coded = {key: t for key, t in state.items() if isinstance(t, Tensor) and str(key).endswith((EXTRA, CODE))}
    return {**state, **{key: t.short() for key, t in coded.items() if t.dtype == torch.int32}}


def make_tally(value: float, layout: Layout) -> Tensor:
    return torch.full((), value, dtype=getattr(torch, layout.variant.tally), device=layout.tally_device)


def recode(sources: list[tuple[Format, Tensor]], targets: list[tuple[Format, Tensor]]) -> None:
    """Write a parameter's moments in other formats, to the nearest value, a piece at a time."""
    (old, read), (new, written) = zip(*sources, strict=True), zip(*targets, strict=True)
    for parts in pieces([*written, *(t.resolve_conj().resolve_neg() for t in read)]):
        codes = [load(part.to(written[0].device)) for part in parts[len(written) :]]
        codes = formats.encode_moments(TORCH, new, formats.decode_moments(TORCH, old, codes), HALFWAY, HALFWAY)
        for part, code in zip(parts, codes, strict=False):
            part.copy_(unload(code, part.dtype))


def stored_moments(state: Mapping[str, Any], slots: Iterable[str]) -> dict[str, tuple[Format, Tensor]]:
    return {slot: (format_of(key, t), t) for slot in slots for key, t in find(state, slot)}


def find(state: Mapping[str, Any], slot: str) -> list[tuple[str, Tensor]]:
    return [(key, state[key]) for key in (slot, slot + CODE) if state.get(key) is not None][:1]


def format_of(key: str, tensor: Tensor) -> Format:
    return CODES[str(tensor.dtype).removeprefix("torch.")] if key.endswith(CODE) else FLOATS[REAL[tensor.dtype]]


def _constant(like: Tensor, value: float) -> tuple[Format, Tensor]:
    dtype = torch.promote_types(like.dtype, torch.float32)
    one = torch.full((), complex(value, value) if like.is_complex() else value, dtype=dtype, device=like.device)
    return FLOATS[REAL[dtype]], one.expand(like.shape)


def _resized(extra: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int16:
        return extra.to(dtype) << 8
    return (extra.clamp(max=0x7F7F) + 0x80) >> 8


def _tally_keys(state: Mapping[str, Any], layout: Layout) -> list[str]:
    return [key for key in layout.variant.tallies if key in layout.tallies or key in state]


def _is_tally(value: Any, layout: Layout) -> bool:
    if type(value) not in PLAIN or value.dim() or not is_backed(value) or value.is_neg():
        return False
    return value.dtype == getattr(torch, layout.variant.tally) and value.device == layout.tally_device


def _fits(param: Tensor, tensor: Any, dtype: torch.dtype) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype or tensor.shape != param.shape:
        return False
    if getattr(tensor, "placements", None) != getattr(param, "placements", None):
        return False
    part, mine = shards.local(param), shards.local(tensor)
    if (type(mine) in PLAIN) != (type(part) in PLAIN):
        return type(part) not in PLAIN
    if mine.device != part.device or mine.shape != part.shape or mine.layout != torch.strided:
        return False
    if type(mine) in PLAIN and (mine.is_neg() or mine.is_conj() or not is_backed(mine)):
        return False
    return is_dense(mine) and (not is_dense(part) or same_order(part, mine))


def same_order(a: Tensor, b: Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.stride() == b.stride() or not a.numel() or all(n == 1 or i == j for n, i, j in strides)
