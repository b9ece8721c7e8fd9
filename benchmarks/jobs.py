"""What is timed. A job has contenders, and each makes, from float32 parameters, the call that a user would make."""

import os
from functools import partial
from importlib import import_module

import torch
from torch.nn.utils import clip_grad_norm_

import dwindle


def stepping(make, dtype=torch.float32, **settings):
    """`make` is a class, or "module:Class" for a library that may not be installed."""

    def contender(params):
        cls = getattr(import_module(make.split(":")[0]), make.split(":")[1]) if isinstance(make, str) else make
        return cls(cast(params, dtype), **({"lr": 1e-3} | settings)).step

    return contender


def cast(params, dtype):
    for param in params:
        grad, param.grad = param.grad, None
        param.data = param.data.to(dtype)
        param.grad = grad.to(dtype)
    return params


def clipped(params):
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (clip_grad_norm_(params, 1.0), optimizer.step())


def master_copies(params, clip=False):
    masters = [param.detach().clone() for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer, grads = torch.optim.AdamW(masters, fused=True), [master.grad for master in masters]
    cast(params, torch.bfloat16)

    @torch.no_grad()
    def step():
        torch._foreach_copy_(grads, [param.grad for param in params])
        if clip:
            clip_grad_norm_(masters, 1.0)
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return step


def layerwise(cls, **settings):
    """One group for each tensor, with every rate rewritten before each step, as a scheduler does."""

    def contender(params):
        optimizer = cls([{"params": [p], "lr": 1e-3 * 0.999**i} for i, p in enumerate(params)], **settings)

        def step():
            for group in optimizer.param_groups:
                group["lr"] *= 0.9999
            optimizer.step()

        return step

    return contender


def tensor_path(params):
    optimizer = dwindle.AdamW(params)
    os.environ["DWINDLE_KERNEL"] = "tensor"
    optimizer.step()
    del os.environ["DWINDLE_KERNEL"]
    return optimizer.step


def compiled(params):
    optimizer = torch.optim.AdamW(params, lr=torch.tensor(1e-3))
    return torch.compile(lambda: optimizer.step())


def in_backward(params, ours):
    """The backward pass of a sum, with the steps inside it. torch's way is an optimizer and a hook for each tensor."""
    losses = []

    def forward():
        losses.append(torch.stack([param.sum() for param in params]).sum())

    for param in params:
        param.grad = None
        if not ours:
            own = torch.optim.AdamW([param], fused=True)
            param.register_post_accumulate_grad_hook(lambda p, own=own: (own.step(), setattr(p, "grad", None))[1])
    backward = dwindle.AdamW(params).step_in_backward if ours else torch.Tensor.backward
    forward()
    return lambda: backward(losses.pop()), lambda: losses or forward()


def modes(cls, fused=True, **settings):
    ways = {"torch default": {}, "torch foreach": {"foreach": True}} | (
        {"torch fused": {"fused": True}} if fused else {}
    )
    return {name: stepping(cls, **settings, **way) for name, way in ways.items()}


def moved(params, cls, **settings):
    """A step after a parameter's memory was replaced, as offloading does."""
    optimizer, smallest = cls(params, **settings), min(params, key=torch.numel)
    return optimizer.step, lambda: setattr(smallest, "data", smallest.data.clone())


BF16, MOMENTUM = torch.bfloat16, {"momentum": 0.9, "weight_decay": 1e-4}
JOBS = {
    "AdamW": {"dwindle": stepping(dwindle.AdamW), **modes(torch.optim.AdamW)},
    "AdamW, a group for each tensor": {
        "dwindle": layerwise(dwindle.AdamW),
        "torch fused": layerwise(torch.optim.AdamW, fused=True),
    },
    "AdamWR": {
        "dwindle": stepping(dwindle.AdamWR, first_cycle=50),
        "torch fused": stepping(torch.optim.AdamW, fused=True),
    },
    "SGD": {"dwindle": stepping(dwindle.SGD, **MOMENTUM), **modes(torch.optim.SGD, **MOMENTUM)},
    "SGDW": {"dwindle": stepping(dwindle.SGDW, **MOMENTUM), **modes(torch.optim.SGD, **MOMENTUM)},
    **{
        name: {
            "dwindle": stepping(getattr(dwindle, name)),
            **modes(getattr(torch.optim, name), fused=name == "Adagrad"),
        }
        for name in ("NAdam", "RAdam", "Adagrad", "RMSprop")
    },
    **{
        f"AdamW, {name}": {
            "dwindle": stepping(dwindle.AdamW, dtype, **ours),
            "torch fused": stepping(torch.optim.AdamW, dtype, fused=True, **theirs),
        }
        for name, dtype, ours, theirs in (
            ("amsgrad", torch.float32, {"amsgrad": True}, {"amsgrad": True}),
            ("cautious decay", torch.float32, {"cautious_decay": True}, {}),
            ("bfloat16 moments", torch.float32, {"moments": "bfloat16"}, {}),
            ("float64", torch.float64, {}, {}),
        )
    },
    "clip": {"dwindle": stepping(dwindle.AdamW, max_grad_norm=1.0), "torch clip + fused": clipped},
    "clip, compact": {
        "dwindle": stepping(dwindle.AdamW, max_grad_norm=1.0, moments="compact"),
        "torch clip + fused": clipped,
    },
    "bfloat16": {
        "dwindle": stepping(dwindle.AdamW, BF16),
        "torch master copies": master_copies,
        "torch plain bfloat16": stepping(torch.optim.AdamW, BF16, fused=True),
    },
    "bfloat16, clip": {
        "dwindle": stepping(dwindle.AdamW, BF16, max_grad_norm=1.0),
        "torch master copies": partial(master_copies, clip=True),
    },
    **{
        f"bfloat16, {name}": {
            "dwindle": stepping(dwindle.AdamW, BF16, **settings),
            "torch master copies": master_copies,
        }
        for name, settings in (
            ("compact", {"moments": "compact"}),
            *((f"{n} bits", {"weight_bits": n}) for n in (24, 32)),
        )
    },
    "float16": {"dwindle": stepping(dwindle.AdamW, torch.float16), "torch master copies": master_copies},
    "tensor path": {"dwindle": tensor_path, "torch per tensor": stepping(torch.optim.AdamW, foreach=False)},
    "step_in_backward": {"dwindle": partial(in_backward, ours=True), "torch hooks": partial(in_backward, ours=False)},
    "step after a move": {
        "dwindle": partial(moved, cls=dwindle.AdamW),
        "torch fused": partial(moved, cls=torch.optim.AdamW, fused=True),
    },
}

# Each of ours stands beside the libraries that keep about as many bytes of state.
PEER_JOBS = {
    "float32, 2 to 3 bytes of state": {
        "dwindle": stepping(dwindle.AdamW, moments="compact"),
        "torchao": stepping("torchao.optim:AdamW8bit"),
        "bitsandbytes": stepping("bitsandbytes.optim:AdamW8bit"),
    },
    "bfloat16, 4 bytes of state": {
        "dwindle": stepping(dwindle.AdamW, BF16),
        "torchao": stepping("torchao.optim:_AdamW", BF16, bf16_stochastic_round=True),
        "flashoptim": stepping("flashoptim:FlashAdamW", BF16),
    },
    "bfloat16, 6 bytes of state": {
        "dwindle": stepping(dwindle.AdamW, BF16, weight_bits=32),
        "torch-optimi": stepping("optimi:AdamW", BF16),
    },
    "AdamW, compiled": {"dwindle": stepping(dwindle.AdamW), "torch compiled": compiled},
}
