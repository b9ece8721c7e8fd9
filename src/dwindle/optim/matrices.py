"""Muon's step: a usual kernel for the momentum, the iteration, and a usual kernel for the decay and the rounding."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dwindle import rules
from dwindle.formats import FLOATS
from dwindle.kernels import choice
from dwindle.kernels.element import GROUP_COLUMNS, Variant
from dwindle.kernels.newton_schulz import Coefficients, orthogonalize
from dwindle.kernels.table import Action, Kernel, Number, Operands, Settings
from dwindle.kernels.tensor.kernel import TensorKernel
from dwindle.ops import Ops, Value
from dwindle.optim import distributed, sharing
from dwindle.optim.state import is_dense
from dwindle.rules import Numbers, Slot, State

ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
CHUNK = {"cpu": 1 << 18}  # Elements that are iterated together. They stay in the cache.
DEVICE_CHUNK = 1 << 25
DECAY = GROUP_COLUMNS.index("weight_decay")


@dataclass(frozen=True)
class MuonRule(rules.Rule):
    nesterov: bool
    coefficients: Coefficients
    steps: int
    eps: float
    adjustment: str
    stacked: bool
    settings = ("momentum",)
    scalars: ClassVar[dict[str, float]] = {}
    elementwise = False

    @property
    def slots(self) -> dict[str, Slot]:
        return {"momentum_buffer": Slot.SIGNED}

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        """The direction, before it is orthogonalized."""
        m = state["momentum_buffer"] = s.momentum * state["momentum_buffer"] + (1 - s.momentum) * g
        return (1 - s.momentum) * g + s.momentum * m if self.nesterov else m

    def around(self, kernel: type[Kernel], params: list[Tensor]) -> Callable[..., Kernel]:
        for param in params:
            self.check(param, "a parameter")
        return partial(MatrixKernel, self, kernel, params)

    @staticmethod
    def check(param: Tensor, name: str) -> None:
        if param.dim() < 2 or param.is_complex():
            raise ValueError(
                f"{name} is {param.dtype} of shape {tuple(param.shape)}, and Muon steps real matrices: build the "
                "groups with dwindle.muon_groups(model), or put it in a group with use_muon=False. DeepSpeed and FSDP1 "
                "flatten matrices, so shard with fully_shard"
            )

    def matrix_shape(self, shape: torch.Size) -> tuple[int, int]:
        return (shape[-2], shape[-1]) if self.stacked else (shape[0], shape[1:].numel())


@dataclass(frozen=True)
class _Keeping(rules.Rule):
    """Leaves the weights as they are, and writes the step of the rule `of` to one more slot."""

    of: MuonRule
    settings = MuonRule.settings

    @property
    def slots(self) -> dict[str, Slot]:
        return self.of.slots | {"direction": Slot.EXACT}

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        state["direction"] = self.of.update(op, g, state, s)
        return 0.0


class _Chunk(NamedTuple):
    """Parameters of one form. `stack` holds their directions, each laid out as its parameter is."""

    model: Tensor  # One of them.
    stack: Tensor
    before: Kernel
    after: Kernel


class MatrixKernel:
    queued = native = False

    @torch.inference_mode(False)
    def __init__(
        self, rule: MuonRule, kind: type[Kernel], params: list[Tensor],
        variant: Variant, device: torch.device, operands: Operands, addresses: np.ndarray, settings: Settings,
    ) -> None:  # fmt: skip
        self.rule, self.settings, self.decoupled = rule, settings, variant.method.decoupled
        self.whole = cache(partial(kind, variant, device, operands, addresses, settings))  # Only for the norm.
        self.sharing = sharing.of(settings)
        self.stages = [Settings(len(settings.table) - 1, len(GROUP_COLUMNS) + 2) for _ in range(2)]
        self.grads, self.given, count = operands.grad.tolist(), addresses, len(params)
        first, second = _stages(rule, variant)

        parts = [distributed.local(param) for param in params]
        groups = _chunks(params, parts, CHUNK.get(device.type, DEVICE_CHUNK))
        size = max(len(rows) * parts[rows[0]].numel() for rows in groups)
        scratch = torch.empty(size, dtype=getattr(torch, variant.precision), device=device)
        stacks = [_stack_like(scratch, parts[rows[0]], len(rows)) for rows in groups]
        directions = dict(zip(chain(*groups), chain(*stacks), strict=True))
        # The second kernel gets copies of the scalars, since the first advances them.
        self.scalars = operands.scalars[:, : len(second.scalars)].ravel().tolist()
        dtype = getattr(torch, variant.scalar_dtype)
        self.copies = torch.zeros(len(self.scalars), dtype=dtype, device=device if kind.queued else "cpu")

        self.extra = [*(directions[i] for i in range(count)), *self.copies]  # They follow the step's tensors.
        self.addresses = np.concatenate([addresses, [tensor.data_ptr() for tensor in self.extra]])
        own, copies = np.split(np.arange(len(addresses), len(self.addresses)), [count])
        before = operands._replace(arrays=np.column_stack([operands.arrays, own]))
        weights = operands.arrays[:, : len(variant.weights.dtypes)]
        after = operands._replace(grad=own, arrays=weights, scalars=copies.reshape(count, -1))

        def build(stage: Variant, all_rows: Operands, rows: list[int], numbers: Settings) -> Kernel:
            kernel = kind if issubclass(kind, TensorKernel) else choice.kernel_for(stage, device, choice.forced())
            return kernel(stage, device, Operands._make(column[rows] for column in all_rows), self.addresses, numbers)

        self.chunks = [
            _Chunk(
                params[rows[0]],
                stack,
                build(first, before, rows, self.stages[0]),
                build(second, after, rows, self.stages[1]),
            )
            for rows, stack in zip(groups, stacks, strict=True)
        ]

    def squares(self, tensors: Sequence[Tensor]) -> Number:
        return self.whole().squares(tensors)

    def prepare(self, tensors: Sequence[Tensor]) -> Action:
        self.settings.wait()
        self.addresses[: len(self.given)] = self.given
        for stage, decoupled in zip(self.stages, (False, True), strict=True):
            stage.table[:, : len(GROUP_COLUMNS) + 1] = self.settings.table[:, : len(GROUP_COLUMNS) + 1]
            if decoupled != self.decoupled:  # L2 joins the gradient in the first, and decay acts in the second.
                stage.table[1:, DECAY] = 0
        if not distributed.is_distributed(self.chunks[0].model):
            self.sharing.look_for_replicas([tensors[at] for at in self.grads])
        return partial(self._step, [*tensors, *self.extra])

    @torch.no_grad()
    def _step(self, tensors: list[Tensor]) -> None:
        torch.stack([tensors[at] for at in self.scalars], out=self.copies)
        for model, stack, before, after in self.chunks:
            before.prepare(tensors)()
            if model.numel():
                self.sharing.apply(self._orthogonalize, model, stack, self.rule.matrix_shape(model.shape))
            after.prepare(tensors)()

    def _orthogonalize(self, matrices: Tensor) -> Tensor:
        rule, size = self.rule, ADJUSTMENTS[self.rule.adjustment](*matrices.shape[1:])
        # In 16 bits, the iteration on the Gram matrix diverges.
        with nullcontext() if matrices.is_meta else torch.autocast(matrices.device.type, enabled=False):
            return orthogonalize(matrices, rule.coefficients, rule.steps, rule.eps).mul_(size)


def _stages(rule: MuonRule, variant: Variant) -> tuple[Variant, Variant]:
    """The first writes the direction, and the second takes it for a gradient."""
    wide, method = FLOATS[variant.precision], variant.method
    first = method._replace(rule=_Keeping(rule), decoupled=False)
    second = method._replace(rule=rules.SGD(), decoupled=True, maximize=False, clipped=False)
    return replace(variant, method=first, moments=(*variant.moments, wide)), replace(
        variant, method=second, grad=wide, moments=()
    )


def _chunks(params: list[Tensor], parts: list[Tensor], limit: int) -> list[list[int]]:
    """The positions of the parameters that are iterated together. Every rank must arrive at the same."""
    forms, ranks = defaultdict(list), max(1, distributed.process_count())
    for i, (param, part) in enumerate(zip(params, parts, strict=True)):
        forms[param.shape, getattr(param, "placements", None), param.stride(), is_dense(part)].append(i)
    sizes = {form: ranks * max(1, limit // max(1, form[0].numel())) for form in forms}
    return [rows[i : i + sizes[form]] for form, rows in forms.items() for i in range(0, len(rows), sizes[form])]


def _stack_like(scratch: Tensor, part: Tensor, count: int) -> Tensor:
    if not is_dense(part):
        return scratch[: count * part.numel()].view(count, *part.shape)
    return scratch.as_strided((count, *part.shape), (part.numel(), *part.stride()))
