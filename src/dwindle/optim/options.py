"""The keywords that every optimizer adds to torch's."""

import math
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, Literal, TypedDict

from torch.distributed import ProcessGroup

from dwindle import checks, schedules, units
from dwindle.units import Default

NO_DECAY = Default.UNSET


class CommonOptions(TypedDict, total=False):
    """The keywords that every optimizer adds to torch's. Give the decay by `weight_decay` or one of the first four.

    - Two units are an error, unless one is `weight_decay=0`, and so is a λ above 1.
    - A group's own decay replaces the constructor's, whatever the unit. If that leaves one of these four in the
      constructor with no parameter, the error gives the equal `weight_decay`.
    - A group's λ above 0.1 is refused as a likely clash with a key of your own, unless the constructor uses that unit.
      If the constructor has only torch's arguments, group keys such as `base_lr` and `schedule` are yours.
    - Each unit becomes `group["weight_decay"]`, which you may rewrite between steps. A unit's keyword that you write
      into a group is converted at the next step, and set to None.
    - A group may have its own value of every keyword but `schedule`, `total_steps`, `max_grad_norm` and `norm_group`.

    Examples:
        >>> groups = [{"params": model.weight}, {"params": model.bias, "weight_decay": 0}]
        >>> [row["timescale"] for row in dwindle.AdamW(groups, timescale=1000).describe()]
        [1000.0, inf]
    """

    decay: float | None
    """The paper's λ: a step removes η·λ of a weight, whatever `lr` is.

    The arithmetic is float32, except for float64 weights. So a weight with no update at all loses a shrink under about
    3e-8, and at 1e-7 a weight of 1 shrinks 19% too fast. While gradients move it, its decay is right on average.

    Examples:
        >>> dwindle.AdamW(model.parameters(), lr=0.5, decay=0.125).describe()[0]["weight_decay"]
        0.25
    """

    normalized_decay: float | None
    """The paper's λ_norm: λ = λ_norm/√S, for the S steps of the current cycle of `schedule`, or `total_steps`.

    Examples:
        >>> optimizer = dwindle.AdamW(model.parameters(), normalized_decay=0.05, schedule=dwindle.cosine(100))
        >>> round(optimizer.describe()[0]["decay"], 6)
        0.005
    """

    timescale: float | None
    """The steps in which an idle weight falls to 1/e: λ = 1/timescale.

    Examples:
        >>> dwindle.AdamW(model.parameters(), timescale=1000).describe()[0]["decay"]
        0.001
    """

    l2: float | None
    """The coupled form: l2·θ joins the gradient.

    Examples:
        >>> dwindle.AdamW(model.parameters(), l2=0.01).describe()[0]["kind"]
        'l2'
    """

    base_lr: float | None
    """The paper's α, the rate at which η is 1. By default it is each group's `lr` at construction.

    Give it if you construct at a rate of 0, or if a scheduler takes the rate far above `lr`. Above η = 1.5 there is one
    warning.

    Examples:
        >>> dwindle.AdamW(model.parameters(), lr=0.25, base_lr=0.5, decay=0.125).describe()[0]["shrink"]
        0.0625
    """

    corrected_decay: bool
    """Multiplies a decoupled shrink by η once more (AdamC; Defazio, 2025).

    Examples:
        >>> optimizer = dwindle.AdamW(model.parameters(), lr=0.25, base_lr=0.5, decay=0.125, corrected_decay=True)
        >>> optimizer.describe()[0]["shrink"]
        0.03125
    """

    cautious_decay: bool
    """Applies a decoupled shrink only where the update also moves the weight towards 0 (Chen et al., 2025).

    Examples:
        >>> theta = torch.ones(2, requires_grad=True)
        >>> theta.grad = torch.tensor([1.0, -1.0])
        >>> dwindle.SGDW([theta], lr=0.125, decay=0.25, cautious_decay=True).step()
        >>> theta.tolist()
        [0.625, 1.125]
    """

    moments: Literal["float32", "bfloat16", "compact"] | None
    """How the state is stored: by default in bfloat16 for 16-bit weights, and otherwise in the weights' dtype.

    Each tensor has its parameter's shape, with no scales shared by blocks, so it shards as the parameter does. Under
    "float32" and "bfloat16" the keys are torch's. Under "compact":

    - A second moment is an int16 under its key plus `_code`: a float32 without its sign and its low 15 bits.
    - Adam's first moment is the int8 `exp_avg_code`: a sign, and 7 bits on a grid scaled by √v, even near zero and
      geometric above. It cannot be read without `exp_avg_sq_code`.
    - A `momentum_buffer` is bfloat16. So only Adam's family is smaller than under "bfloat16".
    - The byte holds |m|/√v up to 15, and betas that can exceed that are an error, also from a scheduler. With β₁ = 0.9,
      β₂ may be from 0.811 to 0.9997. With β₂ = 0.999, β₁ may be from 0.64 to 0.999.

    Complex parameters ignore this keyword. Centered `RMSprop` keeps its two averages in float32, since it subtracts one
    from its near equal.

    Examples:
        >>> optimizer = dwindle.AdamW(model.parameters(), moments="compact")
        >>> optimizer.step_in_backward(model(inputs).sum())
        >>> optimizer.state[model.weight]["exp_avg_code"].dtype
        torch.int8
    """

    weight_bits: Literal[16, 24, 32] | None
    """The bits kept of a 16-bit weight, the model's 16 included. The default is 16, and wider weights ignore it.

    The state's `weight_extra`, int8 at 24 and int16 at 32, is the signed distance from the model's weight to the full
    one, in 256ths or 65,536ths of the last place. The model sees the nearest 16-bit value, and at a tie the one further
    from zero. At 32, bfloat16 equals a float32 master copy. float16 does from 2⁻¹⁷ up, is cut to a multiple of 2⁻⁴⁰
    below that, and gains no range. At 16 and 24 the last bit is rounded stochastically.

    The noise is a hash of a count of steps, the parameter's index and the element's index. It never touches torch's
    generator, so runs repeat and replicas stay equal. The count is an attribute of the parameter, and goes on under a
    new optimizer.

    Examples:
        >>> optimizer = dwindle.AdamW(model.bfloat16().parameters(), weight_bits=24)
        >>> optimizer.step_in_backward(model(inputs.bfloat16()).sum())
        >>> optimizer.state[model.weight]["weight_extra"].dtype
        torch.int8
    """

    max_grad_norm: float | None
    """Clips the 2-norm of all gradients inside the step. They are never written, so `p.grad` stays unclipped.

    If the norm is NaN or infinite, the step is skipped with a warning, and no weight, moment, count or clock changes.
    `float("inf")` measures the norm and skips such steps, but never clips. 0 is an error.

    Examples:
        >>> theta = torch.zeros(1, requires_grad=True)
        >>> theta.grad = torch.tensor([100.0])
        >>> dwindle.SGD([theta], lr=0.5, max_grad_norm=1.0).step()
        >>> round(theta.item(), 4)
        -0.5
    """

    norm_group: ProcessGroup | None
    """For `max_grad_norm`, the ranks that each hold a part of the model as plain tensors.

    Leave it out for DDP and for DTensors, which say how they are spread. A wrong value is an error by the first step
    under DDP and torch's own engines. Elsewhere each rank posts its first norm to the process group's store, and a
    neighbour's that differs gives a warning within a few steps. Under FSDP1 or pipelining the first step waits up to 5
    seconds for it, and a stage with its neighbour's shapes gets only the warning.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> optimizer = dwindle.AdamW(model.parameters(), max_grad_norm=1.0, norm_group=dist.group.WORLD)
        >>> dist.destroy_process_group()
    """


class Options(CommonOptions, total=False):
    """`CommonOptions`, and the two keywords that the classes with restarts set for themselves.

    Examples:
        >>> optimizer = dwindle.SGDW(model.parameters(), decay=1e-4, schedule=dwindle.linear(1000), moments="bfloat16")
    """

    schedule: Callable[[int], float] | None
    """Any function from the step, counted from 0, to η. It multiplies `group["lr"]`, and never writes it.

    The position is `group["clock"]`. It does not count a skipped step, or one in which every rate and every gradient is
    zero. There is one warning if something else lowers `lr` too, and one if training goes on past the schedule's end.

    Examples:
        >>> dwindle.AdamW(model.parameters(), lr=0.5, schedule=lambda step: 0.5 / (1 + step)).describe()[0]["lr"]
        0.25
    """

    total_steps: int | None
    """The run's length, for `normalized_decay` where `schedule` does not give one.

    Examples:
        >>> optimizer = dwindle.AdamW(model.parameters(), normalized_decay=0.05, total_steps=100)
        >>> round(optimizer.describe()[0]["decay"], 6)
        0.005
    """


OURS = tuple(Options.__annotations__)
SHARED_WITH_TORCH = ("weight_decay", "capturable")
WHOLE_OPTIMIZER = ("schedule", "total_steps", "max_grad_norm", "norm_group")  # A group cannot have its own.


class Config:
    """A constructor's `Options`, checked. Each is an attribute, which is None if it was not given."""

    schedule: Callable[[int], float] | None
    total_steps: int | None
    max_grad_norm: float | None
    norm_group: ProcessGroup | None
    capturable: bool | None

    def __init__(self, owner: str, options: Mapping[str, object], arguments: Mapping[str, object]) -> None:
        known = (*OURS, *SHARED_WITH_TORCH)
        for key in options.keys() - set(known):
            guesses = get_close_matches(key.lower(), [*known, *arguments], n=1)
            hint = f": did you mean {guesses[0]!r}?" if guesses else ""
            raise TypeError(f"{owner} got an unexpected keyword argument {key!r}{hint}")
        vars(self).update({key: options.get(key, arguments.get(key)) for key in known})
        if self.schedule is not None and not callable(self.schedule):
            raise TypeError(f"schedule is {self.schedule!r}: give a function of the step, such as dwindle.cosine(1000)")
        if self.max_grad_norm == 0:
            raise ValueError("max_grad_norm is 0, which would erase every gradient: use None for no clipping")
        if self.max_grad_norm not in (None, math.inf):
            self.max_grad_norm = checks.number("max_grad_norm", self.max_grad_norm)
        if self.total_steps is not None:
            self.total_steps = schedules.checked_total(self.total_steps, self.schedule)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    @property
    def inherited_decay(self) -> units.Decay | None:
        return units.given(vars(self))

    @property
    def reserved(self) -> tuple[str, ...]:
        """The keys that a group may only repeat. A program written for torch may have its own of these names."""
        return WHOLE_OPTIMIZER if any(self[key] for key in OURS) else ()

    def cycle(self, clock: int) -> tuple[int, int] | None:
        return schedules.cycle_at(self.schedule, clock)

    def cycle_steps(self, clock: int) -> int | None:
        cycle = self.cycle(clock)
        return cycle[1] - cycle[0] if cycle else self.total_steps


def with_restarts(options: Mapping[str, object], schedule: schedules.Restarts) -> dict[str, Any]:
    """The options of AdamW or SGDW that make it AdamWR or SGDWR."""
    if "schedule" in options:
        raise TypeError("this class makes its own schedule from first_cycle=: for another, use AdamW or SGDW")
    default = {"normalized_decay": Default.PAPER} if options.get("normalized_decay") is None else {}
    return {**options, **default, "schedule": schedule}
