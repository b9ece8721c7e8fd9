"""Checks the optimizer's groups, and turns each into a row of numbers and a choice of kernel."""

import math
import warnings
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dwindle import checks, formats
from dwindle.kernels.element import GROUP_COLUMNS, Method
from dwindle.kernels.table import Settings
from dwindle.optim import decay
from dwindle.optim.options import WHOLE_OPTIMIZER
from dwindle.rules import Slot
from dwindle.units import WELL_ABOVE_ONE

if TYPE_CHECKING:
    from dwindle.optim.base import Optimizer

Group = dict[str, Any]
STORAGE = {"moments": formats.MOMENTS, "weight_bits": formats.WEIGHT_BITS}
SWITCHES = ("amsgrad", "nesterov", "centered", "maximize", "decoupled_weight_decay", *decay.FLAGS)
NO_RATE = (math.inf, 0.0)  # Bounds that no rate is within.
ROUNDED_ZERO = -1e-12  # A scheduler that works from its last rate can end just below zero.


def check_keys(keys: Iterable[Any], defaults: Mapping[str, Any], where: str) -> None:
    """Refuse a key that looks like a misspelt setting. Other keys belong to the user."""
    known = (*defaults, *decay.KEYS, *STORAGE)
    for key in keys:
        if isinstance(key, str) and key not in known and (guess := _meant(key, known)):
            raise ValueError(f"{where}the key {key!r} would be ignored: did you mean {guess!r}?")


@lru_cache(maxsize=256)
def _meant(key: str, known: tuple[str, ...]) -> str | None:
    shuffled = [name for name in known if sorted(name) == sorted(key.lower())]
    return next(iter(shuffled or get_close_matches(key.lower(), known, n=1, cutoff=0.87)), None)


def interpret(optimizer: "Optimizer", group: Mapping[str, Any], where: str) -> tuple[Method, list[Any]]:
    """A group's method, and its row of `Settings`. A tensor on an accelerator stays a tensor there."""
    config = optimizer._config
    for key in SWITCHES:
        if isinstance(group.get(key), str):
            raise TypeError(f"{where}{key} is the text {group[key]!r}: use True or False")
    if group.get("differentiable"):
        raise ValueError(f"{where}differentiable=True is not supported, since autograd cannot see into a fused step")
    values = {key: _number(group[key], where + key) for key in ("weight_decay", *optimizer._numbers) if key != "betas"}
    values["lr"] = rate(group["lr"], where)
    if "betas" in optimizer._numbers:
        betas = group["betas"]
        if not hasattr(betas, "__len__") or isinstance(betas, str) or len(betas) != 2:
            raise TypeError(f"{where}betas must be two numbers, not {betas!r}")
        for i, beta in enumerate(betas):
            values[f"beta{i + 1}"] = _number(beta, f"{where}betas[{i}]", checks.fraction)
    if group.get("nesterov") and group["dampening"]:
        raise ValueError(f"{where}nesterov needs a dampening of 0")

    storage = {key: group.get(key) or getattr(config, key) for key in STORAGE}
    for key, value in storage.items():
        if value is not None and value not in STORAGE[key]:
            raise ValueError(f"{where}{key} is {value!r}: use one of {', '.join(map(repr, STORAGE[key]))}")
    rule, decoupled = optimizer._rule(group), optimizer._is_decoupled(group)
    if storage["moments"] == "compact" and Slot.MEAN in rule.slots.values():
        _check_compact(values["beta1"], values["beta2"], where)
    for flag in decay.FLAGS:
        if group.get(flag) and not decoupled and group["weight_decay"]:
            raise ValueError(f"{where}{flag} needs decoupled decay, and this group's is L2: give it as decay=")

    values["decay_steps"] = (config.cycle(0) and group.get("decay_steps")) or 0
    corrected = group.get("corrected_decay")
    alpha = checks.positive(where + "base_lr", group.get("base_lr")) if corrected or "base_lr" in group else 0
    values["correction"] = 1 / alpha if corrected else 0
    cautious, clipped = bool(group.get("cautious_decay")), config.max_grad_norm is not None
    method = Method(rule, decoupled, cautious, bool(group.get("maximize")), clipped, **storage)
    return method, [values[column] for column in GROUP_COLUMNS + rule.settings]


def without_mirrored(group: Group) -> Group:
    """ZeroRedundancyOptimizer saves our keywords with its groups, and no file can hold a process group."""
    return {key: None for key in WHOLE_OPTIMIZER if key in group}


def rate(lr: Any, where: str) -> Any:
    return 0.0 if isinstance(lr, float) and ROUNDED_ZERO < lr < 0 else _number(lr, where + "lr")


def _number(value: Any, name: str, check: Any = checks.number) -> Any:
    if isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1:
        return value
    return check(name, value)


def _check_compact(beta1: Any, beta2: Any, where: str) -> None:
    ratio, limit = formats.largest_ratio(float(beta1), float(beta2)), formats.Ratio8.limit
    if ratio > limit:
        raise ValueError(
            f"{where}with betas ({beta1}, {beta2}), |m|/√v can reach {ratio:.3g}, and moments='compact' holds "
            f"{limit}: use moments='bfloat16'"
        )


class GroupReader:
    """Keeps `settings` and `methods` up to date. Only a group that differs from its last copy is checked again."""

    def __init__(self, optimizer: "Optimizer") -> None:
        self.warned: set[str] = set()
        self._start(optimizer)

    def _start(self, optimizer: "Optimizer") -> None:
        groups = optimizer.param_groups
        self.settings = Settings(len(groups), len(GROUP_COLUMNS) + len(optimizer._numbers) + 1)
        self.methods: list[Any] = [None] * len(groups)
        self.copies = [group | {"stale": object()} for group in groups]
        # A rate outside of its bounds needs a closer look.
        self.bounds = [NO_RATE] * len(groups)
        self.peaks = [float(group["lr"]) if isinstance(group["lr"], float) else 0.0 for group in groups]
        self.layout: object = object()  # Replaced whenever a plan would have to be.
        self.sizes: list[int] = []

    def read(self, optimizer: "Optimizer") -> list[Tensor]:
        """Take in the groups as they are now, and return all their parameters."""
        groups = optimizer.param_groups
        if len(groups) != len(self.copies):
            self._start(optimizer)
        cells, params, sizes = self.settings.cells, [], []
        for row, group, copy, (low, high) in zip(count(1), groups, self.copies, self.bounds):
            lr = copy["lr"] = group["lr"]
            members = copy["params"] = group["params"]
            params += members
            sizes.append(len(members))
            try:
                same = group == copy and isinstance(lr, float) and low <= lr <= high
            except (RuntimeError, ValueError):  # An array that the user keeps in the group was replaced.
                same = False
            if same:
                cells[row, 0] = lr
            else:
                self._reread(optimizer, row - 1)
        if sizes != self.sizes:
            self.sizes, self.layout = sizes, object()
        return params

    def _reread(self, optimizer: "Optimizer", index: int) -> None:
        group, copy, where = optimizer.param_groups[index], self.copies[index], f"group {index}: "
        check_keys(group.keys() - copy.keys(), optimizer.defaults, where)
        optimizer._check_whole_optimizer_keys(group, where)
        keys: Group = {}
        written = {key: group[key] for key in decay.NEW_UNITS if group.get(key) is not None}
        if written and written == optimizer._mirrored.pop(index, None):
            keys, written = dict.fromkeys(written), {}
        if written and group["weight_decay"] is not copy["weight_decay"]:
            written["weight_decay"] = group["weight_decay"]
        if written or (group.get("corrected_decay") and "base_lr" not in group):
            own = decay.given(written, where) or decay.Decay("weight_decay", group["weight_decay"])
            alpha, clock = optimizer._alpha(index), int(group.get("clock", 0))
            keys |= decay.keys_for(group, own, optimizer._config, alpha, clock, where)
        method, row = interpret(optimizer, group | keys, where)
        group |= keys | without_mirrored(group)
        if method != self.methods[index]:
            self.methods[index], self.layout = method, object()
        for column, value in enumerate(row):
            self.settings.put(index + 1, column, value)
        self.bounds[index] = NO_RATE if isinstance(row[0], Tensor) else self._judge_rate(optimizer, index, row[0])
        self.copies[index] = copy = dict(group)
        numbers = [group[key] for key in ("weight_decay", *optimizer._numbers)]
        if not all(isinstance(x, float | int) for n in numbers for x in (n if isinstance(n, tuple) else [n])):
            copy["stale"] = object()  # A tensor or a list can change in place.

    def _judge_rate(self, optimizer: "Optimizer", index: int, lr: float) -> tuple[float, float]:
        """Warn of a rate that is probably a mistake, and return the range that needs no second look."""
        group, low, high = optimizer.param_groups[index], 0.0, 1e300
        if "base_lr" in group and "above" not in self.warned:
            high = WELL_ABOVE_ONE * optimizer._alpha(index)
            if lr > high > 0:
                self.warn(
                    "above",
                    f"group {index}: lr is {lr / group['base_lr']:.3g} times the base rate of {group['base_lr']:g}, "
                    "and the decay grows with it. Construct the optimizer at the peak rate, or give that as base_lr=.",
                )
        if optimizer._config.schedule and "two" not in self.warned:
            low = self.peaks[index] = max(self.peaks[index], lr)
            high = min(high, low)
            if 0 < lr < low * (1 - 1e-6):  # Checkpoint tools take a step at 0.
                self.warn(
                    "two",
                    f"group {index}: something lowered lr while schedule= is set, so two schedules are multiplying. "
                    'Use one. With the Hugging Face Trainer, pass lr_scheduler_type="constant".',
                )
        return low, high

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def all_rates_are_zero(self) -> bool:
        return not self.settings.cells[1, 0] and not self.settings.table[1:, 0].any()
