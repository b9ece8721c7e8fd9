"""`dwindle tune`: the rate and decay for a function in the user's own file."""

import argparse
import sys
import traceback
from pathlib import Path

from dwindle.cli import Answer
from dwindle.cli.study import add_workers
from dwindle.study.runs import check_workers
from dwindle.study.tuning.request import Request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "function", metavar="FILE.py:FUNCTION", help="takes lr, weight_decay and seed, and returns a validation loss"
    )
    for flag, name, guess in ("--lr", "rate", "0.001"), ("--weight-decay", "decay in torch's unit", "0.1"):
        text = f"a guess at the {name} ({guess}), or several values for a plain grid"
        parser.add_argument(flag, nargs="+", default=[guess], metavar="X", help=text)
    parser.add_argument("--runs", type=int, metavar="N", help="calls of the function (16; for a grid, its size)")
    parser.add_argument("--out", type=Path, help="the folder for the runs and the report (runs/tune-<file>)")
    parser.add_argument("--steps", type=int, metavar="N", help="the length of a run, to give the normalized decay")
    parser.add_argument("--reuse", action="store_true", help="count stored runs although the function has changed")
    add_workers(parser, "only this one")


def run(args: argparse.Namespace) -> Answer:
    request = Request.checked(
        _values("--lr", args.lr), _values("--weight-decay", args.weight_decay), args.runs, args.steps
    )
    check_workers(args.workers, args.ray)
    from dwindle.study.tuning.function import InFile, is_users
    from dwindle.study.tuning.session import run_search

    try:
        return Answer(*run_search(InFile.read(args.function), request, args.out, args.workers, args.ray, args.reuse))
    except (Exception, SystemExit) as error:
        if not is_users(error):
            raise
        traceback.print_exception(error, file=sys.stderr)
        raise ValueError("the finished runs are saved, and the same command goes on from them") from None


def _values(flag: str, words: list[str]) -> float | list[float]:
    parts = " ".join(words).strip("[]").replace(",", " ").split()
    try:
        values = [float(part) for part in parts]
    except ValueError:
        raise ValueError(f"{flag} takes numbers, not {' '.join(words)!r}") from None
    return values[0] if len(values) == 1 else values
