"""A parameter's state: which tensors it has, and how it gets there from any other format, layout or device."""

import ctypes
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dwindle import formats
from dwindle.formats import CODES, FLOATS, HALFWAY, Format, Weights
from dwindle.kernels import choice
from dwindle.kernels.element import BITS, Method, Variant
from dwindle.kernels.fingerprints import PLAIN, is_backed
from dwindle.kernels.table import Kernel
from dwindle.kernels.tensor.arrays import TORCH, load, memory_order, pieces, unload
from dwindle.kernels.tensor.kernel import SerialKernel, TensorKernel
from dwindle.optim import distributed

type State = dict[str, Any]

EXTRA = "weight_extra"
CODE = formats.Unsigned16.suffix
CPU = torch.device("cpu")
REAL = {getattr(torch, name): name for name in FLOATS} | {torch.complex64: "float32", torch.complex128: "float64"}


@dataclass(frozen=True, eq=False)
class StateSpec:
    """How one parameter is stepped, and what its state must then hold. Equal ones are one object."""

    variant: Variant
    kernel: type[Kernel]
    device: torch.device
    arrays: dict[str, torch.dtype]
    scalars: dict[str, float]  # With their starting values.

    @property
    def scalar_device(self) -> torch.device:
        return self.device if self.kernel.queued else CPU

    def scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=getattr(torch, self.variant.scalar_dtype), device=self.scalar_device)


class Moment(NamedTuple):
    slot: str
    format: Format
    tensor: Tensor


def spec_of(param: Tensor, method: Method, name: str) -> StateSpec:
    part, grad = distributed.local(param), param.grad
    if part.dtype not in REAL:
        raise TypeError(f"{name} is {part.dtype}: use float64, float32, bfloat16, float16, complex64 or complex128")
    if part.layout != torch.strided or part.is_nested:
        raise TypeError(f"{name} is not a dense tensor: make it one with to_dense()")
    grad_dtype = (getattr(param, "grad_dtype", None) if grad is None else grad.dtype) or part.dtype
    if grad_dtype not in REAL or grad_dtype.is_complex != part.is_complex():
        raise TypeError(f"{name} is {part.dtype}, and its gradient is {grad_dtype}: cast the gradient")
    kernel = SerialKernel if type(part) not in PLAIN else None if is_dense(part) else TensorKernel
    return _spec(method, part.dtype, grad_dtype, part.device, kernel, torch.get_default_dtype(), choice.forced())


@cache
def _spec(
    method: Method,
    dtype: torch.dtype,
    grad: torch.dtype,
    device: torch.device,
    kernel: type[Kernel] | None,
    default: torch.dtype,
    forced: str | None,
) -> StateSpec:
    narrow = BITS[REAL[dtype]] == 16
    moments = "bfloat16" if narrow else REAL[dtype]
    if method.moments and not dtype.is_complex:
        moments = method.moments
    weights = Weights(FLOATS[REAL[dtype]], formats.EXTRAS[method.weight_bits or 16] if narrow else None)
    slots = {key: formats.moment_format(slot, moments) for key, slot in method.rule.slots.items()}
    method = method._replace(moments=None, weight_bits=None)
    variant = Variant(method, weights, FLOATS[REAL[grad]], (*slots.values(),), "float32")
    if default == torch.float64 or variant.stochastic:  # A float32 count stalls at 2²⁴, and the noise would with it.
        variant = replace(variant, scalar_dtype="float64")

    arrays = {EXTRA: getattr(torch, weights.extra)} if weights.extra else {}
    arrays |= {key + f.suffix: dtype if dtype.is_complex else getattr(torch, f.dtype) for key, f in slots.items()}
    # torch's SGD counts no steps, but the noise of a resumed run and a skipped first step both need the count.
    scalars = ({"step": 0.0} if variant.stochastic or method.clipped else {}) | method.rule.scalars
    return StateSpec(variant, kernel or choice.kernel_for(variant, device, forced), device, arrays, scalars)


def is_ready(param: Tensor, state: State, spec: StateSpec) -> bool:
    """Whether a kernel can take this state as it is."""
    if any(state.get(key) is not None for key in _array_keys(spec) - spec.arrays.keys()):
        return False
    arrays = all(_fits(param, state.get(key), dtype) for key, dtype in spec.arrays.items())
    return arrays and all(_is_scalar(state.get(key), spec) for key in _scalar_keys(state, spec))


@torch.inference_mode(False)  # The state outlives any such mode that the first step is in.
@torch.no_grad()
def made_ready(param: Tensor, state: State, spec: StateSpec, group: Mapping[str, Any], copy: bool = False) -> State:
    """A checked `state`, completed and converted. With `copy` it shares no tensor with the old one."""
    rule = spec.variant.method.rule
    stored = stored_moments(state, rule.slots)
    new: State = {}
    for key in _scalar_keys(state, spec):
        value = state.get(key, float(bool(stored)) if key == "step" else spec.scalars[key])
        if rule.slots and not stored and not rule.scalars:
            value = 0.0  # torch's SGD starts afresh when momentum is turned on.
        new[key] = value if not copy and _is_scalar(value, spec) else spec.scalar(float(value))

    missing = [slot for slot in rule.starts if all(slot != m.slot for m in stored) and group[rule.starts[slot]]]
    convert = missing or any(m.tensor.dtype != spec.arrays.get(m.slot + m.format.suffix) for m in stored)
    for key, dtype in spec.arrays.items():
        old = None if convert and key != EXTRA else state.get(key)
        if not copy and _fits(param, old, dtype):
            new[key] = old
        elif old is None:
            new[key] = zeros_like(param, dtype)  # Zero is the same in every format.
        else:
            new[key], source = distributed.empty_like(param, dtype), distributed.local_like(param, old)
            distributed.local(new[key]).copy_(source if source.dtype == dtype else _resized(source, dtype))
    if convert:
        starts = [_constant(param, slot, group[rule.starts[slot]]) for slot in missing]
        recode(param, starts + stored, stored_moments(new, rule.slots))
    return new | {key: value for key, value in state.items() if key not in new and key not in _array_keys(spec)}


def zeros_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    new = distributed.empty_like(param, dtype)
    if not (type(new) is Tensor and new.is_cpu):
        return new.zero_()
    ctypes.memset(new.data_ptr(), 0, new.nbytes)  # In a forked process, torch's threads would never answer.
    return new


def stored_moments(state: State, slots: Iterable[str]) -> list[Moment]:
    """The coded ones, and then the plain ones, which overrule them: those were written from outside."""
    found = [
        (slot, key, state[key]) for end in (CODE, "") for slot in slots if state.get(key := slot + end) is not None
    ]
    return [
        Moment(slot, FLOATS[REAL[t.dtype]] if key == slot else CODES[str(t.dtype).removeprefix("torch.")], t)
        for slot, key, t in found
    ]


def recode(param: Tensor, sources: list[Moment], targets: list[Moment]) -> None:
    """Write a parameter's moments in other formats, to the nearest value, a piece at a time."""
    written = [distributed.local(m.tensor) for m in targets]
    read = [distributed.local_like(param, m.tensor).resolve_conj().resolve_neg() for m in sources]
    for parts in pieces(written + read):
        codes = [load(part.to(written[0].device)) for part in parts[len(written) :]]
        decoded = formats.decode_moments(TORCH, tuple(m.format for m in sources), codes)
        values = dict(zip((m.slot for m in sources), decoded, strict=True))
        ordered = [values[m.slot] if m.slot in values else torch.zeros_like(decoded[0]) for m in targets]
        codes = formats.encode_moments(TORCH, tuple(m.format for m in targets), ordered, HALFWAY, HALFWAY)
        for part, code in zip(parts, codes, strict=False):
            part.copy_(unload(code, part.dtype))


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one run of memory, in any order."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def same_order(a: Tensor, b: Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.stride() == b.stride() or not a.numel() or all(n == 1 or i == j for n, i, j in strides)


def _array_keys(spec: StateSpec) -> set[str]:
    """Those of every format."""
    return {EXTRA, *(slot + end for slot in spec.variant.method.rule.slots for end in ("", CODE))}


def _scalar_keys(state: State, spec: StateSpec) -> list[str]:
    return [key for key in {"step": 0.0} | spec.scalars if key in spec.scalars or key in state]


def _constant(param: Tensor, slot: str, value: float) -> Moment:
    dtype = torch.promote_types(param.dtype, torch.float32)
    filled = distributed.empty_like(param, dtype).fill_(complex(value, value) if param.is_complex() else value)
    return Moment(slot, FLOATS[REAL[dtype]], filled)


def _resized(extra: Tensor, dtype: torch.dtype) -> Tensor:
    """Extra bits under the other `weight_bits`."""
    return extra.to(dtype) << 8 if dtype == torch.int16 else (extra.clamp(max=0x7F7F) + 0x80) >> 8


def _is_scalar(value: object, spec: StateSpec) -> bool:
    if not isinstance(value, Tensor) or type(value) not in PLAIN or value.dim() or not is_backed(value):
        return False
    return (value.dtype, value.device, value.is_neg()) == (
        getattr(torch, spec.variant.scalar_dtype),
        spec.scalar_device,
        False,
    )


def _fits(param: Tensor, tensor: object, dtype: torch.dtype) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype or tensor.shape != param.shape:
        return False
    if getattr(tensor, "placements", None) != getattr(param, "placements", None):
        return False
    part, mine = distributed.local(param), distributed.local(tensor)
    if (type(mine) in PLAIN) != (type(part) in PLAIN):
        return type(part) not in PLAIN
    if mine.device != part.device or mine.shape != part.shape or mine.layout != torch.strided:
        return False
    if type(mine) in PLAIN and (mine.is_neg() or mine.is_conj() or not is_backed(mine)):
        return False
    return is_dense(mine) and (not is_dense(part) or same_order(part, mine))
