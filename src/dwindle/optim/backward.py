"""Steps each parameter during the backward pass, so that the gradients never all exist at once."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from dwindle import torch_compat
from dwindle.kernels.cuda.queued import is_capturing
from dwindle.kernels.fingerprints import address_of, extent, overlapping
from dwindle.optim import distributed
from dwindle.optim.options import Config

INSTEAD = ": use loss.backward() and optimizer.step()"
SMALLEST_SCALE = 128


def refuse_misuse(config: Config, loss: Tensor, trained: list[Tensor]) -> None:
    """Refuse, before anything moves, whatever needs all the gradients or would deliver one in parts."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise ValueError("step_in_backward takes the loss: a tensor of one element that requires grad")
    if config.max_grad_norm:
        raise RuntimeError(f"max_grad_norm needs every gradient before the first parameter moves{INSTEAD}")
    if is_capturing():
        raise RuntimeError(f"a CUDA graph cannot capture step_in_backward{INSTEAD}")
    if distributed.process_count():
        raise RuntimeError(f"under torch.distributed, DDP or FSDP averages each gradient after it arrives{INSTEAD}")
    for node in _graph(loss):
        kind = type(node).__name__
        if kind == "CheckpointFunctionBackward":
            raise RuntimeError("reentrant checkpointing can deliver a gradient in parts: pass use_reentrant=False")
        if kind == "MulBackward0" and _is_loss_scale(torch_compat.constant_factor(node)):
            raise RuntimeError(f"a GradScaler must see every gradient before the first parameter moves{INSTEAD}")
    with torch_compat.plain_tensors():  # This is no read of a table's values.
        parts = list(map(distributed.local, trained))
    if overlapping(*(np.array([*map(measure, parts)], np.int64) for measure in (address_of, extent))).size:
        raise RuntimeError(f"two parameters share memory, so one would move while the other is still needed{INSTEAD}")


def _is_loss_scale(factor: Tensor | None) -> bool:
    """Nothing marks a scaled loss but its factor: one float32 that is a large power of two."""
    if factor is None or factor.dim() or factor.requires_grad or factor.dtype != torch.float32:
        return False
    return (value := factor.item()) >= SMALLEST_SCALE and math.frexp(value)[0] == 0.5


def _graph(loss: Tensor) -> Iterator[Node]:
    waiting, seen = [loss.grad_fn], {None, loss.grad_fn}
    while waiting and (node := waiting.pop()):
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                waiting.append(child)


def run(loss: Tensor, trained: dict[int, Tensor], step: Callable[[int, Tensor], None]) -> None:
    """The backward pass, with a call of `step` for each parameter as soon as its gradient is whole."""
    hooks = [p.register_post_accumulate_grad_hook(partial(step, i)) for i, p in trained.items() if p.requires_grad]
    try:
        loss.backward()
    finally:
        for hook in hooks:
            hook.remove()
    for index, param in trained.items():
        if param.grad is not None:  # From an earlier backward pass alone.
            step(index, param)
