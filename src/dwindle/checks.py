"""Checks of the numbers that users give."""

import math


def number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`, or an error that names it."""
    if isinstance(value, str):
        raise TypeError(f"{name} is the text {value!r}, not a number: pass it through float()")
    try:
        result = float(value)  # type: ignore[arg-type]
    except OverflowError:
        result = math.inf
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be one number, not {value!r}") from None
    if not (low <= result <= high and math.isfinite(result)):
        allowed = f"from {low:g} to {high:g}" if high < math.inf else f"finite and at least {low:g}"
        raise ValueError(f"{name} is {result:g}, but must be {allowed}")
    return result


def positive(name: str, value: object) -> float:
    result = number(name, value)
    if not result:
        raise ValueError(f"{name} is 0, but must be above 0")
    return result


def share(name: str, value: object) -> float:
    return number(name, value, high=1)


def fraction(name: str, value: object) -> float:
    result = share(name, value)
    if result == 1:
        raise ValueError(f"{name} is 1, but must be below 1")
    return result


def whole(name: str, value: object, low: int = 0) -> int:
    result = number(name, value, low)
    if not result.is_integer():
        raise ValueError(f"{name} is {result:g}, but counts steps: round it to a whole number")
    return int(result)
