"""The algorithms, schedules and storage formats in plain float64. It shares no code with dwindle.

A rule takes the gradient, the moments `s` (zero at first), the step `t` from 1 and the rate η·α. It returns what
the step subtracts apart from the decay. The names of the moments and settings are torch's.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

UNITS = ("weight_decay", "decay", "normalized_decay", "timescale", "l2")


def sgdw(g, s, t, lr, momentum=0.9, **_):
    """Algorithm 1 of Loshchilov and Hutter."""
    s["momentum_buffer"] = momentum * s["momentum_buffer"] + lr * g
    return s["momentum_buffer"]


def adam(g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, amsgrad=False, **_):
    """Algorithm 2."""
    m, v = _adam_moments(g, s, betas)
    if amsgrad:
        v = s["max_exp_avg_sq"] = v.clamp(min=s["max_exp_avg_sq"])
    m_hat, v_hat = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
    return lr * m_hat / (v_hat.sqrt() + eps)


def _adam_moments(g, s, betas):
    s["exp_avg"] = betas[0] * s["exp_avg"] + (1 - betas[0]) * g
    s["exp_avg_sq"] = betas[1] * s["exp_avg_sq"] + (1 - betas[1]) * g**2
    return s["exp_avg"], s["exp_avg_sq"]


def sgd(g, s, t, lr, momentum=0, dampening=0, nesterov=False, **_):
    if not momentum:
        return lr * g
    s["momentum_buffer"] = momentum * s["momentum_buffer"] + (1 - dampening) * g if "momentum_buffer" in s else g
    return lr * (g + momentum * s["momentum_buffer"] if nesterov else s["momentum_buffer"])


def nadam(g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, momentum_decay=4e-3, **_):
    m, v = _adam_moments(g, s, betas)
    mu, mu_next = (betas[0] * (1 - 0.96 ** (i * momentum_decay) / 2) for i in (t, t + 1))
    product = s["mu_product"] = float(np.float32(s.get("mu_product", 1)) * np.float32(mu))  # torch keeps a float32.
    m_hat = mu_next * m / (1 - product * mu_next) + (1 - mu) * g / (1 - product)
    return lr * m_hat / ((v / (1 - betas[1] ** t)).sqrt() + eps)


def radam(g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, **_):
    m, v = _adam_moments(g, s, betas)
    m_hat, limit = m / (1 - betas[0] ** t), 2 / (1 - betas[1]) - 1
    rho = limit - 2 * t * betas[1] ** t / (1 - betas[1] ** t)
    if rho <= 5:
        return lr * m_hat
    r = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return lr * m_hat * r * math.sqrt(1 - betas[1] ** t) / (v.sqrt() + eps)


def adagrad(g, s, t, lr, lr_decay=0, initial_accumulator_value=0, eps=1e-10, **_):
    s["sum"] = s.get("sum", initial_accumulator_value) + g**2
    return lr / (1 + (t - 1) * lr_decay) * g / (s["sum"].sqrt() + eps)


def rmsprop(g, s, t, lr, alpha=0.99, eps=1e-8, momentum=0, centered=False, **_):
    v = s["square_avg"] = alpha * s["square_avg"] + (1 - alpha) * g**2
    if centered:
        s["grad_avg"] = alpha * s["grad_avg"] + (1 - alpha) * g
        v = v - s["grad_avg"] ** 2
    direction = g / (v.sqrt() + eps)
    if momentum:
        direction = s["momentum_buffer"] = momentum * s["momentum_buffer"] + direction
    return lr * direction


def newton_schulz(x, coefficients=(3.4445, -4.775, 2.0315), steps=5, eps=1e-7):
    """The iteration acts on each singular value alone."""
    u, values, vh = torch.linalg.svd(x / x.norm().clamp(min=eps), full_matrices=False)
    for _ in range(steps):
        values = sum(c * values ** (2 * i + 1) for i, c in enumerate(coefficients))
    return u * values @ vh


def muon(g, s, t, lr, momentum=0.95, nesterov=True, adjust_lr_fn=None, stacked=False, use_muon=True, **rest):
    if not use_muon:
        return adam(g, s, t, lr, **rest)
    m = s["momentum_buffer"] = momentum * s["momentum_buffer"] + (1 - momentum) * g
    direction = (1 - momentum) * g + momentum * m if nesterov else m
    matrices = direction if stacked else direction.flatten(1)[None]
    rows, columns = matrices.shape[1:]
    size = 0.2 * math.sqrt(max(rows, columns)) if adjust_lr_fn else math.sqrt(max(1, rows / columns))
    return lr * size * torch.stack([newton_schulz(x) for x in matrices]).view(g.shape)


class Schedule(NamedTuple):
    eta: Callable[[int], float]
    cycle_length: Callable[[int], int | None]


def cosine(steps, floor=0, warmup=0):
    def eta(t):
        if t < warmup:
            return t / warmup
        return floor + (1 - floor) * (1 + math.cos(math.pi * (min(t, steps) - warmup) / (steps - warmup))) / 2

    return Schedule(eta, lambda t: steps)


def wsd(steps, cooldown, floor=0, warmup=0, shape="linear"):
    def eta(t):
        gone = min(1, max(0, t - steps + cooldown) / cooldown)
        left = {"linear": 1 - gone, "sqrt": 1 - math.sqrt(gone), "cosine": math.cos(math.pi * gone / 2) ** 2}[shape]
        return t / warmup if t < warmup else floor + (1 - floor) * left

    return Schedule(eta, lambda t: steps)


def linear(steps, floor=0, warmup=0):
    return Schedule(
        lambda t: np.interp(t, [0, warmup, steps][not warmup :], [0, 1, floor][not warmup :]), lambda t: steps
    )


def restarts(first_cycle, cycle_mult=2, floor=0, warmup=0, peak_mult=1):
    def locate(t):
        cycle = 0
        while t >= (length := round(first_cycle * cycle_mult**cycle)):
            t, cycle = t - length, cycle + 1
        if not cycle:
            return cosine(length, floor, warmup).eta(t), length
        return floor + max(0, peak_mult**cycle - floor) * cosine(length).eta(t), length

    return Schedule(lambda t: locate(t)[0], lambda t: locate(t)[1])


def step_drop(milestones, factor=0.1, warmup=0):
    return Schedule(lambda t: t / warmup if t < warmup else factor ** sum(t >= m for m in milestones), lambda t: None)


class Optimizer:
    """Follows real parameters: it reads their gradients, and steps float64 copies in `weights`."""

    def __init__(self, rule, groups, schedule=None, total_steps=None, max_grad_norm=None, **defaults):
        self.rule, self.defaults, self.max_grad_norm = rule, defaults, max_grad_norm
        self.schedule, self.total_steps, self.clock = schedule or step_drop([]), total_steps, 0
        self.groups, self.weights = [], {}
        self.moments, self.steps = defaultdict(lambda: defaultdict(float)), defaultdict(int)
        for group in groups:
            self.add_group(group, late=False)

    def add_group(self, own, late=True):
        group = self.defaults | own
        unit = next((key for source in (own, self.defaults) for key in UNITS if key in source), "weight_decay")
        group["given"] = unit, group.get(unit, 0)
        group.setdefault("base_lr", self.groups[0]["base_lr"] if late else group["lr"])
        self.groups.append(group)
        self.weights |= {p: exact(p) for p in group["params"]}

    def numbers(self, group):
        """The next step's rate, shrink and L2 coefficient."""
        alpha, (unit, value) = group["base_lr"], group["given"]
        lr = self.schedule.eta(self.clock) * float(group["lr"])
        if unit == "l2" or (unit == "weight_decay" and not group.get("decoupled_weight_decay")):
            return lr, 0, value
        if unit == "normalized_decay":
            value /= math.sqrt(self.schedule.cycle_length(self.clock) or self.total_steps)
        decay = alpha * value if unit == "weight_decay" else 1 / value if unit == "timescale" else value
        return lr, (lr / alpha) ** (2 if group.get("corrected_decay") else 1) * decay, 0

    def step(self):
        grads = {p: exact(p.grad) for p in self.weights if p.grad is not None}
        norm = math.sqrt(sum(g.square().sum() for g in grads.values()))
        scale = min(1, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1
        for group in self.groups:
            lr, shrink, l2 = self.numbers(group)
            for p in (p for p in group["params"] if p in grads):
                theta = self.weights[p]
                g = (-scale if group.get("maximize") else scale) * grads[p] + l2 * theta
                self.steps[p] += 1
                update = self.rule(g, self.moments[p], self.steps[p], **group | {"lr": lr})
                decayed = theta * (update * theta >= 0) if group.get("cautious_decay") else theta
                self.weights[p] = theta - update - shrink * decayed
        self.clock += 1


def exact(tensor):
    """A contiguous, dense float64 copy on the CPU. A complex number becomes two real ones."""
    tensor = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def stored_weight(param, state):
    """A weight's value, and the largest gap from it to the next that its format holds.

    Extra bits are a signed fraction of the way from the 16-bit weight to its neighbour.
    """
    value, info = exact(param), torch.finfo(param.dtype)
    gap = info.eps * value.abs().clamp(min=info.smallest_normal)
    if (extra := state.get("weight_extra")) is None:
        return value, gap
    parts, size = 256**extra.itemsize, param.detach().cpu().abs()
    neighbour = torch.nextafter(size, torch.where(extra.cpu() < 0, 0, math.inf).to(size.dtype))
    full = exact(size) + exact(extra).abs() / parts * (exact(neighbour) - exact(size))
    return full.copysign(value), gap / parts


def stored_moment(state, key):
    """As `stored_weight`, for the moment that torch calls `key`."""
    if key in state:
        return stored_weight(state[key], {})
    code = state[key + "_code"].cpu().long()
    if state[key + "_code"].dtype == torch.int16:
        value = unsigned16(code)
        return value, value / 256
    anchor = state["exp_avg_sq_code"].cpu().long()
    value = ratio8(code, anchor)
    return value, (value.abs() + unsigned16(anchor).sqrt() / 14) / 16


def unsigned16(code):
    """Eight bits of exponent and eight of fraction, with no sign."""
    return _small_float(code % 65536, 256)


def ratio8(code, anchor):
    """A sign, and how many floats with four bits of fraction lie between c ≈ √v/16 and |m| + c."""
    c = anchor % 65536 // 32 + 953
    return torch.where(code < 0, -1, 1) * (_small_float(c + code % 128, 16) - _small_float(c, 16))


def _small_float(code, fractions):
    exponent, fraction = code // fractions, (code % fractions).double() / fractions
    return ((exponent > 0) + fraction) * 2 ** (exponent.clamp(min=1).double() - 127)
