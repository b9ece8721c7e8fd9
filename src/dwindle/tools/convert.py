"""One weight decay, written in another unit, for another library or for another training budget."""

import contextlib
import difflib
import math
from dataclasses import dataclass, fields, replace

from dwindle import units

# The unit of each library's AdamW.
LIBRARIES = {
    **dict.fromkeys(("pytorch", "optax", "keras", "timm", "transformers", "fastai", "deepspeed"), "torch"),
    **dict.fromkeys(("apex", "mlx", "paddle", "bitsandbytes", "torchao", "optimi", "flashoptim"), "torch"),
    **dict.fromkeys(("composer", "optimi-decouple-lr", "flashoptim-decouple-lr"), "paper"),
    "tensorflow-addons": "paper",  # At the base rate: its shrink does not follow the schedule.
    "adamc": "torch",  # At the base rate: its shrink follows the schedule's square.
}
_NAMES = {**{unit: unit for unit in (*units.UNITS, "l2")}, **LIBRARIES}
_NAMES |= {keyword.replace("_", "-"): unit for keyword, unit in units.KEYWORDS.items()}
_NAMES["tfa"] = "paper"


class Missing(ValueError):
    """The conversion needs a quantity that was not given."""


def convert(
    value: float,
    source: str,
    target: str,
    *,
    lr: float | None = None,
    steps: float | None = None,
    epochs: float | None = None,
    examples: float | None = None,
    batch_size: float | None = None,
    to_lr: float | None = None,
    to_steps: float | None = None,
    to_epochs: float | None = None,
    to_examples: float | None = None,
    to_batch_size: float | None = None,
    keep: str = "normalized",
    optimizer: str | None = None,
    momentum: float | None = None,
) -> float:
    """The decay `value`, given in the unit or library `source`, as `target` writes it.

    | unit | shrink at η = 1 | needs |
    | --- | --- | --- |
    | "torch" | α·w | `lr` |
    | "paper" | λ | |
    | "normalized" | n/√steps | `steps`, or `epochs`, `examples` and `batch_size`. A short last batch is a step. |
    | "timescale" | 1/τ | |
    | "l2" | α·c/(1 − momentum) | `lr`, `optimizer="sgd"` and `momentum`. It is exact only without momentum. |

    A library's name stands for the unit of its AdamW. "composer", "optimi-decouple-lr", "flashoptim-decouple-lr" and
    "tensorflow-addons" have the paper's. "pytorch", "optax", "keras", "timm", "transformers", "fastai", "deepspeed",
    "apex", "mlx", "paddle", "bitsandbytes", "torchao", "optimi", "flashoptim" and "adamc" have torch's. "adamc" and
    "tensorflow-addons" match at the base rate only. A shrink above 1 is refused, as probably in another unit.

    The `to_` quantities describe another run; those left out stay as they are. A new rate alone keeps the shrink.
    Across budgets the paper's normalized decay is held fixed, or with `keep="timescale"` the timescale in epochs (Wang
    and Aitchison, 2024). Both are rules of thumb, and the first fitted our reruns of the paper better.

    Examples:
        >>> round(dwindle.convert(0.05, source="normalized", target="torch", lr=1e-3, steps=39_100), 3)
        0.253
    """
    source, target = unit_of(source), unit_of(target)
    value = _number("the decay", value)
    if not (0 < value <= math.inf if source == "timescale" else 0 <= value < math.inf):
        raise ValueError(f"{value} is no {source} decay: a timescale is above 0, and other units are 0 or more")
    if keep not in ("normalized", "timescale"):
        raise ValueError(f"keep= is 'normalized' or 'timescale', not {keep!r}")
    old = _Run.checked("", lr, steps, epochs, examples, batch_size)
    changes = _Run.checked("to_", to_lr, to_steps, to_epochs, to_examples, to_batch_size)
    with contextlib.suppress(Missing):
        if (shrink := old.to_paper(value, "torch" if source == "l2" else source)) > 1:
            raise ValueError(
                f"{value:g} as a {source} decay would take {shrink:g} times each weight away in one step: "
                "check its unit"
            )
    rebudget = replace(changes, lr=None) != _Run()
    if source == target and (changes == _Run() or (source == "normalized" and (keep == source or not rebudget))):
        return value
    if "l2" in (source, target):
        # SGD's L2 coefficient is torch's unit, but momentum repeats each push 1/(1 − β) times.
        repeats = 1 / (1 - _sgd_momentum(optimizer, momentum))
        value *= repeats ** ((source == "l2") - (target == "l2"))
        source, target = ("torch" if unit == "l2" else unit for unit in (source, target))
    # What is the same in both runs and cancels need not be known.
    if source == target and lr is None and to_lr is None:
        old = replace(old, lr=1.0)
    same_epoch = not (old.steps or changes.steps or changes.examples or changes.batch_size)
    if same_epoch and (source == "normalized") == (target == "normalized"):
        old = replace(old, examples=old.examples or 1.0, batch_size=old.batch_size or 1.0)
    new = old.changed(changes, needs_length="normalized" in (keep, target))

    if rebudget and keep == "normalized":
        if source != "normalized":
            value = old.from_paper(old.to_paper(value, source), "normalized")
        return value if target == "normalized" else new.from_paper(new.to_paper(value, "normalized"), target)
    decay = old.to_paper(value, source)
    if rebudget:
        decay *= old.epoch() / new.epoch()
    return new.from_paper(decay, target)


def unit_of(name: str) -> str:
    """The unit that `name`, a unit or a library, stands for."""
    key = str(name).strip().lower().replace("_", "-").replace(" ", "-")
    if key not in _NAMES:
        near = difflib.get_close_matches(key, _NAMES, n=1)
        hint = f" (did you mean {near[0]!r}?)" if near else ""
        if key.startswith(("tensorflow", "tf")) or near == ["tensorflow-addons"]:  # Their units differ by the rate.
            hint = " (say 'keras' for tf.keras's AdamW, or 'tensorflow-addons' for tfa's)"
        raise ValueError(
            f"unknown unit {name!r}{hint}: use {', '.join(units.UNITS)}, l2, or one of {', '.join(LIBRARIES)}"
        )
    return _NAMES[key]


@dataclass(frozen=True)
class _Run:
    """What is known of one training run."""

    lr: float | None = None
    steps: float | None = None
    epochs: float | None = None
    examples: float | None = None
    batch_size: float | None = None

    @classmethod
    def checked(cls, prefix: str, *given: float | None) -> "_Run":
        known = {}
        for field, value in zip(fields(cls), given, strict=True):
            if value is not None:
                known[field.name] = _number(f"{prefix}{field.name}=", value)
                if not 0 < known[field.name] < math.inf:
                    raise ValueError(f"{prefix}{field.name}= must be finite and above 0, not {value}")
        if "steps" in known and "epochs" in known:
            raise ValueError(f"give {prefix}steps= or {prefix}epochs=, not both")
        return cls(**known)

    def changed(self, changes: "_Run", needs_length: bool) -> "_Run":
        known = {name: value for name, value in vars(changes).items() if value is not None}
        if changes.steps or changes.epochs:
            known |= {"steps": changes.steps, "epochs": changes.epochs}
        elif needs_length and self.steps and (changes.examples or changes.batch_size):
            raise Missing("the new run's length is unknown: give to_steps= or to_epochs=")
        return replace(self, **known)

    def epoch(self) -> int:
        """Steps in one epoch. A last, short batch is a step too."""
        if self.examples is None or self.batch_size is None:
            absent = [f"{name}=" for name in ("examples", "batch_size") if getattr(self, name) is None]
            raise Missing(f"the length of an epoch is unknown: give {' and '.join(absent)}")
        return math.ceil(self.examples / self.batch_size)

    def to_paper(self, value: float, unit: str) -> float:
        return units.to_paper(value, unit, **self._needed(unit))

    def from_paper(self, decay: float, unit: str) -> float:
        return units.from_paper(decay, unit, **self._needed(unit))

    def _needed(self, unit: str) -> dict[str, float | None]:
        steps = self.epochs * self.epoch() if unit == "normalized" and self.epochs else self.steps
        if unit == "torch" and self.lr is None:
            raise Missing("this conversion depends on the base learning rate: give lr=")
        if unit == "normalized" and steps is None:
            raise Missing("the run's length is unknown: give steps=, or epochs=, examples= and batch_size=")
        return {"lr": self.lr, "steps": steps}


def _sgd_momentum(optimizer: str | None, momentum: float | None) -> float:
    if str(optimizer).lower() not in ("sgd", "sgdw"):
        raise ValueError(
            "L2 equals a decay only under SGD. An adaptive optimizer such as Adam divides the penalty by each "
            "weight's own gradient scale, so no decay matches it (the paper's Proposition 2): tune the decay "
            "afresh. For SGD, give optimizer=sgd and momentum="
        )
    if momentum is None:
        raise Missing("L2 under SGD depends on the momentum: give momentum= (0 for plain SGD)")
    if not 0 <= (momentum := _number("momentum=", momentum)) < 1:
        raise ValueError(f"momentum= must be at least 0 and below 1, not {momentum}")
    return momentum


def _number(name: str, value: float) -> float:
    try:
        return float(value)  # YAML hands 1e-3 over as text.
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number, not {value!r}") from None
