"""Follows an optimizer's groups, which anyone may edit between steps, and keeps them as numbers for the kernels."""

import math
import warnings
from numbers import Real
from typing import NamedTuple

from torch import Tensor

from dwindle import checks, units
from dwindle.kernels.element import Method
from dwindle.kernels.table import MAX_GRAD_NORM, Number, Settings
from dwindle.optim import clock, decay, distributed
from dwindle.optim.spec import Group, Spec
from dwindle.units import OUR_KEYWORDS, WELL_ABOVE_ONE


class Member(NamedTuple):
    """A parameter's position among all of the optimizer's and within its group, and how that group steps."""

    param_index: int
    position: int
    group_index: int
    group: Group
    method: Method

    @property
    def name(self) -> str:
        if self.position < len(names := self.group.get("param_names", ())):
            return f"parameter {names[self.position]!r}"
        return f"parameter {self.position} of group {self.group_index}"


def members_of(groups: list[Group], methods: list[Method]) -> list[Member]:
    members: list[Member] = []
    for index, (group, method) in enumerate(zip(groups, methods, strict=True)):
        members += [Member(len(members) + i, i, index, group, method) for i in range(len(group["params"]))]
    return members


class Seen(NamedTuple):
    """A group as it was last checked, and the range of rates that needs no new check."""

    copy: Group
    low: float
    high: float
    method: Method
    row: list[Number]


class Reading(NamedTuple):
    """It is replaced when a group's size or method changes. Otherwise its `settings` are refilled."""

    sizes: list[int]
    seen: list[Seen]
    members: list[Member]
    settings: Settings


class Groups:
    def __init__(self, spec: Spec, alphas: list[float], mirrored: dict[int, dict[str, float]]) -> None:
        self.spec = spec
        self.alphas = alphas  # Each group's α, as it was when the group was added.
        self.mirrored = mirrored  # Keywords that ZeroRedundancyOptimizer is going to write into a group once more.
        self.inherited = False  # Some parameter takes the constructor's decay.
        self.reading: Reading | None = None
        self.peaks: dict[int, float] = {}  # By identity: DeepSpeed shows each group in turn as the only one.
        self.warned: set[str] = set()

    def alpha(self, groups: list[Group], index: int) -> float:
        own = groups[index].get("base_lr")
        return (isinstance(own, Real | Tensor) and float(own)) or self.alphas[index if index < len(self.alphas) else 0]

    def check_new(self, groups: list[Group], new: Group, defaults: Group, late: bool) -> tuple[Group, float]:
        """The keys to set in a group that is being added, and its α."""
        spec, config, where = self.spec, self.spec.config, f"group {len(groups)}: "
        spec.check_keys(new, new, where)
        if config.reserved and new.get("max_grad_norm") and not config.norm_group and distributed.process_count() > 1:
            raise ValueError(
                "under ZeroRedundancyOptimizer this rank sees only some parameters, so max_grad_norm needs the "
                "ranks to sum over: pass norm_group=torch.distributed.group.WORLD"
            )
        given = [a for a in (new.get("base_lr"), config["base_lr"]) if a is not None and spec.needs_base_rate(new)]
        if given:
            alpha = checks.positive(where + "base_lr", given[0])
        else:
            alpha = self.alpha(groups, 0) if late and groups else checks.number(where + "lr", (defaults | new)["lr"])
        now = clock.now(config, groups)
        keys = decay.keys_for(spec, new, decay.of_group(spec, new, where), alpha, now, where)
        keys |= {"clock": now} if config.schedule is not None else {}
        spec.interpret(defaults | new | keys, where)
        return keys | self._unmirrored(new), alpha

    def add(self, given: Group, alpha: float, late: bool) -> None:
        """Take note of a group that has been added, as its user wrote it."""
        config, own = self.spec.config, decay.of_group(self.spec, given, "")
        mirrored = {key: config[key] for key in OUR_KEYWORDS if config[key] and given.get(key) == config[key]}
        # Under ZeroRedundancyOptimizer, the parameters that take the decay may all be on other ranks.
        self.inherited |= own is None and bool(mirrored or given["params"])
        if late and own and mirrored:
            self.mirrored[len(self.alphas)] = mirrored
        self.alphas.append(alpha)

    def read(self, groups: list[Group]) -> tuple[list[Tensor], Reading]:
        """All the parameters, and the groups' numbers as they are now."""
        params, sizes, reading = [], [], self.reading
        for group in groups:
            params += group["params"]
            sizes.append(len(group["params"]))
        if not (reading and sizes == reading.sizes and self._refill(reading, groups)):
            reading = self.reading = self._read_anew(groups, sizes)
        return params, reading

    def _refill(self, reading: Reading, groups: list[Group]) -> bool:
        """Check only the groups that differ from their copies. False if a method has changed."""
        cells, scheduled = reading.settings.cells, self.spec.config.schedule is not None
        for row, group in enumerate(groups, 1):
            copy, low, high, method, _ = reading.seen[row - 1]
            lr = copy["lr"] = group["lr"]
            copy["params"] = group["params"]
            if scheduled:
                copy["clock"] = group.get("clock")
            try:
                same = group == copy and isinstance(lr, float) and low <= lr <= high
            except (RuntimeError, ValueError):  # An array that the user keeps in the group was replaced.
                same = False
            if same:
                cells[row, 0] = lr
                continue
            seen = self._check(groups, row - 1, copy)
            if seen.method != method:
                return False
            copy["stale"] = object()  # Until the row is whole.
            reading.settings.put_row(row, seen.row)
            reading.seen[row - 1] = seen
        return True

    def _read_anew(self, groups: list[Group], sizes: list[int]) -> Reading:
        known = self.reading.seen if self.reading else []
        if len(known) != len(groups):
            known, self.peaks = [], {}
        seen = [self._check(groups, i, known[i].copy if known else {}) for i in range(len(groups))]
        settings = Settings(len(groups), max((len(s.row) for s in seen), default=0))
        settings.put(0, MAX_GRAD_NORM, self.spec.config.max_grad_norm or 0.0)
        for row, each in enumerate(seen, 1):
            settings.put_row(row, each.row)
        return Reading(sizes, seen, members_of(groups, [s.method for s in seen]), settings)

    def _check(self, groups: list[Group], index: int, before: Group) -> Seen:
        """Check a group, and convert a decay that has been written into it."""
        spec, group, where = self.spec, groups[index], f"group {index}: "
        spec.check_keys(group, group.keys() - before.keys(), where)
        keys: Group = {}
        written = {key: group[key] for key in OUR_KEYWORDS if group.get(key) is not None}
        if written and written == self.mirrored.get(index):
            keys, written = dict.fromkeys(written), {}
        if written and group["weight_decay"] is not before.get("weight_decay", group["weight_decay"]):
            written["weight_decay"] = group["weight_decay"]
        if written or (group.get("corrected_decay") and "base_lr" not in group):
            own = units.given(written, where) or units.Decay("weight_decay", group["weight_decay"])
            keys |= decay.keys_for(spec, group, own, self.alpha(groups, index), clock.now(spec.config, groups), where)
        method, row = spec.interpret(group | keys, where)
        group |= keys | self._unmirrored(group)
        if keys:
            self.mirrored.pop(index, None)
        low, high = (math.inf, 0.0) if isinstance(row[0], Tensor) else self._judge_rate(group, index, row[0])
        copy, numbers = dict(group), [group[key] for key in spec.numbers(group)[1:]]
        if not all(isinstance(x, float | int) for n in numbers for x in (n if isinstance(n, tuple) else [n])):
            copy["stale"] = object()  # A tensor or a list can change in place.
        return Seen(copy, low, high, method, row)

    def _unmirrored(self, group: Group) -> Group:
        """ZeroRedundancyOptimizer saves our keywords with its groups, and no file can hold a process group."""
        return {key: None for key in self.spec.config.reserved if key in group}

    def _judge_rate(self, group: Group, index: int, lr: float) -> tuple[float, float]:
        """Warn of a rate that is probably a mistake, and return the range that needs no second look."""
        low, high = 0.0, 1e300
        if "base_lr" in group and self.spec.needs_base_rate(group) and "above" not in self.warned:
            high = WELL_ABOVE_ONE * float(group["base_lr"])
            if lr > high:
                self.warn(
                    "above",
                    f"group {index}: lr is {lr / group['base_lr']:.3g} times the base rate of {group['base_lr']:g}, "
                    "and the decay grows with it. Construct the optimizer at the peak rate, or give that as base_lr=.",
                )
        if self.spec.config.schedule and "two" not in self.warned:
            low = self.peaks[id(group)] = max(self.peaks.get(id(group), 0.0), lr)
            high = min(high, low)
            if 0 < lr < low * (1 - 1e-6):  # Checkpoint tools take a step at 0.
                self.warn(
                    "two",
                    f"group {index}: something lowered lr while schedule= is set, so two schedules are multiplying. "
                    'Use one. With the Hugging Face Trainer, pass lr_scheduler_type="constant".',
                )
        return low, high

    def restart(self, groups: list[Group]) -> tuple[list[Tensor], Reading]:
        """Take the groups as they stand for the start of a run, as after construction or a load."""
        self.reading = None
        return self.read(groups)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, stacklevel=2)
