"""`dwindle convert`: a weight decay in another unit, or for another training budget."""

import argparse
import contextlib
import math
import re
import sys

from dwindle import units
from dwindle.cli import Answer
from dwindle.text import table
from dwindle.tools.convert import LIBRARIES, Missing, convert

_RUN = {
    "lr": "the base learning rate",
    "steps": "optimizer steps in the run, or in one cycle of restarts",
    "epochs": "epochs, in place of the steps",
    "examples": "examples in the training set",
    "batch_size": "examples in one optimizer step, over all devices",
}
_OPTIONS = (*_RUN, *(f"to_{name}" for name in _RUN), "keep", "optimizer", "momentum")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"A UNIT is {', '.join(units.UNITS)}, l2, or a library: {', '.join(LIBRARIES)}."
    parser.add_argument("value", type=float, help="the decay as the recipe gives it")
    parser.add_argument("--from", dest="source", metavar="UNIT", required=True, help="its unit")
    parser.add_argument("--to", dest="target", metavar="UNIT", help="the unit wanted (default: all)")
    old = parser.add_argument_group("the run")
    new = parser.add_argument_group("another run, where it differs")
    for name, meaning in _RUN.items():
        old.add_argument(_flag(name), type=float, metavar="N", help=meaning)
        new.add_argument(_flag(f"to_{name}"), type=float, metavar="N")
    new.add_argument(
        "--keep",
        choices=("normalized", "timescale"),
        default="normalized",
        help="what stays fixed across budgets: normalized decay (default) or the timescale in epochs",
    )
    l2 = parser.add_argument_group("for l2")
    l2.add_argument("--optimizer", help="L2 converts for sgd only")
    l2.add_argument("--momentum", type=float, metavar="N", help="0 for plain SGD")


def run(args: argparse.Namespace) -> Answer:
    try:
        answer = _one_unit(args) if args.target else _every_unit(args)
    except ValueError as error:
        # The library's messages name keywords, such as `batch_size=`.
        keywords = rf"\b({'|'.join(_OPTIONS)})=(\w*)"
        raise ValueError(re.sub(keywords, lambda m: f"{_flag(m[1])} {m[2]}".strip(), str(error))) from None
    named = f"{args.source} {args.target}".lower()
    if "l2" in named and args.momentum:
        print("With momentum this is approximate: it holds once the momentum has settled.", file=sys.stderr)
    if re.search("addons|tfa|adamc", named):
        print("The shrinks agree at the base rate only: a schedule scales them differently.", file=sys.stderr)
    return answer


def _one_unit(args: argparse.Namespace) -> Answer:
    value = _convert(args, args.target)
    return Answer(_for_json(value), f"{value:.6g}")


def _every_unit(args: argparse.Namespace) -> Answer:
    found = {}
    for unit in units.UNITS:
        with contextlib.suppress(Missing):
            found[unit] = _convert(args, unit)
    if len(found) < 2:  # Nothing but the input is known, so ask for what is missing.
        _convert(args, "paper")
    rows = [{"unit": unit, "keyword": key, "value": found.get(unit)} for key, unit in units.KEYWORDS.items()]
    return Answer({unit: _for_json(value) for unit, value in found.items()}, table(rows))


def _convert(args: argparse.Namespace, target: str) -> float:
    return convert(args.value, args.source, target, **{name: getattr(args, name) for name in _OPTIONS})


def _for_json(value: float) -> float | None:
    return value if math.isfinite(value) else None  # No decay is an infinite timescale.


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
