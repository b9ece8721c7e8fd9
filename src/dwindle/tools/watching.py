"""What weight decay does to each layer during training."""

import contextlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dwindle.optim.base import Optimizer as DwindleOptimizer
from dwindle.optim.sgd import SGDW
from dwindle.text import table
from dwindle.tools import equilibrium
from dwindle.tools.probing import Finding, classify
from dwindle.tools.replaying import Group, Layer, Replayer, local, real, sample, settings_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]

_RULES: dict[str, Any] = {  # Those whose equilibrium is known.
    "Adam": torch.optim.Adam,
    "RAdam": torch.optim.RAdam,
    "RMSprop": torch.optim.RMSprop,
    "SGD": (torch.optim.SGD, SGDW),
}
# Where Accelerate, Lightning, torch's ZeRO and timm's Lookahead keep the optimizer that takes the steps.
_INNER = ("optimizer", "optim", "_base_optimizer")


def watch(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    every: int = 500,
    log: Callable[[dict[str, float]], object] | None = None,
) -> "Watch":
    """Take a reading of each layer at the optimizer's next step, and then at every `every` steps.

    `log` is called with `metrics()` after each reading. The training is not changed.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise TypeError("watch takes a torch.nn.Module and then a torch.optim.Optimizer")
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"every is a whole number of steps, at least 1, not {every!r}")
    while inner := [x for name in _INNER if isinstance(x := getattr(optimizer, name, None), Optimizer)]:
        optimizer = inner[0]
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if held and held.isdisjoint(model.parameters()):
        raise ValueError("the optimizer holds none of this model's parameters")
    return Watch(model, optimizer, every, log)


class _Plan(NamedTuple):
    """What a group's settings ask of one step."""

    lr: float
    shrink: float  # Under L2, what plain SGD would make of it.
    kind: str
    rule: str | None
    momentum: float
    nesterov: bool


@dataclass
class _Before:
    """What a reading keeps from the start of its step."""

    settings: list[Group]
    described: list[Row] | None
    weights: dict[Tensor, Tensor]
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    arrived: set[Tensor] = field(default_factory=set)
    hooks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def follow_gradient(self, p: Tensor) -> None:
        """A step may overwrite the gradient, compute it anew in a closure, or compute and free it."""
        if p.grad is not None:
            self.gradients[p] = sample(p.grad)
        self.hooks.callback(p.register_hook(partial(self._arrived, p)).remove)

    def gradient(self, p: Tensor) -> Tensor | None:
        # A closure can go on to unscale or clip what arrived.
        return sample(p.grad) if p in self.arrived and p.grad is not None else self.gradients.get(p)

    def _arrived(self, p: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients[p] = sample(gradient)
            self.arrived.add(p)


class Watch:
    """The readings so far. `history` has one row for each layer and reading; printing shows the latest."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, every: int, log: Callable[..., Any] | None):
        self.history: list[Row] = []
        self.latest: list[Row] = []
        self.step = 0
        self._model, self._optimizer, self._every, self._log = model, optimizer, every, log
        self._stepping = False
        self._before: _Before | None = None
        self._forms: dict[int, tuple[Finding, str | None]] = {}
        self._totals: dict[str, tuple[float, float]] = {}
        self._replayable = True
        begin, end = self._begin, self._end
        if not isinstance(optimizer, DwindleOptimizer):  # Ours hide their whole step from torch.compile.
            begin, end = torch.compiler.disable(begin), torch.compiler.disable(end)
        self._hooks = optimizer.register_step_pre_hook(begin), optimizer.register_step_post_hook(end)

    def metrics(self) -> dict[str, float]:
        """The latest reading as {"quantity/layer": number}, with its "step"; empty before the first."""
        numbers = {
            f"{key}/{row['layer']}": value
            for row in self.latest
            for key, value in row.items()
            if isinstance(value, float)
        }
        return {"step": self.latest[0]["step"], **numbers} if self.latest else {}

    def plot(self, path: str | PathLike[str] | None = None, *, layers: str | None = None) -> "Figure":
        """Draw the history of the layers that match the pattern `layers`, by default those with decay."""
        from dwindle.tools.plotting import draw

        figure = draw(self.history, layers)
        if path is not None:
            figure.savefig(path)
        return figure

    def close(self) -> None:
        """Stop watching. The readings stay."""
        for hook in self._hooks:
            hook.remove()
        self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not self.latest:
            return "no reading yet: the first comes with the optimizer's next step"
        rows = [{key: value for key, value in row.items() if key != "step"} for row in self.latest]
        return f"step {self.latest[0]['step']}\n{table(rows)}"

    def _begin(self, optimizer: Any, *_: object) -> None:
        self._stepping = True
        if self.step and (self.step + 1) % self._every:
            return
        self._forget()  # What a step that raised has left.
        params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._before = before = _Before(
            [settings_of(group) for group in optimizer.param_groups],
            list(optimizer.describe()) if isinstance(optimizer, DwindleOptimizer) else None,
            {p: sample(p) for p in params if not nn.parameter.is_lazy(p) and local(p).numel()},
        )
        for group in optimizer.param_groups:
            for p in group["params"]:
                if group.get("weight_decay") and p in before.weights:
                    before.follow_gradient(p)

    def _end(self, *_: object) -> None:
        if not self._stepping:  # A subclass that calls its parent's step fires the hooks twice.
            return
        self._stepping = False
        self.step += 1
        if before := self._before:
            self._forget()
            self.latest = self._read(before)
            self.history += self.latest
            if self._log:
                self._log(self.metrics())

    def _forget(self) -> None:
        if self._before:
            self._before.hooks.close()
        self._before = None

    def _read(self, before: _Before) -> list[Row]:
        places = {p: i for i, group in enumerate(self._optimizer.param_groups) for p in group["params"]}
        names = {p: name for name, p in self._model.named_parameters() if p in before.weights}
        replayer = Replayer(self._optimizer, before.settings)
        plans = [self._plan(replayer, before, index) for index in range(len(before.settings))]
        decayed = [p for p in names if plans[places[p]].shrink]
        layers = [Layer(p, places[p], g) for p in decayed if (g := before.gradient(p)) is not None]
        momenta = [plan.momentum * (plan.kind == "l2") for plan in plans]
        applied = self._on_a_copy(lambda: replayer.shrinks(layers, momenta)) or {}
        stepped = {layer.p for layer in layers}
        return [
            self._row(name, p, before.weights[p], plans[places[p]], applied.get(p) if p in stepped else 0.0)
            for p, name in names.items()
        ]

    def _plan(self, replayer: Replayer, before: _Before, index: int) -> _Plan:
        group = before.settings[index]
        lr, decay = float(group.get("lr") or 0), float(group.get("weight_decay") or 0)
        if before.described:
            row = before.described[index]
            lr, kind = row["lr"], row["kind"]
            rule = next((name for name, classes in _RULES.items() if isinstance(self._optimizer, classes)), None)
            shrink = lr * row["l2"] if kind == "l2" else row["shrink"] or 0.0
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
        return _Plan(lr, shrink, kind, rule, momentum if momentum < 1 else 0.0, bool(group.get("nesterov")))

    def _row(self, name: str, p: Tensor, old: Tensor, plan: _Plan, applied: float | None) -> Row:
        if applied is not None and not math.isfinite(applied):
            applied = None  # No fraction can be taken of weights that are all zero.
        total_applied, total_asked = self._totals.get(name, (0.0, 0.0))
        if applied is not None:
            total_applied, total_asked = self._totals[name] = total_applied + applied, total_asked + plan.shrink
        weights = local(p)
        wide = torch.promote_types(weights.dtype, torch.float32)
        row: Row = {
            "step": self.step,
            "layer": name,
            "norm": float(torch.linalg.vector_norm(weights, dtype=wide)),
            "equilibrium_norm": None,
            "asked": plan.shrink,
            "applied": applied,
            "mean_ratio": total_applied / total_asked if total_asked else None,
            "turn": _turn(real(old), real(sample(p))),
            "equilibrium_turn": None,
        }
        # What L2 amounts to depends on the gradients, so there the measured shrink goes into the formula.
        shrink = (applied or 0.0) if plan.kind == "l2" else plan.shrink
        if p.ndim > 1 and shrink > 0 and plan.rule in _RULES and plan.kind not in ("other", "none"):
            row["equilibrium_turn"] = equilibrium.turn(shrink, plan.momentum, plan.nesterov)
            if plan.kind == "decoupled" and plan.rule in ("Adam", "RAdam"):
                row["equilibrium_norm"] = equilibrium.adam_norm(plan.lr, shrink, weights.numel())
        return row

    def _on_a_copy(self, measure: Callable[[], Any]) -> Any:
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
