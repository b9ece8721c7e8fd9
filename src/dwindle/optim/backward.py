"""Steps each parameter during the backward pass, so that the gradients never all exist at once."""

import gc
import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels.fingerprints import address_of, extent, overlapping
from dwindle.kernels.queued import is_capturing
from dwindle.optim import shards
from dwindle.optim.kinds import checked_layout

if TYPE_CHECKING:
    from dwindle.optim.base import Optimizer

INSTEAD = ": use loss.backward() and optimizer.step()"
_scalers: "WeakSet[Any]" = WeakSet()
_census = (0, 0)


def refuse_misuse(optimizer: "Optimizer", loss: Tensor) -> None:
    """Refuse, before anything moves, whatever needs all the gradients or would deliver one in parts."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise ValueError("step_in_backward takes the loss: a tensor of one element that requires grad")
    if optimizer._config.max_grad_norm:
        raise RuntimeError(f"max_grad_norm needs every gradient before the first parameter moves{INSTEAD}")
    if is_capturing():
        raise RuntimeError(f"a CUDA graph cannot capture step_in_backward{INSTEAD}")
    if shards.process_count():
        raise RuntimeError(f"under torch.distributed, DDP or FSDP averages each gradient after it arrives{INSTEAD}")
    factors = []
    for node in _graph(loss):
        kind = type(node).__name__
        if kind == "CheckpointFunctionBackward":
            raise RuntimeError("reentrant checkpointing can deliver a gradient in parts: pass use_reentrant=False")
        if kind == "MulBackward0" and math.prod(node._input_metadata[0].shape) == 1:
            factor = node._saved_other
            if factor is not None and not factor.requires_grad and factor.dtype == torch.float32:
                factors.append(factor)
    if factors:  # Nothing marks a scaled loss but its factor.
        scales = {scale.data_ptr() for x in _live_scalers() if (scale := getattr(x, "_scale", None)) is not None}
        if any(factor.data_ptr() in scales for factor in factors):
            raise RuntimeError(f"a GradScaler must see every gradient before the first parameter moves{INSTEAD}")


def _live_scalers() -> "WeakSet[Any]":
    """Searching the heap is slow. Every instance refers to its class, so the count of those shows when to."""
    global _census
    kinds = [torch.amp.GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    references = sum(map(sys.getrefcount, kinds))
    if _census != (references, len(_scalers)):
        _scalers.update(x for x in gc.get_objects() if type(x) in kinds)
        _census = references, len(_scalers)
    return _scalers


def _graph(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], {None, loss.grad_fn}
    while waiting and (node := waiting.pop()):
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                waiting.append(child)


def step_during(optimizer: "Optimizer", loss: Tensor) -> None:
    stepper, state, groups = optimizer._ready(), optimizer.state, optimizer.param_groups
    with stepper.lock:
        params = stepper.read_groups(optimizer)
        trained = [(place, p) for place, p in enumerate(params) if p.requires_grad or p.grad is not None]
        for place, param in trained:
            plan = stepper.plans.get(place)
            if not (plan and plan.bind([param], state)):
                checked_layout(param, stepper.members[place], state)
        parts = [shards.local(param) for _, param in trained]
        if overlapping(*(np.array([*map(measure, parts)], np.int64) for measure in (address_of, extent))).size:
            raise RuntimeError(
                f"two parameters share memory, so one would move while the other is still needed{INSTEAD}"
            )
        if optimizer.schedule is not None:
            stepper.clock.read(groups, None)
        idle = stepper.reader.all_rates_are_zero()

        def step_one(place: int, param: Tensor) -> None:
            nonlocal idle
            plan, tensors, moving = stepper.bind(place, [param], state)
            idle = idle and not plan.squares(tensors)
            stepper.move(plan, tensors, moving)
            param.grad = None

        hooks = [
            p.register_post_accumulate_grad_hook(partial(step_one, place)) for place, p in trained if p.requires_grad
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        for place, param in trained:
            if param.grad is not None:  # From an earlier backward pass alone.
                step_one(place, param)
        if optimizer.schedule is not None and not idle:
            stepper.clock.advance(groups)
