"""What it takes to queue work on a GPU without ever waiting for it."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_captured: list[Any] = []


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_for_replay(*things: Any) -> None:
    """A CUDA graph goes on using the memory that it captured, and nothing tells when the graph is gone."""
    _captured.append(things)


def _host_words(count: int, device: torch.device) -> Tensor:
    return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


@cache
@torch.inference_mode(False)
def skip_flag(device: torch.device) -> tuple[Tensor, np.ndarray]:
    """A word of host memory that a kernel sets when it skips a step, as a tensor and as an array."""
    flag = _host_words(1, device)
    return flag, flag.numpy()


def has_skipped(device: torch.device) -> bool:
    """Whether the device has got to a skipped step since the last call."""
    flag = skip_flag(device)[1]
    if not flag[0]:
        return False
    flag[0] = 0
    return True


class Mirror:
    """Keeps a copy of some host arrays of 8-byte items on a device."""

    def __init__(self, arrays: list[np.ndarray], device: torch.device) -> None:
        self.arrays, self.device = arrays, device
        self.words = torch.empty(sum(array.size for array in arrays), dtype=torch.int64, device=device)
        self.parts = self.words.split([array.size for array in arrays])
        self.sent = b""
        self.spare: Tensor | None = None
        self.replayed = False

    def refresh(self) -> None:
        content, capturing = b"".join(array.tobytes() for array in self.arrays), is_capturing()
        self.replayed |= capturing  # A replay overwrites the copy, unseen.
        if content == self.sent and not self.replayed:
            return
        # Each upload has its own buffer, which torch does not reuse before the copy has run, however far ahead the
        # host is. The next one is made now, because a capture may forbid that.
        staged = _host_words(len(self.words), self.device) if self.spare is None else self.spare
        self.spare = None if capturing else _host_words(len(self.words), self.device)
        staged.numpy()[:] = np.frombuffer(content, np.int64)
        self.words.copy_(staged, non_blocking=True)
        self.sent = content
        if capturing:
            keep_for_replay(staged)
