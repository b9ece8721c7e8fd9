"""How weights and moments are stored: one decode and one encode for each format.

A format of 8 or 16 bits sees its code as the top bits of an int32. The bits below are zero when it decodes and
are dropped after it encodes. So adding uniform noise to those low bits rounds stochastically: up, with a
probability equal to the fraction that would be lost, which makes the stored value right on average.
"""

import math
import sys
from dataclasses import dataclass
from typing import ClassVar

from dwindle.ops import Ops, Value
from dwindle.rules import EXACT, Slot

SIGN = -(1 << 31)
MAGNITUDE = (1 << 31) - 1
HALFWAY = 0x8000  # As noise, this rounds to the nearest.
MOMENTS = ("float32", "bfloat16", "compact")
WEIGHT_BITS = (16, 24, 32)
LARGEST = {"float32": 3.4028234663852886e38, "float64": sys.float_info.max}
TINY = {"float32": 2.0**-126, "float64": sys.float_info.min}  # The smallest normal numbers.


def noise_key(count: Value, param_index: Value) -> Value:
    """A seed for one parameter at one step, so that a run repeats and replicas agree."""
    return _stir(_stir(_stir(count * 0x2C1B3C6D) + param_index * 0x297A2D39))


def noise(key: Value, index: Value) -> tuple[Value, Value]:
    """Two independent 16-bit numbers for each element."""
    word = _stir(index * 0x61C88647 + key)
    return _high(word), word & 0xFFFF


def _stir(word: Value) -> Value:
    return (word ^ _high(word)) * 0x7FEB352D


def _high(word: Value) -> Value:
    return (word >> 16) & 0xFFFF


@dataclass(frozen=True)
class Format:
    """A float32 or float64, kept as it is. `anchor` is the code of the second moment, where there is one."""

    dtype: str  # torch's name for the dtype of the tensor that holds it.
    suffix: ClassVar[str] = ""  # Joins the state's key where torch would misread the tensor.

    def decode(self, op: Ops, code: Value, anchor: Value = None) -> Value:
        return code

    def encode(self, op: Ops, x: Value, noise: Value, anchor: Value = None) -> Value:
        return op.cast(x, self.dtype)


@dataclass(frozen=True)
class BFloat16(Format):
    """The top half of a float32."""

    dtype: str = "bfloat16"
    infinity: ClassVar[int] = 0x7F80_0000

    def decode(self, op: Ops, code: Value, anchor: Value = None) -> Value:
        return op.from_bits(code)

    def encode(self, op: Ops, x: Value, noise: Value, anchor: Value = None) -> Value:
        return _bits(op, x) + noise


@dataclass(frozen=True)
class Float16(Format):
    """IEEE half precision. As with bfloat16, the bits below the code go on with its fraction."""

    dtype: str = "float16"
    infinity: ClassVar[int] = 0x7C00_0000
    rebias: ClassVar[int] = (127 - 15) << 23

    def decode(self, op: Ops, code: Value, anchor: Value = None) -> Value:
        size = code & MAGNITUDE
        normal = (size >> 3) + op.where(size < self.infinity, self.rebias, 2 * self.rebias)
        subnormal = op.bits(op.cast(size, "float32") * 2.0**-40)
        return op.from_bits(op.where(size < 1 << 26, subnormal, normal) | (code & SIGN))

    def encode(self, op: Ops, x: Value, noise: Value, anchor: Value = None) -> Value:
        size = abs(x)
        normal = (op.bits(op.minimum(65536.0, size)) - self.rebias) << 3
        code = op.where(size < 2.0**-14, op.cast(size * 2.0**40, "int32"), normal)
        return (op.where(x == x, code, 0x7E00_0000) | (op.bits(x) & SIGN)) + noise


@dataclass(frozen=True)
class Unsigned16(Format):
    """A float32 without its sign and its low 15 bits: one more bit of precision than bfloat16."""

    dtype: str = "int16"
    suffix = "_code"

    def decode(self, op: Ops, code: Value, anchor: Value = None) -> Value:
        return op.from_bits((code >> 1) & MAGNITUDE)

    def encode(self, op: Ops, x: Value, noise: Value, anchor: Value = None) -> Value:
        return (_bits(op, x) << 1) + noise


@dataclass(frozen=True)
class Ratio8(Format):
    """A first moment m in one byte, relative to the root of its second moment v.

    With c ≈ √v/16, the byte is m's sign and the distance from c to |m| + c among floats with four bits of
    fraction. That grid is even near zero and geometric above it. c comes from halving v's exponent, so neither
    direction needs a root or a division.
    """

    dtype: str = "int8"
    suffix = "_code"
    limit: ClassVar[float] = 15.0  # |m|/√v up to which no code saturates.

    def decode(self, op: Ops, code: Value, anchor: Value = None) -> Value:
        c = self._offset(anchor)
        size = op.from_bits(c + ((code >> 5) & (127 << 19))) - op.from_bits(c)
        return op.from_bits(op.bits(size) | (code & SIGN))

    def encode(self, op: Ops, x: Value, noise: Value, anchor: Value = None) -> Value:
        c, x = self._offset(anchor), op.cast(x, "float32")
        distance = op.bits(abs(x) + op.from_bits(c)) - c + (noise << 3)
        return (op.minimum(127 << 19, distance) << 5) | (op.bits(x) & SIGN)

    @staticmethod
    def _offset(anchor: Value) -> Value:
        return ((anchor >> 2) & (0x7FF << 19)) + (953 << 19)


def finite(op: Ops, theta: Value, precision: str) -> Value:
    """The weight that decays. An infinite one, as in an attention mask, must not meet ∞ − ∞ or 0·∞."""
    return op.maximum(-LARGEST[precision], op.minimum(LARGEST[precision], theta))


def largest_ratio(beta1: float, beta2: float) -> float:
    """The most that Adam's |m|/√v can reach, by the Cauchy-Schwarz inequality."""
    if beta1**2 >= beta2:
        return math.inf if beta1 else 1.0
    return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))


def _bits(op: Ops, x: Value) -> Value:
    # Noise added to some NaNs would carry them over to zero.
    return op.where(x == x, op.bits(op.cast(x, "float32")), 0x7FC0_0000)


FLOATS = {f.dtype: f for f in (Format("float64"), Format("float32"), BFloat16(), Float16())}
CODES = {f.dtype: f for f in (Unsigned16(), Ratio8())}


def moment_format(slot: Slot, moments: str) -> Format:
    """The format of one slot under a `moments=` setting, or under "float64"."""
    if slot in EXACT and moments != "float64":
        return FLOATS["float32"]
    if moments == "compact":
        return {Slot.SIGNED: BFloat16(), Slot.SQUARE: Unsigned16(), Slot.MEAN: Ratio8()}[slot]
    return FLOATS[moments]


def decode_moments(op: Ops, formats: tuple[Format, ...], codes: list[Value]) -> list[Value]:
    anchor = next((code for f, code in zip(formats, codes, strict=True) if f == Unsigned16()), None)
    return [f.decode(op, code, anchor) for f, code in zip(formats, codes, strict=True)]


def encode_moments(op: Ops, formats: tuple[Format, ...], values: list[Value], first: Value, rest: Value) -> list[Value]:
    """`first` is the noise of the first moment. It must not share the noise that moves its anchor."""
    pairs = list(zip(formats, values, strict=True))
    codes = [f.encode(op, x, rest) for f, x in pairs[1:]]
    anchor = next((code for f, code in zip(formats[1:], codes, strict=True) if f == Unsigned16()), None)
    return [f.encode(op, x, first, anchor) for f, x in pairs[:1]] + codes


@dataclass(frozen=True)
class Weights:
    """The model's weights, and for 16-bit ones an optional tensor with the next 8 or 16 bits of each."""

    seen: Format
    extra: str | None = None

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.seen.dtype, self.extra) if self.extra else (self.seen.dtype,)

    def decode(self, op: Ops, codes: list[Value]) -> Value:
        if not self.extra:
            return self.seen.decode(op, codes[0])
        assert isinstance(self.seen, BFloat16 | Float16)
        seen, size = codes[0], codes[0] & MAGNITUDE
        # Bits left from a weight that was overwritten must not make a NaN of a zero or an infinity.
        extra = op.where(size < self.seen.infinity, op.maximum(-size, codes[1] >> 16), 0)
        return self.seen.decode(op, seen + extra)

    def encode(self, op: Ops, x: Value, noise: Value) -> list[Value]:
        if not self.extra:
            return [self.seen.encode(op, x, noise)]
        code = self.seen.encode(op, x, noise >> 8 if self.extra == "int8" else 0)
        return [code + HALFWAY, code << 16]  # The model sees the nearest, so the extra bits are signed.


EXTRAS = {16: None, 24: "int8", 32: "int16"}
