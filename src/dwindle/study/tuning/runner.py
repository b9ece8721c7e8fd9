"""Gives the loss of each run that a search asks for: from the folder if it is there, and else by training."""

import json
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from dwindle.study.runs.pool import Pool
from dwindle.study.runs.progress import TimeLeft
from dwindle.study.runs.store import Json, Store
from dwindle.study.tuning.fingerprint import changed, describe, digest
from dwindle.study.tuning.function import NOTE, Outcome, Parcel, Train, attempt, attempt_in_worker
from dwindle.study.tuning.losses import Trial

VERSION = 1


class Result(NamedTuple):
    """A finished run of the user's function."""

    trial: Trial
    loss: float
    seconds: float
    finished_at: float
    uses: dict[str, str]  # As `describe` gave it.
    changes: list[str]

    @property
    def function(self) -> str:
        return digest(json.dumps(self.uses, sort_keys=True))

    @property
    def key(self) -> str:
        return digest(json.dumps([self.function, *self.trial]))

    @property
    def score(self) -> float:
        return self.loss if math.isfinite(self.loss) else math.inf

    def as_dict(self) -> Json:
        loss = self.loss if math.isfinite(self.loss) else str(self.loss)  # JSON has no NaN.
        return {"version": VERSION, **self._asdict(), "trial": self.trial._asdict(), "loss": loss}

    @classmethod
    def from_dict(cls, content: Json) -> "Result":
        if content["version"] != VERSION:
            raise ValueError(f"its format is version {content['version']}, and this dwindle reads {VERSION}")
        if "trial" not in content:
            raise ValueError("it is not a run of dwindle.tune")
        stored = cls(*(content[name] for name in cls._fields))
        return stored._replace(trial=Trial(**content["trial"]), loss=float(content["loss"]))


class Runner:
    def __init__(self, train: Train, store: Store[Result], runs: int, reuse: bool) -> None:
        self.train, self.store, self.runs = train, store, runs
        self.uses = describe(train)
        self.used: list[Result] = []
        self.trained, self.left = 0, TimeLeft(skipped=1)

        stored = sorted(store.records.values(), key=lambda result: result.finished_at)
        state = {name for result in stored for name in result.changes}
        differences = [changed(result.uses, self.uses) - state for result in stored]
        stale = [result for result, names in zip(stored, differences, strict=True) if names]
        current = [result for result, names in zip(stored, differences, strict=True) if not names]
        self.known = {result.trial: result for result in stale * reuse + current}
        if stale:
            names = ", ".join(sorted([names for names in differences if names][-1])[:5])
            fate = "They are reused, as you asked" if reuse else "They are kept, and not reused"
            hint = "" if reuse else " If the change cannot affect their losses, give reuse=True (--reuse)."
            print(f"Changed since {len(stale)} of the runs in {store.out}: {names}. {fate}.{hint}", flush=True)

    def in_this_process(self, trials: list[Trial]) -> list[float]:
        for trial in self._missing(trials):
            self._keep(trial, attempt(self.train, trial), workers=1)
        return [self.known[trial].score for trial in trials]

    def in_workers(self, pool_for: Callable[[], Pool], parcel: Parcel, trials: list[Trial]) -> list[float]:
        """After an error, the runs that have begun may finish, so that none is lost."""
        waiting, failure = deque(self._missing(trials)), None
        running: dict[Future[Outcome | str], Trial] = {}
        while waiting or running:
            pool = pool_for()
            while waiting and len(running) < pool.size():
                trial = waiting.popleft()
                running[pool.submit(attempt_in_worker, parcel, trial)] = trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                trial, outcome = running.pop(future), future.exception() or future.result()
                if isinstance(outcome, Outcome):
                    self._keep(trial, outcome, min(pool.size(), len(trials)))
                elif failure is None:
                    failure = RuntimeError(f"in a worker:\n{outcome}") if isinstance(outcome, str) else outcome
                    failure.add_note(f"{NOTE} at {_settings(trial)}.")
                    waiting.clear()
                    print(f"A run failed at {_settings(trial)}. Waiting for {len(running)} more.", flush=True)
        if failure:
            raise failure
        return [self.known[trial].score for trial in trials]

    def _missing(self, trials: list[Trial]) -> list[Trial]:
        for trial in trials:
            if trial in self.known:
                self._use(self.known[trial], "finished before")
        return [trial for trial in trials if trial not in self.known]

    def _keep(self, trial: Trial, outcome: Outcome, workers: int) -> None:
        result = Result(trial, outcome.loss, outcome.seconds, time.time(), self.uses, sorted(outcome.changes))
        self.store.add(result)
        self.known[trial] = result
        self.trained += 1
        if math.isfinite(result.loss):  # A run that diverges may end early.
            self.left.add(1, result.seconds)
        left = self.left.text((self.runs - len(self.used) - 1) / workers)
        self._use(result, ", ".join(filter(None, [f"{result.seconds:.1f} s", left])))

    def _use(self, result: Result, note: str) -> None:
        self.used.append(result)
        count = f"{len(self.used)}/{self.runs}".rjust(2 * len(str(self.runs)) + 1)
        print(f"{count}  {_settings(result.trial):<47} loss {result.loss:<9.5g} ({note})", flush=True)


def _settings(trial: Trial) -> str:
    return f"lr={trial.lr:g}, weight_decay={trial.weight_decay:g}, seed={trial.seed}"
