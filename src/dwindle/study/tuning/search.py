"""Which runs `dwindle.tune` asks for: a line to bracket the rate, one to bracket the decay, a closer look, and seeds.

Nothing here is random, or depends on the number of workers: after a stop, the same losses lead along the same path.
"""

import math
from statistics import median

from dwindle.study.tuning.losses import Losses, Measure
from dwindle.study.tuning.surface import NO_DECAY, Place, promising

STRIDE = 3  # Doublings between the runs of a line.
USUAL_DECAY = 0.1  # Stands in for a guess of 0.
STRONGEST_START = 0.1  # Of λ. Under more, nothing is learned at any rate, and the losses show no way.
CLEAR = 0.3  # A rise of this part of the first line's usual gap to its best is taken to be more than noise.
WINDOW = 6  # A λ so many doublings below the one that starts to hurt is as good as none.
AT_ONCE = 2  # So that a second worker has work.


def search(lr: float, weight_decay: float, runs: int, measure: Measure) -> Losses:
    weight_decay = weight_decay or USUAL_DECAY
    while lr * weight_decay > STRONGEST_START:
        weight_decay /= 2
    lattice = Lattice(lr, weight_decay, runs - runs // 5, Losses(measure))
    best, clear = _bracket_rate(lattice)
    if lattice.seen[best] < math.inf:
        decays = _bracket_decay(lattice, best, clear)
        while lattice.visit(promising(lattice.seen, decays, lattice.highest, AT_ONCE)):
            pass
    lattice.losses.repeat_the_best(runs - len(lattice.seen))
    return lattice.losses


class Lattice:
    """The first seed's loss at each place, for at most `most` places."""

    def __init__(self, lr: float, weight_decay: float, most: int, losses: Losses) -> None:
        self.lr, self.weight_decay, self.most, self.losses = lr, weight_decay, most, losses
        self.highest = -math.log2(lr) - math.log2(weight_decay)  # Here λ is 1: a step takes the whole weight.
        self.seen: dict[Place, float] = {}

    def visit(self, places: list[Place]) -> bool:
        """Whether any was run."""
        new = [place for place in places if place[1] <= self.highest][: self.most - len(self.seen)]
        settings = [(self.lr * 2.0**rate, self.weight_decay * 2.0 ** (decay - rate)) for rate, decay in new]
        self.losses.add_seed(settings)
        self.seen |= {place: self.losses.scores[setting][0] for place, setting in zip(new, settings, strict=True)}
        return bool(new)


def _bracket_rate(lattice: Lattice) -> tuple[Place, float]:
    """Goes out from the guess until the loss has risen at both ends. Returns the best place, and what a clear rise is.

    A rate that is far off takes λ with it, so this line keeps torch's weight_decay and moves both.
    """
    ahead: list[Place] = [(0, 0), (-STRIDE, -STRIDE), (STRIDE, STRIDE)]
    while lattice.visit(ahead):
        seen, low, high = lattice.seen, min(lattice.seen)[0], max(lattice.seen)[0]
        finite = [loss for loss in seen.values() if loss < math.inf]
        clear = CLEAR * (median(finite) - min(finite)) if finite else 0
        # While all diverges, only a lower rate is worth a run.
        ends = [(low, -STRIDE), (high, STRIDE)] if finite else [(low, -STRIDE)]
        ahead = [(end + step, end + step) for end, step in ends if seen[end, end] <= min(seen.values()) + clear / 3]
    return min(seen, key=seen.__getitem__), clear


def _bracket_decay(lattice: Lattice, start: Place, clear: float) -> range:
    """The doublings of λ that are worth a closer look.

    They end at the least λ that clearly hurts. That shows through noise, which the gain from a small one does not.
    """
    seen, (rate, decay) = lattice.seen, start
    lattice.visit([(rate, NO_DECAY)])
    none, line = seen.get((rate, NO_DECAY), math.inf), {int(decay): seen[start]}

    def lengthen(decay: int) -> bool:
        if lattice.visit([(rate, decay)]):
            line[decay] = seen[rate, decay]
        return decay in line

    def best() -> int:
        return min(line, key=line.__getitem__)

    def hurts(decay: int) -> bool:
        return line[decay] > min(none, *line.values()) + clear

    while not hurts(max(line)) and lengthen(max(line) + STRIDE):
        pass
    # Below a λ that gives the loss of none, all do.
    while best() == min(line) and abs(line[best()] - none) > clear and lengthen(min(line) - STRIDE):
        pass
    wall = min((decay for decay in line if decay >= best() and hurts(decay)), default=max(line) + STRIDE)
    helps = line[best()] < none
    return range(min(wall - WINDOW, best() - STRIDE - 1) if helps else wall - WINDOW, wall + STRIDE)
