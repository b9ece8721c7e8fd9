"""An exponential moving average of weights, on the optimizers' kernels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from dwindle import checks, rules, torch_compat
from dwindle.kernels import atomic
from dwindle.kernels.element import GROUP_COLUMNS, Method
from dwindle.kernels.table import Settings
from dwindle.optim import distributed
from dwindle.optim.batch import Batch
from dwindle.optim.groups import Member
from dwindle.optim.plan import Bound, Plan, States
from dwindle.optim.state import REAL, State

# SGD with the weight w for a gradient, negated, and an L2 of 1: the average θ moves by lr·(w − θ).
METHOD = Method(
    rules.SGD(), decoupled=False, cautious=False, maximize=True, clipped=False, moments=None, weight_bits=None
)
FIRST_INDEX = 2**29  # Seeds that no optimizer uses. Noise shared with the weights' own rounding would bias it.
MOST_LISTS = 16


def ema(decay: float = 0.999) -> "Ema":
    """The `multi_avg_fn` of torch's `AveragedModel` for average ← decay·average + (1 − decay)·weight.

    A 16-bit average is rounded stochastically, so it is right on average, and noisy. `AveragedModel(...).float()` keeps
    a float32 average of a bfloat16 model, though not of a float16 one. The noise follows from `n_averaged`, so the
    average's state dict resumes it to the last bit. Integer buffers are copied, and `weight_bits`' extra bits are not
    read. FSDP2 refuses to copy a sharded model: make the average first, and shard it and the model alike.

    Examples:
        >>> averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=dwindle.ema(0.75))
        >>> for value in 0.0, 1.0:
        ...     _ = torch.nn.init.constant_(model.bias, value)
        ...     averaged.update_parameters(model)
        >>> averaged.module.bias.tolist()
        [0.25, 0.25]
    """
    return Ema(checks.share("decay", decay))


@dataclass
class _Planned:
    """The kernels for one list of averages, and the count of the update that they last took."""

    batch: Batch
    states: list[State]  # Only 16-bit averages have any.
    count: int


class Ema:
    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._planned: dict[int, _Planned] = {}  # By the first address: torch calls once for each dtype and device.

    @torch_compat.never_compiled
    def __call__(
        self, averages: Sequence[Tensor], weights: Sequence[Tensor], count: Tensor | int | None = None
    ) -> None:
        """`count` is the number of updates so far. It seeds the rounding, so that a resumed run repeats."""
        if len(averages) != len(weights):
            raise ValueError(f"{len(averages)} averages cannot follow {len(weights)} weights: use the same model")
        if not averages or self.decay == 1:
            return
        if self.decay == 0 or averages[0].dtype not in REAL:
            for average, weight in zip(averages, weights, strict=True):
                average.detach().copy_(weight.detach())
            return
        self._bind(list(averages), list(weights), 0 if count is None else int(count)).take(())

    def _bind(self, averages: list[Tensor], weights: list[Tensor], count: int) -> Bound:
        key = distributed.local(averages[0]).data_ptr()
        planned = self._planned.get(key)
        # The kernels count for themselves, so a caller whose count stands still gets new noise too.
        if planned and count - planned.count in (0, 1):
            tensors = planned.batch.bind(averages, planned.states, weights)
            if tensors is not None:
                planned.count = count
                return Bound(planned.batch, averages, tensors, ())
        bound, states = _plan(averages, weights, self.decay, count)
        kept = self._planned if len(self._planned) < MOST_LISTS else {}
        self._planned = kept | {key: _Planned(bound.batch, states, count)}
        return bound

    def __reduce__(self) -> tuple[Callable[[float], "Ema"], tuple[float]]:
        return ema, (self.decay,)

    def __repr__(self) -> str:
        return f"dwindle.ema({self.decay})"


def _plan(averages: list[Tensor], weights: list[Tensor], decay: float, count: int) -> tuple[Bound, list[State]]:
    aliases = [average.detach() for average in averages]
    for index, (alias, weight) in enumerate(zip(aliases, weights, strict=True)):
        if alias.shape != weight.shape or alias.device != weight.device:
            raise ValueError(
                f"average {index} has shape {tuple(alias.shape)} on {alias.device}, and its weight has "
                f"{tuple(weight.shape)} on {weight.device}: use the same model"
            )
        alias.grad_dtype = weight.dtype
        alias.grad = weight.detach()
    settings = Settings(1, len(GROUP_COLUMNS) + len(METHOD.rule.settings))
    settings.put(1, GROUP_COLUMNS.index("lr"), 1 - decay)
    settings.put(1, GROUP_COLUMNS.index("weight_decay"), 1.0)
    members = [Member(FIRST_INDEX + i, i, 0, {}, METHOD) for i in range(len(aliases))]
    state: States = defaultdict(dict)
    bound = Plan(members, settings, count).bind(aliases, state)
    atomic.run(bound.changes)
    return replace(bound, changes=()), [own for alias in aliases if (own := state[alias])]
