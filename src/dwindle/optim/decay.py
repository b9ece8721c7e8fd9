"""Turns a decay in any unit into the keys of a torch group.

weight_decay             the amount, in torch's unit or as an L2 coefficient
decoupled_weight_decay   which of the two
base_lr                  the paper's α, where the decay depends on it
decay_steps              the length of cycle for which a normalized `weight_decay` holds
"""

from dwindle import units
from dwindle.ops import NUMBERS, Value
from dwindle.optim.spec import FLAGS, Group, Spec
from dwindle.units import OUR_KEYWORDS, Decay, Default

KEYS = ("weight_decay", "decoupled_weight_decay", "base_lr", "decay_steps", *OUR_KEYWORDS, *FLAGS)
LIKELY_CLASH = 0.1  # A λ above this, in a group alone, is more likely a factor of the user's own.


def of_group(spec: Spec, group: Group, where: str) -> Decay | None:
    """A new group's own decay, or None if it takes the constructor's."""
    inherited, in_torch_unit = spec.config.inherited_decay, spec.config["weight_decay"]
    own = {key: group[key] for key in ("weight_decay", *OUR_KEYWORDS) if group.get(key) is not None}
    if inherited and inherited.keyword != "weight_decay" and inherited in own.items():
        # ZeroRedundancyOptimizer copies the constructor's keywords into every group.
        del own[inherited.keyword]
        if own.get("weight_decay") == 0 and in_torch_unit == 0 and not isinstance(in_torch_unit, Default):
            raise ValueError(f"{where}leave out the constructor's weight_decay=0, which here hides {inherited.keyword}")
    return units.given(own, where)


def amount(spec: Spec, decay: Decay, alpha: float, clock: int, where: str) -> Value:
    """The `weight_decay` that stands for a decay."""
    if decay.keyword == "weight_decay":
        return float(decay.value) if isinstance(decay.value, Default) else decay.value
    steps = spec.config.cycle_steps(clock)
    decay = units.checked(decay, steps, where)
    if decay.is_relative:
        _need_alpha(decay.keyword, alpha, where)
    return units.weight_decay(NUMBERS, decay, alpha, steps, spec.algorithm.paper_rate)


def keys_for(spec: Spec, group: Group, own: Decay | None, alpha: float, clock: int, where: str) -> Group:
    """The keys to set in a group."""
    config, inherited = spec.config, spec.config.inherited_decay
    decay = own or inherited or Decay("weight_decay", 0.0)
    strength = amount(spec, decay, alpha, clock, where)
    if own and own.is_relative and config[own.keyword] is None and round(strength * alpha, 9) > LIKELY_CLASH:
        raise ValueError(
            f"{where}{own.keyword}={own.value} would take {strength * alpha:.0%} of each weight away at every step. "
            f"If the key is your own, rename it. If you mean it, give the constructor a {own.keyword}= too."
        )
    # A keyword in a group is spent once it is converted. ZeroRedundancyOptimizer would put a deleted one back.
    keys: Group = {key: None for key in OUR_KEYWORDS if key in group} | {"weight_decay": strength}
    keys |= {flag: value for flag in FLAGS if (value := group.get(flag, config[flag]))}
    # A group without decay is of the constructor's kind, so that one kernel serves both.
    keyword = inherited.keyword if inherited and decay == ("weight_decay", 0) else decay.keyword
    if keyword != "weight_decay":
        keys["decoupled_weight_decay"] = keyword != "l2"
    if decay.keyword == "normalized_decay":
        keys["decay_steps"] = config.cycle_steps(clock)
    elif "decay_steps" in group and config.cycle_steps(clock):
        keys["decay_steps"] = None
    if "corrected_decay" in keys:
        _need_alpha("corrected_decay", alpha, where)
    if decay.is_relative or "corrected_decay" in keys or config["base_lr"] is not None:
        keys["base_lr"] = alpha
    return keys


def refuse_unused(spec: Spec, alpha: float, defaults: Group) -> None:
    """For an optimizer whose every group has a decay of its own."""
    chosen = spec.config.inherited_decay
    if not chosen or chosen.keyword == "weight_decay" or isinstance(chosen.value, Default):
        return
    if equal := amount(spec, chosen, alpha, 0, ""):
        also = (
            ""
            if chosen.is_relative == spec.is_decoupled(defaults)
            else f" with decoupled_weight_decay={chosen.is_relative}"
        )
        raise ValueError(
            f"{chosen.keyword}={chosen.value} reaches no parameter, because every group has its own decay. "
            f"Take it out of the groups that should decay, or give them the equal weight_decay={equal:.6g}{also}."
        )


def _need_alpha(keyword: str, alpha: float, where: str) -> None:
    if not alpha:
        raise ValueError(f"{where}{keyword} is relative to the base rate, and lr is 0: give the peak rate as base_lr=")
