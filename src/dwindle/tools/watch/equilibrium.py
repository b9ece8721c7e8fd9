"""Where decay and noisy updates balance, after Kosson et al., "Rotational Equilibrium" (2024).

A shrink of λ takes 2λ·‖θ‖² from the squared norm in each step. Uncorrelated gradients add the square of all
that one gradient will ever move the weights. The norm settles where the two are equal.
"""

import math


def turn(shrink: float, momentum: float, nesterov: bool = False) -> float:
    """The angle, in radians, by which a neuron turns in one step."""
    # Momentum spreads each gradient over many steps, so one step's square is this part of the whole.
    part = (1 - momentum) / (1 + momentum)
    if nesterov:
        part = (1 - momentum**2) ** 2 + momentum**4 * part
    return math.sqrt(2 * shrink * part)


def adam_norm(lr: float, shrink: float, elements: int) -> float:
    """A layer's norm under AdamW, where each gradient moves each weight by about lr in all."""
    return lr * math.sqrt(elements / (2 * shrink))
