"""`dwindle study`: a grid of runs, and its report."""

import argparse
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from dwindle.cli import Answer
from dwindle.cli.train import add_save_every
from dwindle.study import require_extra
from dwindle.study.search.study_file import BUILT_IN, read_study

if TYPE_CHECKING:
    from dwindle.study.runs.workers import Pool


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "study", nargs="?", default="digits", help=f"a TOML file, or one of {', '.join(BUILT_IN)} (digits)"
    )
    parser.add_argument("--data", help="replaces the study's data: digits, cifar10, imagenet32 or a path")
    parser.add_argument("--out", type=Path, help="the folder for the results and the report (runs/<study>)")
    parser.add_argument("--dry-run", action="store_true", help="count the runs and time a few steps; train nothing")
    parser.add_argument("--show", action="store_true", help="print the study's file, to copy and edit")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="processes that train (one for each GPU, or else each core)"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT, or auto")
    add_save_every(parser)


def run(args: argparse.Namespace) -> Answer:
    if args.workers is not None and not 1 <= args.workers <= 10_000:
        raise ValueError(f"--workers must be from 1 to 10000, not {args.workers}")
    study = read_study(args.study, args.data)
    if args.show:
        return Answer(study.text, study.text.rstrip())
    if args.ray:
        require_extra("ray")
    require_extra("study")
    from dwindle.study.runs.files import exclusive
    from dwindle.study.runs.workers import local_pool
    from dwindle.study.search.grid import Grid

    def open_pool(runs: int) -> "Pool":
        if not args.ray:
            return local_pool(args.workers, runs)
        from dwindle.study.runs.cluster import Cluster

        return Cluster(args.ray, args.workers)

    out = args.out or Path("runs", study.name)
    grid = Grid(study, out)
    if args.dry_run:
        estimate = grid.estimate(open_pool)
        text = f"{study.title}\n{estimate.runs} runs, {estimate.finished} of them finished."
        if estimate.workers:
            time = timedelta(seconds=round(estimate.seconds))
            text += f" The rest take about {time} (h:mm:ss), {estimate.workers} at a time."
        return Answer(estimate._asdict(), text)
    with exclusive(out):
        try:
            trained = grid.run(open_pool, args.save_every)
        except KeyboardInterrupt:
            print(f"Stopped. The same command goes on from what is saved in {out}.")
            raise
        from dwindle.study.report.page import write_report

        value, text = write_report(study, grid.findings(), out)
    return Answer({"runs": len(grid.runs()), "trained": trained} | value, text)
