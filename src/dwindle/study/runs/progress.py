"""How far a command has come, and how long the rest will take."""

import math
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import NamedTuple

from tqdm import tqdm


def progress_bar(total: int, done: int, unit: str, shown: bool = True) -> tqdm:
    return tqdm(
        total=total,
        initial=done,
        bar_format=f"{{l_bar}}{{bar}}| {{n:.0f}}/{{total}} {unit}s [{{elapsed}}{{postfix}}]",
        mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every redrawing.
        miniters=0,
        disable=not shown,
    )


class TimeLeft:
    """Leaves out the first pieces of work, which also import and compile. tqdm's own estimate would count them."""

    def __init__(self, skipped: int) -> None:
        self.skipped, self.work, self.seconds = skipped, 0.0, 0.0

    def add(self, work: float, seconds: float) -> None:
        if self.skipped:
            self.skipped -= 1
        else:
            self.work += work
            self.seconds += seconds

    def text(self, work: float) -> str:
        if self.seconds < 1 or not self.work or work <= 0:
            return ""
        return f"{duration(work * self.seconds / self.work)} left"


class Job(NamedTuple):
    steps: int
    steps_left: int
    step_cost: int


class Meter:
    """Moves a bar of runs that differ in length and cost, and that may have begun before."""

    def __init__(self, bar: tqdm, workers: Callable[[], int]) -> None:
        self.bar, self.workers, self.left = bar, workers, TimeLeft(skipped=0)
        self.first_answer = math.inf
        self.expect({})

    def expect(self, jobs: Mapping[str, Job]) -> None:
        self.jobs = dict(jobs)
        self.work = sum(job.steps_left * job.step_cost for job in jobs.values())
        self.runs_left = sum(job.steps_left / job.steps for job in jobs.values())

    def advance(self, steps_left: Mapping[str, int], began: float, ended: float) -> None:
        """What one worker did between those times."""
        before = self.work
        for key, steps in steps_left.items():
            job, self.jobs[key] = self.jobs[key], self.jobs[key]._replace(steps_left=steps)
            self.work -= (job.steps_left - steps) * job.step_cost
            self.runs_left -= (job.steps_left - steps) / job.steps
        if began >= self.first_answer:  # Each worker's first task began before that, and also imported and compiled.
            self.left.add(before - self.work, ended - began)
        self.first_answer = min(self.first_answer, ended)
        self.bar.set_postfix_str(self.left.text(self.work / self.workers()), refresh=False)
        self.bar.n = max(self.bar.total - abs(round(self.runs_left, 6)), 0)
        self.bar.update(0)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
