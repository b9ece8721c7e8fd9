"""What it takes to queue work on a GPU without ever waiting for it."""

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels.table import Settings

_kept: list[object] = []


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_for_replay(*things: object) -> None:
    """A CUDA graph goes on using the memory that it captured, and nothing tells when the graph is gone."""
    _kept.append(things)


def _host_words(count: int, device: torch.device) -> Tensor:
    return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def skip_flag(settings: Settings, device: torch.device) -> Tensor:
    """A word of host memory that an optimizer's kernels set when they skip a step."""
    if settings.skipped is None:
        settings.skipped = _host_words(1, device)
        _kept.append(settings.skipped)  # A queued kernel may write to it after the optimizer is gone.
    return settings.skipped


def has_skipped(settings: Settings) -> bool:
    """Whether the device has got to a skipped step since the last call."""
    if settings.skipped is None or not settings.skipped.item():
        return False
    settings.skipped.zero_()
    return True


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    staged = _host_words(array.size, device)
    staged.numpy()[:] = array.ravel()
    return staged.to(device, non_blocking=True)


class Mirror:
    """Keeps a copy of some host arrays of 8-byte items on a device."""

    def __init__(self, arrays: list[np.ndarray], device: torch.device) -> None:
        self.arrays, self.device = arrays, device
        self.words = torch.empty(sum(array.size for array in arrays), dtype=torch.int64, device=device)
        self.parts = self.words.split([array.size for array in arrays])
        self.sent = b""
        self.spare: Tensor | None = None
        self.replayed = False

    def refresh(self, again: bool = False) -> None:
        """`again` tells that this step has refreshed it already."""
        content, capturing = b"".join(array.tobytes() for array in self.arrays), is_capturing()
        self.replayed |= capturing  # A replay overwrites the copy, unseen.
        if content == self.sent and (again or not self.replayed):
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
