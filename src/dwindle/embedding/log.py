"""The sums that turn the idle steps since any recent step into the settings of one `CatchUp`."""

import math

import numpy as np

from dwindle.embedding.idle import HIGH, LOW, TERMS, Idle, roles, shares
from dwindle.kernels.element import GROUP_COLUMNS
from dwindle.kernels.table import Settings
from dwindle.rules import Rule

FADED = math.log(1e-8)  # Momentum that has fallen so far pushes no more.
FAINT = math.log(1e-5)  # Below this, the push may be rough.
HUGE = math.log(1e20)


class Log:
    """Entry s is about a row that was last current after s steps."""

    def __init__(self, rule: Rule, capacity: int) -> None:
        self.roles, self.now = roles(rule), 0
        self.first = 0  # The earliest entry whose momentum has not faded.
        # The logarithms of what is left of a weight and of each moment, from step 0 to s.
        self.left = np.zeros((capacity + 1, 1 + len(rule.slots)))
        # From s to now, the plain push and the terms, each over what was left of the weight. Last is the first ε.
        self.pushes = np.zeros((capacity + 1, 2 + TERMS))

    def append(self, idle: Idle) -> bool:
        """False if it is full or its terms no longer cover ε, and then nothing changes. An empty log takes any step."""
        now, (momentum, square) = self.now, self.roles
        if now + 1 == len(self.left):
            return False
        step = [math.log1p(-idle.shrink), *(math.log(max(factor, 1e-45)) for factor in idle.factors)]
        if momentum is not None:
            live = slice(self.first, now + 1)
            since, pushes = self.left[now] - self.left[live], self.pushes[live]
            log_root = 0.0 if square is None else since[:, 1 + square] / 2
            log_plain = since[:, 1 + momentum] - since[:, 0] - step[0]
            log_weight = log_plain - log_root
            if now and log_weight.max() > HUGE:
                return False
            if idle.adaptive:
                eps = idle.eps * np.exp(-np.maximum(log_root, -HUGE))
                first = np.where(pushes[:, -1] > 0, pushes[:, -1], eps)
                log_ratio = np.log(eps / first)
                if (((log_ratio < LOW) | (log_ratio > HIGH)) & (log_weight > FAINT)).any():
                    return False
                pushes[:, 1:-1] += (idle.adaptive * np.exp(log_weight))[:, None] * shares(log_ratio)
                pushes[:, -1] = first
            pushes[:, 0] += idle.plain * np.exp(log_plain)
            self.first += int((log_weight > FADED).argmax())
        self.left[now + 1], self.now = self.left[now] + step, now + 1
        return True

    def settings(self, entries: np.ndarray) -> Settings:
        """With a group for each entry."""
        since, start = self.left[self.now] - self.left.take(entries, 0), len(GROUP_COLUMNS)
        settings = Settings(len(entries), start + self.pushes.shape[1] + since.shape[1] - 1)
        table, shrink, pushes = settings.table[1:], -np.expm1(since[:, 0]), self.pushes.take(entries, 0)
        table[:, 0], table[:, 1] = 1.0, shrink
        table[:, start : start + 1 + TERMS] = pushes[:, :-1] * np.exp(since[:, :1])
        table[:, start + 1 + TERMS] = pushes[:, -1]
        table[:, start + 2 + TERMS :] = np.exp(since[:, 1:])
        return settings
