"""The settings of one run. The flags of `dwindle train` and the keys of a study file both come from here."""

import dataclasses
import difflib
import math
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dwindle import units


class Defaults(NamedTuple):
    """An optimizer's own. None is a setting that it lacks."""

    lr: float
    betas: tuple[float, float] | None = None
    momentum: float | None = None


OPTIMIZERS = {
    **dict.fromkeys(("AdamW", "AdamWR", "Adam", "NAdam", "RAdam"), Defaults(1e-3, betas=(0.9, 0.999))),
    **dict.fromkeys(("SGDW", "SGDWR", "SGD"), Defaults(0.05, momentum=0.9)),
    "Muon": Defaults(1e-3, betas=(0.9, 0.999), momentum=0.95),
    "RMSprop": Defaults(1e-3, momentum=0.0),
    "Adagrad": Defaults(0.01),
}
SCHEDULES = ("constant", "drops", "cosine", "linear", "wsd", "restarts")  # training/recipe.py makes each.
DECAYS = (*units.KEYWORDS, "l2")
NAMED_DATA = ("digits", "cifar10", "imagenet32")


class Option(NamedTuple):
    """What one setting may hold."""

    kind: type
    help: str
    choices: tuple[str, ...] = ()
    least: float = 0
    most: float = 10**9
    zero: bool = True


def _setting(default: Any, *args: Any, **keywords: Any) -> Any:
    return dataclasses.field(default=default, metadata={"option": Option(*args, **keywords)})


@dataclass(frozen=True)
class Settings:
    """Build one with `settle`, which checks the values and fills in those that depend on others."""

    data: str = _setting("digits", str, "digits, cifar10, imagenet32, or the path of a folder or an archive")
    image_size: int | None = _setting(None, int, "side of the images (32; 8 for the digits)", least=8, most=1024)
    train_size: int | None = _setting(None, int, "train on at most this many images", least=2)
    eval_size: int | None = _setting(None, int, "validate and test on at most this many images", least=1)
    validation: float = _setting(0.0, float, "fraction of the training images held out for validation", most=0.9)
    augment: str = _setting(None, str, "augmentation (crop-flip; none for the digits)", ("none", "crop", "crop-flip"))
    network: str = _setting("shake-shake", str, "the paper's network, or four convolutions", ("shake-shake", "convnet"))
    depth: int | None = _setting(8, int, "Shake-Shake's depth: 8, 14, 20, 26, ...", least=8, most=1202)
    width: int = _setting(16, int, "channels in the first stage", least=2, most=1024)
    optimizer: str = _setting("AdamW", str, "one of dwindle's optimizers", tuple(OPTIMIZERS))
    lr: float = _setting(None, float, "base rate (0.001; 0.05 for the SGDs; 0.01 for Adagrad)", zero=False)
    weight_decay: float | None = _setting(None, float, "decay as in the torch class of that name")
    decay: float | None = _setting(None, float, "decay as the paper's lambda", most=1)
    normalized_decay: float | None = _setting(None, float, "decay as the paper's normalized lambda")
    timescale: float | None = _setting(None, float, "decay as the steps in which a weight falls to 1/e", least=1)
    l2: float | None = _setting(None, float, "an L2 coefficient in place of decay")
    schedule: str = _setting(None, str, "rate schedule (cosine; restarts for AdamWR and SGDWR)", SCHEDULES)
    first_cycle: float | None = _setting(
        None, float, "epochs until the first restart (so that three cycles fit)", zero=False
    )
    cycle_mult: float | None = _setting(2.0, float, "growth of the cycles", least=1, most=1000)
    epochs: int = _setting(28, int, "passes over the training images", least=1, most=10**6)
    batch_size: int = _setting(128, int, "images in a step, over all processes", least=1)
    eval_every: float = _setting(1, float, "epochs between evaluations; may be a fraction", zero=False)
    precision: str = _setting(
        "auto",
        str,
        "of the forward pass; auto is bfloat16 on hardware that has it",
        ("auto", "float32", "bfloat16"),
    )
    seed: int = _setting(0, int, "for the initial weights, the batches and the shaking", most=2**32 - 1)
    warmup: float = _setting(0.0, float, "epochs in which the rate rises from 0")
    betas: tuple[float, float] | None = _setting(None, tuple, "Adam's two decay rates (0.9,0.999)", most=0.999999)
    momentum: float | None = _setting(None, float, "of the SGDs (0.9), Muon (0.95) and RMSprop (0)", most=0.999999)
    max_grad_norm: float = _setting(0.0, float, "clip the gradients to this norm; 0 does not clip")
    peak_mult: float | None = _setting(None, float, "each restart's peak over the last one's (1)", most=1)

    @property
    def unit(self) -> str | None:
        """The keyword that gives the decay. None leaves the optimizer's default."""
        return next((name for name in DECAYS if getattr(self, name) is not None), None)

    @property
    def amount(self) -> float | None:
        return getattr(self, self.unit) if self.unit else None

    def command(self) -> str:
        """The command that repeats this run."""
        usual = settle({"data": self.data, "optimizer": self.optimizer})
        words = ["dwindle", "train"]
        for name, value in vars(self).items():
            if value is not None and (name in ("data", "optimizer") or value != getattr(usual, name)):
                words.append(f"{flag(name)}={written(value)}")
        return shlex.join(words)


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(Settings)}


class BadSetting(ValueError):
    """The setting `name` has `problem`. Whoever knows where it was written adds the place."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"


def settle(given: Mapping[str, Any]) -> Settings:
    """Checked and complete settings. Those with no effect are None, so that equal runs compare equal."""
    values = vars(Settings()) | {name: checked(name, value) for name, value in given.items()}
    decays = [name for name in given if name in DECAYS]
    if len(decays) > 1:
        raise BadSetting(decays[1], f"and {decays[0]} both give the decay: keep one")
    values["data"] = named_data(values["data"], Path()) or values["data"]
    restarts, digits = values["optimizer"].endswith("WR"), values["data"] == "digits"
    own = OPTIMIZERS[values["optimizer"]]
    defaults = {
        **own._asdict(),
        "schedule": "restarts" if restarts else "cosine",
        "image_size": 8 if digits else 32,
        "augment": "none" if digits else "crop-flip",
    }
    values |= {name: value for name, value in defaults.items() if name not in given or value is None}
    if values["warmup"] >= values["epochs"]:
        raise BadSetting("warmup", f"counts epochs, so it must be below {values['epochs']}, not {values['warmup']:g}")
    if not values["eval_every"] % 1:  # As stored runs have it.
        values["eval_every"] = int(values["eval_every"])
    if values["schedule"] != "restarts":
        if restarts:
            name = values["optimizer"]
            raise BadSetting("schedule", f"is always restarts for {name}: use {name[:-1]} for another")
        values |= {"first_cycle": None, "cycle_mult": None, "peak_mult": None}
    if values["network"] != "shake-shake":
        values["depth"] = None
    elif (values["depth"] - 2) % 6:
        raise BadSetting("depth", f"must be 8, 14, 20, 26 or another 6n + 2, not {values['depth']}")
    elif values["width"] % 2:
        raise BadSetting("width", f"must be even, not {values['width']}")
    return Settings(**values)


def later_defaults(optimizer: str) -> dict[str, Any]:
    """The settings that version 0.1.0 lacked, as its runs had them."""
    own = OPTIMIZERS[optimizer]
    return {"warmup": 0.0, "betas": own.betas, "momentum": own.momentum, "max_grad_norm": 0.0, "peak_mult": None}


def named_data(data: str, beside: Path) -> str | None:
    """The built-in data set that is meant, however it is spelled. A folder with that other spelling comes first."""
    name = data.lower().replace("-", "").replace("_", "").replace(" ", "")
    return name if name in NAMED_DATA and (name == data or not (beside / data).exists()) else None


def require_effect(names: Iterable[str], runs: Iterable[Settings]) -> None:
    """Refuses a setting that was given and that none of `runs` uses."""
    needs = {
        "depth": "the shake-shake network",
        **dict.fromkeys(("first_cycle", "cycle_mult", "peak_mult"), "restarts"),
    }
    needs |= {"betas": "an optimizer of Adam's family", "momentum": "one of the SGDs, Muon or RMSprop"}
    used = {name for run in runs for name, value in vars(run).items() if value is not None}
    for name in names:
        if name not in used:
            reason = f"it needs {needs[name]}" if name in needs else "every optimizer gives its own decay"
            raise BadSetting(name, f"has no effect: {reason}")


def checked(name: str, value: Any) -> Any:
    """`value` in the type and spelling that the setting `name` has."""
    if name not in OPTIONS:
        raise BadSetting(name, f"is not a setting{suggestion(name, OPTIONS)}")
    option = OPTIONS[name]
    if option.kind is str:
        if not isinstance(value, str) or not value:
            raise BadSetting(name, f"must be a name, not {value!r}")
        if not option.choices:
            return value
        for choice in option.choices:
            if choice.lower() == value.lower():
                return choice
        raise BadSetting(name, f"must be one of {', '.join(option.choices)}, not {value!r}")
    if option.kind is tuple:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise BadSetting(name, f"must be two numbers, such as [0.9, 0.95], not {value!r}")
        return tuple(float(_number(name, each, option)) for each in value)
    return option.kind(_number(name, value, option))


def _number(name: str, value: object, option: Option) -> float:
    if isinstance(value, str):
        raise BadSetting(name, f"is the text {value!r}: write a number, with no quotes")
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value or abs(value) == math.inf:
        raise BadSetting(name, f"must be a number, not {value!r}")
    if value <= 0 and not option.zero:
        raise BadSetting(name, f"must be above 0, not {value}")
    if value < option.least:
        raise BadSetting(name, f"must be at least {option.least}, not {value}")
    if value > option.most:
        raise BadSetting(name, f"must be at most {option.most}, not {value}")
    if option.kind is int and value % 1:
        raise BadSetting(name, f"must be a whole number, not {value}")
    return value


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelled `word`."""
    names = {name.lower(): name for name in known}
    close = difflib.get_close_matches({"learning_rate": "lr"}.get(word, word.lower()), names, n=1)
    return f": did you mean {names[close[0]]}?" if close else f": use one of {', '.join(names.values())}."


def written(value: object) -> str:
    """As a flag takes it."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
