"""The few operations that rules, formats and schedules need beyond Python's operators.

Those modules are plain functions of an `op` and some values, so one source serves every backend. A value is a
Python number, a torch tensor, a JAX array, or a node of the graph that the fused kernels are compiled from.

    sqrt, cos, where, maximum, minimum      as in NumPy; `maximum` and `minimum` return `b` if it is NaN
    cast(x, dtype)                          to "float32", "float64" or "int32"
    bits(x), from_bits(i)                   a float32 as an int32, and back
    around(table, x)                        the neighbours a ≤ x < b in a sorted tuple, and a's position

Of Python's operators, a rule may use + - * / ** and comparisons, and on integers & | ^ << >>. Conditions combine with
& | ^. Integers are int32 and wrap, and `>>` keeps the sign.
A scalar takes the precision of the array that it meets.
"""

import bisect
import math
from typing import Any

type Ops = Any
type Value = Any


class NumberOps:
    """Operations on Python numbers."""

    sqrt = staticmethod(math.sqrt)
    cos = staticmethod(math.cos)

    def maximum(self, a: Value, b: Value) -> Value:
        return max(b, a)

    def minimum(self, a: Value, b: Value) -> Value:
        return min(b, a)

    def where(self, condition: bool, a: Value, b: Value) -> Value:
        return a if condition else b

    def around(self, table: tuple[int, ...], x: float) -> tuple[int, int, int]:
        after = bisect.bisect_right(table, x)
        return table[after - 1], table[after], after - 1


class ArrayOps:
    """Operations on arrays that follow the array API standard, such as JAX's."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.sqrt, self.cos, self.where = xp.sqrt, xp.cos, xp.where
        self.maximum, self.minimum = xp.maximum, xp.minimum

    def around(self, table: tuple[int, ...], x: Value) -> tuple[Value, Value, Value]:
        array = self.xp.asarray(table)
        after = self.xp.searchsorted(array, x, side="right")
        return array[after - 1], array[after], after - 1


NUMBERS = NumberOps()
