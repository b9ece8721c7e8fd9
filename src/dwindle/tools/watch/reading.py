"""One reading of a watch: what a step's decay did to each layer."""

import contextlib
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dwindle.optim.optimizer import Optimizer as DwindleOptimizer
from dwindle.optim.sgd import SGDW
from dwindle.tools.audit.experiments import Finding, classify
from dwindle.tools.watch import equilibrium
from dwindle.tools.watch.replay import Layer, Replayer, local, real, sample, settings_of

Row = dict[str, Any]

_RULES: dict[str, type | tuple[type, ...]] = {  # Those whose equilibrium is known.
    "Adam": torch.optim.Adam,
    "RAdam": torch.optim.RAdam,
    "RMSprop": torch.optim.RMSprop,
    "SGD": (torch.optim.SGD, SGDW),
}


class _Asked(NamedTuple):
    """What a group's settings ask of one step."""

    lr: float
    shrink: float | None  # Under L2, what plain SGD would make of it. None if the settings do not say.
    kind: str
    rule: str | None
    momentum: float
    nesterov: bool


class StepStart:
    """What a reading keeps from the start of its step. Close `hooks` when the step has ended."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.settings = [settings_of(group) for group in optimizer.param_groups]
        self.described = list(optimizer.describe()) if isinstance(optimizer, DwindleOptimizer) else None
        self.weights: dict[Tensor, Tensor] = {}
        self.hooks = contextlib.ExitStack()
        self._gradients: dict[Tensor, Tensor] = {}
        self._arrived: set[Tensor] = set()
        scale = getattr(optimizer, "grad_scale", None)  # GradScaler leaves a fused step to unscale for itself.
        self._scale = 1.0 if scale is None else float(scale)
        for group in optimizer.param_groups:
            for p in group["params"]:
                if p.requires_grad and not nn.parameter.is_lazy(p) and local(p).numel():
                    self.weights[p] = sample(p)
                    if group.get("weight_decay"):
                        self._follow_gradient(p)

    def gradient(self, p: Tensor) -> Tensor | None:
        # A closure can go on to unscale or clip what arrived.
        return sample(p.grad) if p in self._arrived and p.grad is not None else self._gradients.get(p)

    def _follow_gradient(self, p: Tensor) -> None:
        """A step may overwrite the gradient, compute it anew in a closure, or compute and free it."""
        if p.grad is not None:
            self._gradients[p] = sample(p.grad) / self._scale
        self.hooks.callback(p.register_hook(partial(self._on_gradient, p)).remove)

    def _on_gradient(self, p: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._gradients[p] = sample(gradient)
            self._arrived.add(p)


class Reader:
    """Makes the rows of each reading, and keeps what one reading needs of the earlier ones."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._forms: dict[int, tuple[Finding, str | None]] = {}
        self._totals: dict[str, tuple[float, float]] = {}
        self._replayable = True

    def read(self, start: StepStart) -> list[Row]:
        group_of = {p: i for i, group in enumerate(self._optimizer.param_groups) for p in group["params"]}
        names = {p: name for name, p in self._model.named_parameters() if p in start.weights}
        replayer = Replayer(self._optimizer, start.settings)
        asked = [self._asked(replayer, start, index) for index in range(len(start.settings))]
        decayed = [p for p in names if asked[group_of[p]].shrink != 0]
        layers = [Layer(p, group_of[p], g) for p in decayed if (g := start.gradient(p)) is not None]
        momenta = [group.momentum * (group.kind == "l2") for group in asked]
        applied = self._on_a_copy(lambda: replayer.shrinks(layers, momenta)) or {}
        stepped = {layer.p for layer in layers}
        return [
            self._row(name, p, start.weights[p], asked[group_of[p]], applied.get(p) if p in stepped else 0.0)
            for p, name in names.items()
        ]

    def _asked(self, replayer: Replayer, start: StepStart, index: int) -> _Asked:
        group = start.settings[index]
        lr, decay = float(group.get("lr") or 0), float(group.get("weight_decay") or 0)
        if start.described:
            row = start.described[index]
            lr, kind = row["lr"], row["kind"]
            rule = next((name for name, classes in _RULES.items() if isinstance(self._optimizer, classes)), None)
            shrink = lr * row["l2"] if kind == "l2" else row["shrink"] or 0.0
        elif decay and group.get("lr") is None:  # transformers' Adafactor can choose its own rate.
            kind, shrink, rule = "other", None, None
        elif decay:
            if index not in self._forms:
                self._forms[index] = self._on_a_copy(lambda: _form(replayer, index)) or (Finding("other"), None)
            finding, rule = self._forms[index]
            kind = finding.kind
            shrink = finding.shrink.size(lr, decay) if finding.shrink else lr * decay
        else:
            kind, shrink, rule = "none", 0.0, None
        # bitsandbytes keeps SGD's momentum in `betas`, and RMSprop's smoothing too.
        betas = group.get("betas") if rule != "RMSprop" else None
        momentum = float((betas[0] if betas else group.get("beta1", group.get("momentum"))) or 0)
        if group.get("cautious_decay"):
            rule = None  # The theory has every weight shrink.
        return _Asked(lr, shrink, kind, rule, momentum if momentum < 1 else 0.0, bool(group.get("nesterov")))

    def _row(self, name: str, p: Tensor, old: Tensor, asked: _Asked, applied: float | None) -> Row:
        if applied is not None and not math.isfinite(applied):
            applied = None  # No fraction can be taken of weights that are all zero.
        total_applied, total_asked = self._totals.get(name, (0.0, 0.0))
        if applied is not None and asked.shrink is not None:
            total_applied, total_asked = self._totals[name] = total_applied + applied, total_asked + asked.shrink
        weights = local(p)
        wide = torch.promote_types(weights.dtype, torch.float32)
        row: Row = {
            "layer": name,
            "norm": float(torch.linalg.vector_norm(weights, dtype=wide)),
            "equilibrium_norm": None,
            "asked": asked.shrink,
            "applied": applied,
            "mean_ratio": total_applied / total_asked if total_asked else None,
            "turn": _turn(real(old), real(sample(p))),
            "equilibrium_turn": None,
        }
        # What L2 amounts to depends on the gradients, so there the measured shrink goes into the formula.
        shrink = (applied if asked.kind == "l2" else asked.shrink) or 0.0
        if p.ndim > 1 and shrink > 0 and asked.rule in _RULES and asked.kind not in ("other", "none"):
            row["equilibrium_turn"] = equilibrium.turn(shrink, asked.momentum, asked.nesterov)
            if asked.kind == "decoupled" and asked.rule in ("Adam", "RAdam"):
                row["equilibrium_norm"] = equilibrium.adam_norm(asked.lr, shrink, weights.numel())
        return row

    def _on_a_copy[T](self, measure: Callable[[], T]) -> T | None:
        """The result of `measure`, or None if the optimizer cannot step as a copy: training must go on."""
        if self._replayable:
            try:
                return measure()
            except Exception as error:
                self._replayable = False
                warnings.warn(
                    f"watch cannot step a copy of {type(self._optimizer).__name__} ({error!r}), "
                    "so it reports no applied decay. The other readings and the training go on.",
                    stacklevel=2,
                )
        return None


def _form(replayer: Replayer, index: int) -> tuple[Finding, str | None]:
    subject = replayer.subject(index)
    rule = subject.rule()
    return classify(subject), rule[0] if rule else None


def _turn(old: Tensor, new: Tensor) -> float | None:
    """The mean angle between each neuron's old and new weights. A vector counts as one neuron."""
    old, new = (t.flatten(1) if t.ndim > 1 else t.reshape(1, -1) for t in (old, new))
    # By way of the change, since the cosine of so small an angle rounds to 1.
    change, length = new - old, old.norm(dim=1, keepdim=True)
    direction = old / length
    along = (change * direction).sum(dim=1, keepdim=True)
    across = (change - along * direction).norm(dim=1, keepdim=True)
    mean = float(torch.atan2(across, length + along).nanmean())
    return None if math.isnan(mean) else mean
