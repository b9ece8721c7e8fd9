"""Runs what a study still lacks: first its grid, then more seeds for each panel's best cell."""

import contextlib
import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from dwindle.study.data.selection import Data, Selection, load
from dwindle.study.runs.files import write
from dwindle.study.runs.progress import progress_bar
from dwindle.study.runs.records import pack, run_key
from dwindle.study.runs.store import Results
from dwindle.study.runs.workers import Pool
from dwindle.study.search.findings import Cell, Finding, best_cell
from dwindle.study.search.study_file import Panel, Study
from dwindle.study.settings import Settings
from dwindle.study.training.recipe import recipe
from dwindle.study.training.tasks import Pace, Progress, advance, lanes, measure


class Estimate(NamedTuple):
    runs: int
    finished: int
    workers: int
    seconds: float


class Grid:
    def __init__(self, study: Study, out: Path) -> None:
        """Reads and checks everything, so that a mistake shows before the first run."""
        self.study = study
        selections = dict.fromkeys(Selection.of(panel.cells[0]) for panel in study.panels)
        self.loaded = {selection: load(selection) for selection in selections}
        for panel in study.panels:
            self._check(panel)
        self.results = Results(out)

    def data(self, settings: Settings) -> Data:
        return self.loaded[Selection.of(settings)]

    def runs(self) -> dict[str, Settings]:
        """Every run of the study. While a panel is unfinished, its first cell stands in for its best."""
        return self._grid_runs() | self._best_runs()

    def missing(self, runs: dict[str, Settings]) -> dict[str, Settings]:
        return {key: settings for key, settings in runs.items() if key not in self.results.records}

    def run(self, open_pool: Callable[[int], Pool], save_every: float | None) -> int:
        """Returns how many runs were trained."""
        self.results.read_new()  # Another command may have had the folder until a moment ago.
        before, runs = len(self.results.records), self.runs()
        try:
            if count := len(self.missing(runs)):
                with (
                    contextlib.closing(open_pool(count)) as pool,
                    progress_bar(len(runs), len(runs) - count, "run") as bar,
                ):
                    for stage in self._grid_runs, self._best_runs:
                        self._finish(self.missing(stage()), pool, bar, save_every)
        finally:
            self.results.write_table()
        return len(self.results.records) - before

    def estimate(self, open_pool: Callable[[int], Pool]) -> Estimate:
        runs = self.runs()
        if not (missing := self.missing(runs)):
            return Estimate(len(runs), len(runs), 0, 0.0)
        paces: dict[tuple[object, ...], Pace] = {}
        seconds = []
        with contextlib.closing(open_pool(len(missing))) as pool:
            workers = pool.size()
            for run in missing.values():
                data = self.data(run)
                shape = (data.fingerprint, run.depth, run.width, run.batch_size, run.precision, run.augment)
                if shape not in paces:  # All workers at once, since they slow each other down.
                    abreast = _abreast(pool, run, len(missing))
                    futures = [pool.submit(measure, data, run, abreast) for _ in range(workers)]
                    samples = [future.result() for future in futures]
                    paces[shape] = Pace(*(sum(values) / workers for values in zip(*samples, strict=True)))
                pace = paces[shape]
                evaluated = math.ceil(run.epochs / run.eval_every) * (
                    len(data.validation.labels) + len(data.test.labels)
                )
                seconds.append(
                    pace.start + pace.training * run.epochs * len(data.train.labels) + pace.evaluation * evaluated
                )
        return Estimate(len(runs), len(runs) - len(missing), workers, max(sum(seconds) / workers, *seconds))

    def findings(self) -> list[Finding]:
        findings = []
        for panel in self.study.panels:
            cells = self._cells(panel)
            if best := best_cell(cells):
                best = self._cell(best.settings, self.study.seeds + self.study.best_seeds)
            findings.append(Finding(panel, self.data(panel.cells[0]), cells, best))
        return findings

    def _finish(self, runs: dict[str, Settings], pool: Pool, bar: tqdm, save_every: float | None) -> None:
        # Long runs go first, so that the workers end together.
        waiting = deque(sorted(runs, key=lambda key: self._course(runs[key]), reverse=True))
        running: dict[Future[list[Progress]], list[str]] = {}
        begun: dict[str, Progress] = {}
        finished, table_due = round(bar.n), 0.0
        while waiting or running:
            while waiting and len(running) < pool.size():
                keys = self._take(waiting, runs, pool, len(waiting) + sum(map(len, running.values())))
                starts = [(runs[key], begun[key].checkpoint if key in begun else self._checkpoint(key)) for key in keys]
                running[pool.submit(advance, self.data(runs[keys[0]]), starts, save_every)] = keys
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in sorted(done, key=lambda future: bool(future.exception())):
                for key, progress in zip(running.pop(future), future.result(), strict=True):
                    begun[key] = progress
                    if progress.checkpoint:
                        write(self.results.folder(key).checkpoint_file, progress.checkpoint)
                        waiting.appendleft(key)
                    elif progress.record:
                        self.results.add(progress.record)
                        del begun[key]
                        finished += 1
                        if (began := time.monotonic()) > table_due:  # Current, at a hundredth of the time at most.
                            self.results.write_table()
                            table_due = began + 100 * (time.monotonic() - began)
            bar.update(min(finished + sum(progress.fraction for progress in begun.values()), bar.total) - bar.n)

    def _take(self, waiting: deque[str], runs: dict[str, Settings], pool: Pool, unfinished: int) -> list[str]:
        """The next runs for one worker. They have the same length and data, so that none waits for another."""
        keys = [waiting.popleft()]
        while waiting and self._course(runs[waiting[0]]) == self._course(runs[keys[0]]):
            if len(keys) >= min(_abreast(pool, runs[key], unfinished) for key in (*keys, waiting[0])):
                break
            keys.append(waiting.popleft())
        return keys

    def _course(self, settings: Settings) -> tuple[int, str]:
        data = self.data(settings)
        return settings.epochs * data.epoch_steps(settings), data.fingerprint

    def _checkpoint(self, key: str) -> bytes | None:
        checkpoint = self.results.folder(key).checkpoint()
        return pack(checkpoint) if checkpoint else None

    def _grid_runs(self) -> dict[str, Settings]:
        return self._seeded((cell for panel in self.study.panels for cell in panel.cells), self.study.seeds)

    def _best_runs(self) -> dict[str, Settings]:
        chosen = []
        for panel in self.study.panels:
            if self.missing(self._seeded(panel.cells, self.study.seeds)):
                chosen.append(panel.cells[0])
            elif best := best_cell(self._cells(panel)):
                chosen.append(best.settings)
        return self._seeded(chosen, self.study.best_seeds)

    def _seeded(self, cells: Iterable[Settings], seeds: list[int]) -> dict[str, Settings]:
        runs = (dataclasses.replace(cell, seed=seed) for cell in cells for seed in seeds)
        return {run_key(run, self.data(run).fingerprint): run for run in runs}

    def _cells(self, panel: Panel) -> list[Cell]:
        return [self._cell(cell, self.study.seeds) for cell in panel.cells]

    def _cell(self, settings: Settings, seeds: list[int]) -> Cell:
        return Cell(settings, [self.results.records[key] for key in self._seeded([settings], seeds)])

    def _check(self, panel: Panel) -> None:
        data = self.data(panel.cells[0])
        if not len(data.validation.labels):
            raise ValueError(f"{panel.title} has no validation images to choose settings on: set validation above 0")
        weights = [torch.zeros(1, requires_grad=True)]
        for cell in panel.cells:
            try:
                recipe(cell, data.epoch_steps(cell)).make(weights)
            except ValueError as error:
                raise ValueError(f"[optimizers.{panel.label}] of {self.study.name}: {error}") from None


def _abreast(pool: Pool, settings: Settings, runs: int) -> int:
    """How many runs a worker takes at once. Every GPU gets a share before any is filled."""
    return min(lanes(settings), math.ceil(runs / pool.size())) if pool.cuda else 1
