"""Refuses a network that cannot fit, before minutes go into building it."""

from functools import cache

import torch

from dwindle.study.settings import Settings


def least_bytes(settings: Settings, batch: int) -> int:
    """A lower bound: the wide convolutions' weights and gradients, and their outputs for a batch in 16 bits."""
    # Each stage has half the side and twice the width of the one before.
    convolutions = 4 * (settings.depth - 2) // 6 - 2 if settings.depth else 0
    weights = settings.width**2 * 9 * (convolutions * (1 + 4 + 16) if convolutions else 2 + 4 + 8)
    outputs = max(1, convolutions) * batch * settings.width * (settings.image_size or 0) ** 2 * 7 // 4
    return 8 * weights + 3 * outputs


@cache
def require_room(size: int, device: torch.device) -> None:
    """Asks the allocator, which knows of any cap. Memory that is never written costs no time."""
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError:
        raise ValueError(
            f"this network needs over {size / 1e9:,.0f} GB of memory on the {device.type} device, which has less: "
            "lower depth, width, image_size or batch_size"
        ) from None
