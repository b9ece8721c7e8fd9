"""`dwindle audit`: what an optimizer does with its weight decay."""

import argparse
import ast
import pkgutil
import sys
from functools import partial

from dwindle.cli import Answer
from dwindle.tools.audit.report import audit

_EXAMPLES = "torch.optim:AdamW, dwindle:SGDW or optax:adamw"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "optimizer",
        metavar="MODULE:NAME",
        help=f"a class or function to import and run, such as {_EXAMPLES}",
    )
    parser.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="another argument for it, such as momentum=0.9; may be repeated",
    )
    parser.add_argument("--argument", metavar="KEY", help="the decay's keyword, if it is not weight_decay")


def run(args: argparse.Namespace) -> Answer:
    settings = dict(args.set)
    if varied := settings.keys() & {"lr", "learning_rate", args.argument or "weight_decay"}:
        raise ValueError(f"the audit varies {' and '.join(sorted(varied))} itself: leave it out of --set")
    sys.path.append("")  # The user's own modules, behind the installed ones.
    try:
        make = pkgutil.resolve_name(args.optimizer)
    except Exception as error:
        raise ValueError(f"cannot import {args.optimizer!r} ({error}): give MODULE:NAME, as in {_EXAMPLES}") from error
    if not callable(make):
        raise ValueError(f"{args.optimizer} is not a class or a function: name one, as in {_EXAMPLES}")
    report = audit(partial(make, **settings), argument=args.argument)
    return Answer(report.as_dict(), str(report))


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        # As text, "false" would count as true.
        return key, ast.literal_eval(value.title() if value.lower() in ("true", "false", "none") else value)
    except (ValueError, SyntaxError):
        return key, value
