"""`dwindle study`: a grid of runs, and its report."""

import argparse
import time
from functools import partial
from pathlib import Path

from dwindle.cli import Answer
from dwindle.cli.train import add_save_every
from dwindle.study.runs import check_workers, open_pool
from dwindle.study.search.study_file import BUILT_IN, read_study


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "study", nargs="?", default="digits", help=f"a TOML file, or one of {', '.join(BUILT_IN)} (digits)"
    )
    parser.add_argument("--data", help="replaces the study's data: digits, cifar10, imagenet32 or a path")
    parser.add_argument("--out", type=Path, help="the folder for the results and the report (runs/<study>)")
    parser.add_argument("--dry-run", action="store_true", help="count the runs and time a few steps; train nothing")
    parser.add_argument("--show", action="store_true", help="print the study's file, to copy and edit")
    add_workers(parser, "one for each GPU, or else each core")
    add_save_every(parser)


def add_workers(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help=f"processes that train ({default})")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT, or auto")


def run(args: argparse.Namespace) -> Answer:
    began = time.monotonic()
    study = read_study(args.study, args.data)
    if args.show:
        return Answer(study.text, study.text.rstrip())
    check_workers(args.workers, args.ray)
    from dwindle.study.report.study import write_report
    from dwindle.study.runs.files import exclusive
    from dwindle.study.runs.progress import duration
    from dwindle.study.search.dry_run import dry_run
    from dwindle.study.search.grid import Grid

    out, pool_for = args.out or Path("runs", study.name), partial(open_pool, args.workers, args.ray)
    grid = Grid(study, out)
    if args.dry_run:
        estimate = dry_run(grid, pool_for, began)
        text = f"{study.title}\n{estimate.runs} runs, {estimate.finished} of them finished."
        if estimate.workers:
            text += f" The rest take about {duration(estimate.seconds)} (h:mm:ss), {estimate.workers} at a time."
        return Answer(estimate._asdict(), text)
    with exclusive(out):
        try:
            trained = grid.run(pool_for, args.save_every)
        except KeyboardInterrupt:
            print(f"Stopped. The same command goes on from what is saved in {out}.")
            raise
        value, text = write_report(study, grid.findings(), out)
    return Answer({"runs": len(grid.runs()), "trained": trained} | value, text)
