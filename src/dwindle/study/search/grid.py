"""Runs what a study still lacks: first its grid, then more seeds for each panel's best cell."""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

import torch

from dwindle.study.data.selection import Data, Selection, load
from dwindle.study.runs.files import write
from dwindle.study.runs.pool import Pool
from dwindle.study.runs.progress import Job, Meter, progress_bar
from dwindle.study.runs.store import Store
from dwindle.study.search import run_table
from dwindle.study.search.findings import Cell, Finding, held_out, measure_for, ranked
from dwindle.study.search.study_file import Panel, Study
from dwindle.study.settings import Settings
from dwindle.study.training.memory import least_bytes
from dwindle.study.training.recipe import recipe
from dwindle.study.training.records import Record, RunFolder, run_key
from dwindle.study.training.tasks import Progress, abreast, advance, check_room, step_cost


class Grid:
    def __init__(self, study: Study, out: Path) -> None:
        """Reads and checks everything, so that a mistake shows before the first run."""
        self.study = study
        selections = dict.fromkeys(Selection.of(panel.cells[0]) for panel in study.panels)
        self.loaded = {selection: load(selection) for selection in selections}
        for panel in study.panels:
            self._check(panel)
        self.store = Store(out, Record.from_dict)

    def data(self, settings: Settings) -> Data:
        return self.loaded[Selection.of(settings)]

    def runs(self) -> dict[str, Settings]:
        """Every run of the study. While a panel is unfinished, its first cell stands in for its best."""
        return self._grid_runs() | self._best_runs()

    def missing(self, runs: dict[str, Settings]) -> dict[str, Settings]:
        return {key: settings for key, settings in runs.items() if key not in self.store.records}

    def steps_left(self, key: str, settings: Settings) -> int:
        return self._course(settings)[0] - (self._folder(key).checkpoint() or {"step": 0})["step"]

    def run(self, open_pool: Callable[[int], Pool], save_every: float | None) -> int:
        """Returns how many runs were trained."""
        self.store.read_new()  # Another command may have had the folder until a moment ago.
        before, runs = len(self.store.records), self.runs()
        try:
            if missing := self.missing(runs):
                with contextlib.closing(open_pool(len(missing))) as pool:
                    largest = max(missing.values(), key=lambda run: least_bytes(run, self.data(run).batch(run)))
                    # On every worker, which also starts them side by side.
                    for check in [pool.submit(check_room, self.data(largest), largest) for _ in range(pool.size())]:
                        check.result()
                    with progress_bar(len(runs), len(runs) - len(missing), "run") as bar:
                        meter = Meter(bar, pool.size)
                        for stage in self._grid_runs, self._best_runs:
                            meter.expect({key: self._job(key, run) for key, run in self.missing(self.runs()).items()})
                            self._finish(self.missing(stage()), pool, meter, save_every)
        finally:
            self._write_table()
        return len(self.store.records) - before

    def findings(self) -> list[Finding]:
        """Those of the panels whose grids are finished."""
        seeds = self.study.seeds
        finished = [panel for panel in self.study.panels if not self.missing(self._seeded(panel.cells, seeds))]
        cells = {panel: [self._cell(cell, seeds) for cell in panel.cells] for panel in finished}
        findings = []
        for panel in finished:
            data = self.data(panel.cells[0])
            rivals = [other for other in finished if held_out(other.cells[0]) == held_out(panel.cells[0])]
            measure = measure_for((cell for other in rivals for cell in cells[other]), len(data.validation.labels))
            order = ranked(cells[panel], measure)
            best = self._cell(order[0].settings, seeds + self.study.best_seeds) if order else None
            findings.append(Finding(self.study.panels.index(panel) + 1, panel, data, measure, cells[panel], best))
        return findings

    def _finish(self, runs: dict[str, Settings], pool: Pool, meter: Meter, save_every: float | None) -> None:
        # Long runs go first, so that the workers end together.
        waiting = deque(sorted(runs, key=lambda key: self._course(runs[key]), reverse=True))
        running: dict[Future[list[Progress]], tuple[list[str], float]] = {}
        table_due = 0.0
        while waiting or running:
            while waiting and len(running) < pool.size():
                keys = self._take(waiting, runs, pool, len(waiting) + sum(len(keys) for keys, _ in running.values()))
                began, starts = time.monotonic(), [(runs[key], self._checkpoint(key)) for key in keys]
                running[pool.submit(advance, self.data(runs[keys[0]]), starts, save_every)] = keys, began
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in sorted(done, key=lambda future: bool(future.exception())):
                keys, began = running.pop(future)
                answers = dict(zip(keys, future.result(), strict=True))
                for key, progress in answers.items():
                    if progress.checkpoint:
                        write(self._folder(key).checkpoint_file, progress.checkpoint)
                        waiting.appendleft(key)
                    elif progress.record:
                        self.store.add(progress.record)
                        self._folder(key).checkpoint_file.unlink(missing_ok=True)
                meter.advance({key: each.steps_left for key, each in answers.items()}, began, time.monotonic())
            if (now := time.monotonic()) > table_due:  # Current, at a hundredth of the time at most.
                self._write_table()
                table_due = now + 100 * (time.monotonic() - now)

    def _job(self, key: str, settings: Settings) -> Job:
        return Job(self._course(settings)[0], self.steps_left(key, settings), step_cost(settings))

    def _write_table(self) -> None:
        self.store.write_table(run_table.COLUMNS, run_table.rows(self.store.records, self._places()))

    def _places(self) -> Iterator[tuple[str, run_table.Place]]:
        best = {finding.panel: finding.best.settings for finding in self.findings() if finding.best}
        for panel in self.study.panels:
            data = self.data(panel.cells[0])
            sizes = len(data.validation.labels), len(data.test.labels)
            for cell in panel.cells:
                chosen = cell == best.get(panel)
                for role, seeds in ("grid", self.study.seeds), ("best_seeds", self.study.best_seeds * chosen):
                    for key in self._seeded([cell], seeds):
                        yield key, run_table.Place(panel.title, role, chosen, *sizes)

    def _take(self, waiting: deque[str], runs: dict[str, Settings], pool: Pool, unfinished: int) -> list[str]:
        """The next runs for one worker. They have the same length and data, so that none waits for another."""
        keys = [waiting.popleft()]
        while waiting and self._course(runs[waiting[0]]) == self._course(runs[keys[0]]):
            if len(keys) >= min(abreast(pool, runs[key], unfinished) for key in (*keys, waiting[0])):
                break
            keys.append(waiting.popleft())
        return keys

    def _course(self, settings: Settings) -> tuple[int, str]:
        data = self.data(settings)
        return settings.epochs * data.epoch_steps(settings), data.fingerprint

    def _folder(self, key: str) -> RunFolder:
        return RunFolder(self.store.folder(key))

    def _checkpoint(self, key: str) -> bytes | None:
        """`steps_left` has already refused one that cannot be read."""
        path = self._folder(key).checkpoint_file
        return path.read_bytes() if path.exists() else None

    def _grid_runs(self) -> dict[str, Settings]:
        return self._seeded((cell for panel in self.study.panels for cell in panel.cells), self.study.seeds)

    def _best_runs(self) -> dict[str, Settings]:
        best = {finding.panel: finding.best for finding in self.findings()}
        chosen = [panel.cells[0] for panel in self.study.panels if panel not in best]
        chosen += [cell.settings for cell in best.values() if cell]
        return self._seeded(chosen, self.study.best_seeds)

    def _seeded(self, cells: Iterable[Settings], seeds: list[int]) -> dict[str, Settings]:
        runs = (dataclasses.replace(cell, seed=seed) for cell in cells for seed in seeds)
        return {run_key(run, self.data(run).fingerprint): run for run in runs}

    def _cell(self, settings: Settings, seeds: list[int]) -> Cell:
        records = self.store.records
        return Cell(settings, [records[key] for key in self._seeded([settings], seeds) if key in records])

    def _check(self, panel: Panel) -> None:
        data = self.data(panel.cells[0])
        if not len(data.validation.labels):
            raise ValueError(f"{panel.title} has no validation images to choose settings on: set validation above 0")
        weights = [torch.zeros(1, 1, requires_grad=True)]
        for cell in panel.cells:
            try:
                recipe(cell, data.epoch_steps(cell)).make(weights)
            except ValueError as error:
                raise ValueError(f"[optimizers.{panel.label}] of {self.study.name}: {error}") from None
