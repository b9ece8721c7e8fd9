"""What an optimizer is, apart from its groups and state, and what a group's settings mean to it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from torch import Tensor

from dwindle import checks, formats, units
from dwindle.kernels.element import GROUP_COLUMNS, Method
from dwindle.kernels.table import Number
from dwindle.optim.options import Config
from dwindle.rules import Rule, Slot

type Group = dict[str, Any]

FLAGS = ("corrected_decay", "cautious_decay")
STORAGE = {"moments": formats.MOMENTS, "weight_bits": formats.WEIGHT_BITS}
SWITCHES = ("amsgrad", "nesterov", "centered", "maximize", "decoupled_weight_decay", *FLAGS)
LIMITS = {"dampening": checks.share, "alpha": checks.share}
ROUNDED_ZERO = -1e-12  # A scheduler that works from its last rate can end just below zero.


@dataclass(frozen=True)
class Algorithm:
    """All that one class of optimizer adds to the base class."""

    rule: Callable[[Group], Rule]
    decouples: bool = False  # What `weight_decay` means where a group does not say.
    paper_rate: float = units.ADAM_RATE


@dataclass(frozen=True)
class Spec:
    name: str
    algorithm: Algorithm
    config: Config
    keys: tuple[str, ...]  # torch's settings for this class.

    def numbers(self, group: Group) -> tuple[str, ...]:
        """The keys of a group that its step reads as numbers."""
        rule = self.algorithm.rule(group)
        named = ("betas" if key in ("beta1", "beta2") else key for key in (*rule.settings, *rule.starts.values()))
        return ("lr", "weight_decay", *dict.fromkeys(named))

    def is_decoupled(self, group: Group) -> bool:
        return bool(group.get("decoupled_weight_decay", self.algorithm.decouples))

    def needs_base_rate(self, group: Group) -> bool:
        """Whether the decay may depend on α. Otherwise a key "base_lr" is the user's own."""
        asked = [key for key in (*units.OUR_KEYWORDS, "corrected_decay") if key in group or self.config[key]]
        return bool(asked or self.config["base_lr"] is not None)

    def check_arguments(self, arguments: Group) -> None:
        """torch would fail on these with a message about "<="."""
        for key, value in arguments.items():
            for part in value if isinstance(value, tuple | list) else [value]:
                if key in (*self.numbers(arguments), *SWITCHES, "foreach", "fused", "capturable", "differentiable"):
                    if isinstance(part, str):
                        raise TypeError(f"{key} has the text {part!r} in place of a number or a bool: convert it first")
                    if part is None and key in self.numbers(arguments) and key != "weight_decay":
                        raise TypeError(f"{key} has None in place of a number: leave it out for the default")

    def check_keys(self, group: Group, new: Iterable[object], where: str) -> None:
        """Refuse a key that would be ignored against its writer's intent. Other keys belong to the user."""
        known = (*self.keys, *units.OUR_KEYWORDS, *FLAGS, *STORAGE, "decoupled_weight_decay")
        for key in new:
            if isinstance(key, str) and key not in known and (guess := _meant(key, known)):
                raise ValueError(f"{where}the key {key!r} would be ignored: did you mean {guess!r}?")
        for key in self.config.reserved:
            if group.get(key) not in (None, self.config[key]):
                raise ValueError(f"{where}{key} applies to the whole optimizer: pass it to the constructor")

    def interpret(self, group: Group, where: str) -> tuple[Method, list[Number]]:
        """A group's method, and its row of `Settings`. A tensor on an accelerator stays a tensor there."""
        for key in SWITCHES:
            if isinstance(group.get(key), str):
                raise TypeError(f"{where}{key} is the text {group[key]!r}: use True or False")
        if group.get("differentiable"):
            raise ValueError(f"{where}differentiable=True is not supported: autograd cannot see into a fused step")
        values = self._values(group, where)
        if group.get("nesterov") and values.get("dampening") and group["dampening"]:
            raise ValueError(f"{where}nesterov needs a dampening of 0")

        storage = {key: group.get(key) or self.config[key] for key in STORAGE}
        for key, value in storage.items():
            if value is not None and value not in STORAGE[key]:
                raise ValueError(f"{where}{key} is {value!r}: use one of {', '.join(map(repr, STORAGE[key]))}")
        rule, decoupled = self.algorithm.rule(group), self.is_decoupled(group)
        if storage["moments"] == "compact" and Slot.MEAN in rule.slots.values():
            _check_compact(float(values["beta1"]), float(values["beta2"]), where)
        for flag in FLAGS:
            if group.get(flag) and not decoupled and group["weight_decay"]:
                raise ValueError(f"{where}{flag} needs decoupled decay, and this group's is L2: give it as decay=")

        cautious, clipped = bool(group.get("cautious_decay")), self.config.max_grad_norm is not None
        method = Method(rule, decoupled, cautious, bool(group.get("maximize")), clipped, **storage)
        return method, [values[column] for column in GROUP_COLUMNS + rule.settings]

    def _values(self, group: Group, where: str) -> dict[str, Number]:
        values: dict[str, Number] = {"correction": 0.0}
        for key in self.numbers(group):
            value = group.get(key)
            if key != "betas":
                rounded = key == "lr" and isinstance(value, float) and ROUNDED_ZERO < value < 0
                values[key] = 0.0 if rounded else _number(where + key, value, LIMITS.get(key, checks.number))
            elif isinstance(value, str | Mapping) or not hasattr(value, "__len__") or len(group[key]) != 2:
                raise TypeError(f"{where}betas must be two numbers, not {value!r}")
            else:
                values |= {
                    f"beta{i + 1}": _number(f"{where}betas[{i}]", group[key][i], checks.fraction) for i in (0, 1)
                }
        values["decay_steps"] = (self.config.cycle(0) and group.get("decay_steps")) or 0
        if group.get("corrected_decay") or ("base_lr" in group and self.needs_base_rate(group)):
            alpha = checks.positive(where + "base_lr", group.get("base_lr"))
            values["correction"] = 1 / alpha if group.get("corrected_decay") else 0.0
        elif isinstance(group.get("base_lr"), str | float):  # Whoever's it is, `describe` takes it for α.
            checks.number(where + "base_lr", group["base_lr"])
        return values


@lru_cache(maxsize=256)
def _meant(key: str, known: tuple[str, ...]) -> str | None:
    """The setting that `key` misspells. Short names have too many innocent neighbours, and so have longer forms."""
    shuffled = [name for name in known if sorted(name) == sorted(key.lower())]
    distinct = [name for name in known if len(name) >= 8 and name not in key]
    return next(iter(shuffled or get_close_matches(key.lower(), distinct, n=1, cutoff=0.87)), None)


def _number(name: str, value: object, check: Callable[[str, object], float]) -> Number:
    if isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1:
        return value
    return check(name, value)


def _check_compact(beta1: float, beta2: float, where: str) -> None:
    ratio, limit = formats.largest_ratio(beta1, beta2), formats.Ratio8.limit
    if ratio > limit:
        raise ValueError(
            f"{where}with betas ({beta1}, {beta2}), |m|/√v can reach {ratio:.3g}, and moments='compact' holds "
            f"{limit}: use moments='bfloat16'"
        )
