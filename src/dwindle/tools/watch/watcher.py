"""Follows a training through its optimizer's hooks, and keeps the readings."""

import math
from collections.abc import Callable, Iterable
from os import PathLike
from typing import TYPE_CHECKING, Self

import torch
from torch import nn
from torch.optim import Optimizer

from dwindle import checks
from dwindle.optim.optimizer import Optimizer as DwindleOptimizer
from dwindle.optim.wrappers import unwrapped
from dwindle.text import table
from dwindle.tools.watch.reading import Reader, Row, StepStart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Log = Callable[[dict[str, float]], object]


def watch(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    every: int = 500,
    log: Log | None = None,
) -> "Watch":
    """Take a reading of each layer at the optimizer's next step, and then at every `every` steps.

    `log` is called with `metrics()` after each reading. The training is not changed.

    - A reading steps two copies of the optimizer, with and without decay, on about 32,000 elements of each layer.
      Layers with factored or quantized state are replayed whole. Decay that your own loop applies is not seen.
    - If a copy cannot step, as when it would talk to other ranks, `applied` is None after one warning.
    - A step that is skipped for an overflow passes its reading on. A replayed CUDA graph takes none.
    - Under FSDP2 or ZeRO the figures are of this rank's part. Nothing is sent, so one rank can watch alone.

    Examples:
        >>> optimizer = dwindle.AdamW(model.parameters(), decay=0.01)
        >>> with dwindle.watch(model, optimizer, every=100) as watcher:
        ...     optimizer.step_in_backward(model(inputs).sum())
        >>> round(watcher.metrics()["applied/weight"], 4)
        0.01
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise TypeError("watch takes a torch.nn.Module and then a torch.optim.Optimizer")
    every = checks.whole("every", every, low=1)
    if log is not None and not callable(log):
        raise TypeError(f"log is {log!r}, but must be a function that takes a dict, such as print or wandb.log")
    optimizer = unwrapped(optimizer)
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if held and held.isdisjoint(model.parameters()):
        raise ValueError("the optimizer holds none of this model's parameters")
    return Watch(model, optimizer, every, log)


class Watch:
    """The readings. `history` has a dict for each layer and reading, and `latest`, which printing shows, the last ones.

    | key | meaning |
    | --- | --- |
    | `norm` | the layer's Euclidean norm |
    | `asked` | the shrink that the settings ask for: lr·w under L2, and None if the optimizer picks its own rate |
    | `applied` | the shrink that the step has. It is noisy in 16 bits, and rough in the first steps of Adam with L2. |
    | `mean_ratio` | `applied` over `asked`, each summed over the readings so far |
    | `turn` | the mean angle, in radians, by which a row turned in this step |
    | `equilibrium_norm` | where AdamW's decay and updates balance: lr·√(elements/(2·shrink)) |
    | `equilibrium_turn` | where the turn settles, in a few times 1/shrink steps: √(2·shrink·(1 − β)/(1 + β)) |

    The equilibria are those of Kosson et al., "Rotational Equilibrium" (2024). They are given for matrices under Adam,
    RAdam, RMSprop and SGD, and hold best before a normalization and for gradients that are mostly noise.

    Examples:
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> watcher = dwindle.watch(model, optimizer)
        >>> model(inputs).sum().backward()
        >>> optimizer.step()
        >>> [(row["step"], row["layer"]) for row in watcher.history]
        [(1, 'weight'), (1, 'bias')]
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, every: int, log: Log | None) -> None:
        self.history: list[Row] = []
        self.latest: list[Row] = []
        self.step = 0
        self._reader, self._every, self._log = Reader(model, optimizer), every, log
        self._stepping = False
        self._start: StepStart | None = None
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

    def plot(self, path: str | PathLike[str] | None = None, *, layers: str | Iterable[str] | None = None) -> "Figure":
        """Draw the history of the layers that match the patterns `layers`, by default those with decay."""
        from dwindle.tools.watch.plot import draw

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

    def _begin(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping = True
        if self.step and (self.step + 1) % self._every:
            return
        self._forget()  # What a step that raised has left.
        self._start = StepStart(optimizer)

    def _end(self, optimizer: Optimizer, *_: object) -> None:
        if not self._stepping:  # A subclass that calls its parent's step fires the hooks twice.
            return
        self._stepping = False
        start = self._start
        self._forget()
        if start and _skipped(optimizer):  # Not counted, so that the next step gives the reading.
            return
        self.step += 1
        if start:
            self.latest = [{"step": self.step, **row} for row in self._reader.read(start)]
            self.history += self.latest
            if self._log:
                self._log(self.metrics())

    def _forget(self) -> None:
        if self._start:
            self._start.hooks.close()
        self._start = None


def _skipped(optimizer: Optimizer) -> bool:
    """Whether the step did nothing because its gradients overflowed. This waits for the device."""
    norm = optimizer.grad_norm if isinstance(optimizer, DwindleOptimizer) else None
    return bool(getattr(optimizer, "found_inf", False)) or (norm is not None and not math.isfinite(norm))
