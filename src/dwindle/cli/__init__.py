"""The `dwindle` command. Each subcommand is a module here with `configure(parser)` and `run(args)`."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

COMMANDS = {
    "train": "train a Shake-Shake network on images",
    "study": "run a grid of trainings and draw the paper's figures",
    "tune": "find the rate and decay for your own training function",
    "convert": "write a weight decay in another unit",
    "audit": "find out what an optimizer does with its weight decay",
}


class Answer(NamedTuple):
    """What a command found: `value` is printed under --json, and `text` otherwise."""

    value: Any
    text: str


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="dwindle", description="Tools for decoupled weight decay.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print one JSON value and nothing else")
        if name in argv[:1]:  # Only the chosen command pays for its imports.
            module = import_module(f"dwindle.cli.{name}")
            module.configure(command)
    args = parser.parse_args(argv)
    try:
        with _stdout_kept_clean():
            answer = module.run(args)
    except (ValueError, OSError, ImportError) as error:
        print(f"dwindle {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if answer is not None:
        print(json.dumps(answer.value, allow_nan=False) if args.json else answer.text)
    return 0


@contextlib.contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Whatever a library prints goes to standard error, also from C, as gloo does in some versions of torch."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
