"""Muon, with AdamW inside for the parameters that it does not suit."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dwindle import checks, rules
from dwindle.optim.matrices import ADJUSTMENTS, MuonRule
from dwindle.optim.optimizer import Optimizer
from dwindle.optim.options import Options
from dwindle.optim.spec import Algorithm, Group
from dwindle.units import Default

ADAM_EPS = 1e-8
COEFFICIENTS = (3.4445, -4.775, 2.0315)
MUON_DECAY = Default.MUON


def _rule(group: Group) -> rules.Rule:
    if isinstance(use_muon := group.get("use_muon", True), str):
        raise TypeError(f"use_muon is the text {use_muon!r}: use True or False")
    if not use_muon:
        return rules.Adam()
    coefficients, adjustment = group.get("ns_coefficients"), group.get("adjust_lr_fn") or "original"
    if not isinstance(coefficients, Sequence) or len(coefficients) != 3:
        raise ValueError(f"ns_coefficients must be three numbers, not {coefficients!r}")
    if adjustment not in ADJUSTMENTS:
        raise ValueError(f"adjust_lr_fn is {adjustment!r}: use one of {', '.join(map(repr, ADJUSTMENTS))}")
    a, b, c = (checks.number("ns_coefficients", x, low=-1e3, high=1e3) for x in coefficients)
    steps = checks.whole("ns_steps", checks.number("ns_steps", group.get("ns_steps"), high=99))
    eps = checks.number("eps", group.get("eps"))
    return MuonRule(bool(group["nesterov"]), (a, b, c), steps, eps, adjustment, bool(group.get("stacked")))


class _Unchecked(torch.optim.Muon):
    """torch's constructor refuses whatever is not a matrix."""

    def __init__(self, params: ParamsT, **defaults: object) -> None:
        torch.optim.Optimizer.__init__(self, params, defaults)


class Muon(Optimizer, _Unchecked):
    """`torch.optim.Muon` (Jordan et al., 2024), with the keywords of `Options`.

        m ← β·m + (1 − β)·g
        θ ← θ − η·(α·k·orthogonalize((1 − β)·g + β·m) + λ·θ),   where `adjust_lr_fn` gives k for the shape

    A group with `use_muon=False` takes AdamW, with its own `betas` and `eps`. `muon_groups` makes such groups.
    A tensor of more than two dimensions is one matrix with a row for each first index, or with `stacked=True` in its
    group, a matrix for each first index.

    The default is torch's `weight_decay=0.1`, and the decay uses the unadjusted rate. The iteration runs in bfloat16
    where the device is fast in it, and otherwise in float32, on the smaller Gram matrix if that is cheaper. Matrices of
    one shape go together, in scratch memory that does not grow with the number of layers. On several ranks, plain
    tensors count as copies if their first gradients are equal everywhere, for which the first step waits up to 5 s.

    Examples:
        >>> theta = torch.ones(1, 1, requires_grad=True)
        >>> optimizer = dwindle.Muon([theta], lr=0.125, decay=0.25)
        >>> (0 * theta).sum().backward()
        >>> optimizer.step()
        >>> theta.item()
        0.75
    """

    algorithm = Algorithm(_rule, decouples=True)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: Default | float = MUON_DECAY,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        **options: Unpack[Options],
    ) -> None:
        self.betas = betas
        super().__init__(
            params, options, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov,
            ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn,
        )  # fmt: skip

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group |= {"betas": self.betas, "eps": ADAM_EPS} | param_group
        elif isinstance(param_group, dict) and not isinstance(params := param_group.get("params", ()), set):
            param_group["params"] = [params] if isinstance(params, Tensor) else list(params)
            for i, item in enumerate(param_group["params"]):
                name, param = item if isinstance(item, tuple) else (i, item)
                if isinstance(param, Tensor):
                    MuonRule.check(param, f"parameter {name!r} of group {len(self.param_groups)}")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"betas": self.betas}
