"""Turns a decay in any unit into the keys of a torch group.

weight_decay             the amount, in torch's unit or as an L2 coefficient
decoupled_weight_decay   which of the two
base_lr                  the paper's α, where the decay depends on it
decay_steps              the length of cycle for which a normalized `weight_decay` holds
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dwindle import checks, units
from dwindle.optim.options import Config, Default

NEW_UNITS = ("decay", "normalized_decay", "timescale", "l2")
FLAGS = ("corrected_decay", "cautious_decay")
KEYS = ("weight_decay", "decoupled_weight_decay", "base_lr", "decay_steps", *NEW_UNITS, *FLAGS)


class Decay(NamedTuple):
    keyword: str
    value: Any


def given(settings: Mapping[str, Any], where: str = "") -> Decay | None:
    """The one decay among `settings`."""
    found = [Decay(key, settings[key]) for key in (*NEW_UNITS, "weight_decay") if settings.get(key) is not None]
    chosen = [d for d in found if not isinstance(d.value, Default)]
    if len(chosen) > 1 and chosen[-1] == ("weight_decay", 0):
        chosen.pop()
    if len(chosen) > 1:
        both = " and ".join(f"{d.keyword}={d.value}" for d in chosen)
        raise ValueError(f"{where}{both} are different ways to give the same decay: keep one")
    return next(iter(chosen or found), None)


def of_group(group: Mapping[str, Any], config: Config, where: str) -> Decay | None:
    """A group's own decay, or None if it takes the constructor's."""
    inherited = given(vars(config))
    own = {key: group[key] for key in ("weight_decay", *NEW_UNITS) if group.get(key) is not None}
    if inherited and inherited.keyword != "weight_decay" and inherited in own.items():
        # ZeroRedundancyOptimizer copies the constructor's keywords into every group.
        del own[inherited.keyword]
        if own.get("weight_decay") == 0 and config.weight_decay == 0 and not isinstance(config.weight_decay, Default):
            raise ValueError(f"{where}leave out the constructor's weight_decay=0, which here hides {inherited.keyword}")
    return given(own, where)


def amount(decay: Decay, alpha: float, steps: int | None, where: str) -> Any:
    """The `weight_decay` that stands for a decay."""
    keyword, value = decay
    if keyword == "weight_decay":
        return float(value) if isinstance(value, Default) else value
    if isinstance(value, bool):
        raise TypeError(
            f"{where}{keyword} is {value}, but here it is an amount of decay: give a number, or rename the key"
        )
    if keyword == "timescale":
        value = math.inf if value == math.inf else checks.positive(where + keyword, value)
    else:
        value = checks.number(where + keyword, value)
    if keyword == "l2":
        return value
    _need_alpha(keyword, alpha, where)
    if keyword == "normalized_decay" and steps is None:
        raise ValueError(
            f"{where}normalized_decay needs the length of the run: give total_steps= or a cosine schedule="
        )
    shrink = units.to_paper(value, units.KEYWORDS[keyword], steps=steps)
    if shrink > 1:
        raise ValueError(
            f"{where}{keyword}={value:g} would take {shrink:g} times each weight away in one step: check its unit"
        )
    return units.from_paper(shrink, "torch", lr=alpha)


def keys_for(
    group: Mapping[str, Any], own: Decay | None, config: Config, alpha: float, clock: int, where: str
) -> dict[str, Any]:
    """The keys to set in a group."""
    inherited = given(vars(config))
    decay = own or inherited or Decay("weight_decay", 0.0)
    steps = config.cycle_steps(clock)
    # A keyword in a group is spent once it is converted. ZeroRedundancyOptimizer would put a deleted one back.
    keys = {key: None for key in NEW_UNITS if key in group} | {"weight_decay": amount(decay, alpha, steps, where)}
    keys |= {flag: value for flag in FLAGS if (value := group.get(flag, getattr(config, flag)))}
    # A group without decay is of the constructor's kind, so that one kernel serves both.
    keyword = inherited.keyword if inherited and decay == ("weight_decay", 0) else decay.keyword
    if keyword != "weight_decay":
        keys["decoupled_weight_decay"] = keyword != "l2"
    if decay.keyword == "normalized_decay":
        keys["decay_steps"] = steps
    elif "decay_steps" in group:
        keys["decay_steps"] = None
    if "corrected_decay" in keys:
        _need_alpha("corrected_decay", alpha, where)
    if decay.keyword not in ("weight_decay", "l2") or "corrected_decay" in keys or config.base_lr is not None:
        keys["base_lr"] = alpha
    return keys


def _need_alpha(keyword: str, alpha: float, where: str) -> None:
    if not alpha:
        raise ValueError(f"{where}{keyword} is relative to the base rate, and lr is 0: give the peak rate as base_lr=")
