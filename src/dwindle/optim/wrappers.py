"""What hosts wrap around an optimizer, and around a model's parameter names."""

import re

from torch.optim import Optimizer

# Where Accelerate and Lightning, torch's ZeRO, and timm's Lookahead keep the optimizer that takes the steps.
_INNER = ("optimizer", "optim", "_base_optimizer")
# What torch.compile, DDP, activation checkpointing and FSDP insert into a name.
_PREFIXES = re.compile(r"(?<![^.])(_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The innermost optimizer. Under ZeRO, it holds only this rank's parameters."""
    for name in _INNER:
        if isinstance(inner := getattr(optimizer, name, None), Optimizer) and inner is not optimizer:
            return unwrapped(inner)
    return optimizer


def plain_name(name: str) -> str:
    """A parameter's name as it was before the model, or a part of it, was wrapped."""
    return _PREFIXES.sub("", name)
