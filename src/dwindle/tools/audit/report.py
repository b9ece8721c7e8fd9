"""What any torch or optax optimizer does with its weight decay, found by running it."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from dwindle.tools.audit import experiments
from dwindle.tools.audit.experiments import SETTINGS, WEIGHTS, Finding

SMALL_RATES = (2e-5, 1e-5, 5e-6, 2e-6)

_KINDS = {
    "l2": "w·θ joins the gradient, and goes through momentum and scaling with it",
    "decoupled": "every weight loses the same fraction, whatever its gradient",
    "equivalent": "L2 and decoupled decay take the same steps here, as in plain SGD",
    "none": "the decay changes nothing",
    "other": "neither L2 nor a known rule of shrinking reproduces its steps",
}
_NO_ARGUMENT = Finding("none", remark="it takes no weight_decay (--argument, or argument=, names another keyword)")
_ORDERS = {"beside": "", "after": ", applied after the update", "division": ", as a division by 1 + shrink"}


def audit(make: Callable[..., object], *, argument: str | None = None) -> "Audit":
    """Run the optimizer that `make(params, lr=, weight_decay=)` builds, and say what its decay does.

    `make` may also be an optax factory, which takes no parameters. The rate may be called `learning_rate`.
    `argument` names the decay's keyword, if that is not `weight_decay`, `weight_decay_rate` or `wd`.

    It takes eight steps on an 8 × 8 matrix on the CPU, beside a twin without decay. The decay is L2 if adding w·θ to
    the twin's gradients gives the same steps, and decoupled if each step differs by a fraction of every weight that a
    known rule gives. Either must explain all but 0.3% of the effect. Vectors, large tensors and GPUs may be treated
    otherwise. Turn off any built-in schedule or warmup, which fits no known rule.

    Examples:
        >>> from functools import partial
        >>> dwindle.audit(partial(torch.optim.SGD, momentum=0.9)).call
        'dwindle.SGD(params, lr=lr, momentum=0.9, l2=w)'
    """
    if not callable(make):
        raise TypeError(
            f"audit builds its own optimizers, so it needs a class or a function, not a {type(make).__name__}: "
            "pass torch.optim.AdamW, optax.adamw or a function of (params, lr, weight_decay)"
        )
    try:
        return Audit(make, argument)
    except Exception as error:
        name = getattr(getattr(make, "func", make), "__name__", "the optimizer")
        raise ValueError(f"could not run {name}: {type(error).__name__}: {error}") from error


class Audit:
    """The result of `audit`. Printing it gives the whole report; the slower parts are measured when read.

    `kind` is "l2", "decoupled", "equivalent" (both, as in plain SGD), "none" or "other". `bfloat16` and `small_rates`
    are good to about 0.02. `as_dict()` has every attribute, as `dwindle audit --json` prints them.

    Examples:
        >>> report = dwindle.audit(torch.optim.AdamW)
        >>> report.kind, report.convention, report.default, report.bfloat16
        ('decoupled', 'torch', 0.01, 0.0)
    """

    def __init__(self, make: Callable[..., Any], argument: str | None) -> None:
        self._make = make
        self._parameters = inspect.signature(make).parameters
        usual = (name for name in ("weight_decay", "weight_decay_rate", "wd") if name in self._parameters)
        self._argument = argument or next(usual, "weight_decay")
        self._rate = "learning_rate" if "learning_rate" in self._parameters else "lr"
        try:
            self._optax = self._builds_optax()
            self._subject = _subject(self._build, self._optax)
            finding = experiments.classify(self._subject)
        except TypeError as error:
            if argument or "unexpected keyword argument 'weight_decay'" not in str(error):
                raise
            finding = _NO_ARGUMENT
        self.kind: str = finding.kind
        self._finding, self._shrink = finding, finding.shrink

    @property
    def convention(self) -> str | None:
        """The shrink's rule, if it is exactly "torch" (lr·w), "paper" (η·w), "constant" (w) or "corrected" (lr·η·w)."""
        return self._shrink.scaling.convention if self._shrink and self._shrink.factor == 1 else None

    @property
    def shrink(self) -> str | None:
        """The fraction of a weight that one step removes, as a formula."""
        if self._shrink is None:
            return None
        return ("" if self._shrink.factor == 1 else f"{self._shrink.factor:g}·") + self._shrink.scaling.formula

    @cached_property
    def default(self) -> float | None:
        """The decay that gives the same steps as leaving it out, if there is one."""
        if self._finding == _NO_ARGUMENT:
            return None
        declared = getattr(self._parameters.get(self._argument), "default", None)
        with contextlib.suppress(TypeError):  # The decay is a required argument.
            paths = {lr: experiments.trajectory(self._subject, lr, None) for lr, _ in SETTINGS}
            for decay in (self._subject.settings(None).get("weight_decay"), declared, 0.0):
                if isinstance(decay, int | float) and all(
                    (experiments.trajectory(self._subject, lr, decay) == path).all() for lr, path in paths.items()
                ):
                    return float(decay)
        return None

    @cached_property
    def bfloat16(self) -> float | None:
        """The part of the decay that reaches idle bfloat16 weights, or None if that cannot be measured."""
        return self._kept(experiments.kept_in_bfloat16)

    @cached_property
    def small_rates(self) -> dict[float, float | None]:
        """For some small rates, the part of a shrink of 0.01·lr that reaches float32 weights."""
        return {lr: self._kept(experiments.kept_at_rate, lr) for lr in SMALL_RATES}

    @cached_property
    def call(self) -> str | None:
        """The dwindle call with the same decay, in terms of the audited optimizer's `lr` and decay `w`."""
        if self.kind in ("none", "other") or (self._shrink and self._shrink.scaling.b == 0):
            return None
        if self._shrink is None:  # What L2 does depends on the rule, so the rule must be the same.
            return _call(self._rule[0], self._rule[1] | {"l2": "w"}) if self._rule else None
        name, shape = self._rule or self._nearest_rule()
        settings = dict(shape)
        scaling, factor = self._shrink.scaling, self._shrink.factor
        torch_unit = (name == "Adam" or self._optax) and scaling.a > 0
        terms = [f"{factor:g}"] * (factor != 1) + ["lr"] * (scaling.a - torch_unit) + ["w"]
        settings["weight_decay" if torch_unit else "decay"] = " * ".join(terms)
        if scaling.b == 2:
            settings["corrected_decay"] = True
        name = "AdamW" if name == "Adam" else name
        return _call(f"optax.{name.lower()}", settings, "lr") if self._optax else _call(name, settings)

    def as_dict(self) -> dict[str, object]:
        names = ("kind", "convention", "shrink", "default", "bfloat16", "small_rates", "call")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        lines = {"kind": f"{self.kind}: {self._finding.remark or _KINDS[self.kind]}"}
        if self._shrink:
            lines["shrink"] = f"{self.shrink} a step{_ORDERS[self._shrink.order]}"
            if "η" in lines["shrink"] or "α" in lines["shrink"]:
                lines["shrink"] += " (α is the rate at construction, and η = lr/α)"
            lines["convention"] = self.convention or "none of the usual ones"
        if self.default is not None:
            lines["default"] = f"w = {self._argument} = {self.default:g}"
        if self._shrink and self.kind != "other":
            lines["bfloat16"] = f"{_percent(self.bfloat16)} of the decay reaches idle weights"
            rates = (f"{_percent(kept)} at lr {lr:g}" for lr, kept in self.small_rates.items())
            lines["small rates"] = f"{', '.join(rates)} (float32, a shrink of 0.01·lr)"
        if self.call and not self._rule:
            lines["note"] = "the call below has the same decay, and may differ in the update itself"
        lines["in dwindle"] = self.call or (
            "l2=w, on the dwindle optimizer with the same update rule if there is one"
            if self.kind == "l2"
            else "no call gives the same decay"
        )
        return "\n".join(f"{label:<13}{text}" for label, text in lines.items())

    @cached_property
    def _rule(self) -> experiments.Rule | None:
        return self._subject.rule()

    def _nearest_rule(self) -> experiments.Rule:
        momentum = experiments.sgd_momentum(self._subject)
        return ("Adam", {}) if momentum is None else ("SGDW", {"momentum": momentum})

    def _build(self, params: object, lr: object, weight_decay: float | None = None) -> Any:
        decay = {} if weight_decay is None else {self._argument: weight_decay}
        return self._make(*[params] * self._takes_params, **{self._rate: lr}, **decay)

    @cached_property
    def _takes_params(self) -> bool:
        first = next(iter(self._parameters.values()), None)
        if first is None or first.name in (self._rate, self._argument):
            return False
        required = first.default is first.empty and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
        return required or self._rate == "lr"

    def _builds_optax(self) -> bool:
        if not self._takes_params:
            return True
        # Either may come of make(params, ...). Optax needs no parameters, and torch refuses an array.
        with contextlib.suppress(Exception):
            return isinstance(self._build({"kernel": WEIGHTS}, *SETTINGS[0]), tuple)
        return False

    def _kept(self, measure: Callable[..., float], *arguments: float) -> float | None:
        if self._shrink and self.kind != "other":
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # It refuses this dtype or shape.
                kept = measure(self._subject, self._shrink, *arguments)
                return round(kept, 2) + 0.0 if math.isfinite(kept) else None
        return None


def _subject(make: Callable[..., Any], optax: bool) -> experiments.Subject:
    if optax:
        from dwindle.tools.audit.optax_subject import OptaxSubject

        return OptaxSubject(make)
    from dwindle.tools.audit.torch_subject import TorchSubject

    return TorchSubject(make)


def _call(name: str, settings: Mapping[str, object], arguments: str = "params, lr=lr") -> str:
    return f"dwindle.{name}({arguments}, {', '.join(f'{key}={value}' for key, value in settings.items())})"


def _percent(part: float | None) -> str:
    return "an unknown part" if part is None else f"{part:.0%}"
