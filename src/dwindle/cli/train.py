"""`dwindle train`: one training run."""

import argparse
from pathlib import Path

from dwindle.cli import Answer
from dwindle.study import require_extra
from dwindle.study.settings import OPTIONS, BadSetting, Settings, flag, require_effect, settle


def configure(parser: argparse.ArgumentParser) -> None:
    for name, option in OPTIONS.items():
        default = getattr(Settings, name)
        choices = f": {', '.join(option.choices)}" if option.choices else ""
        parser.add_argument(
            flag(name),
            type=numbers if option.kind is tuple else option.kind,
            metavar={str: "NAME", int: "N", float: "X", tuple: "X,Y"}[option.kind],
            help=option.help + choices + ("" if default is None else f" ({default})"),
        )
    parser.add_argument("--out", type=Path, help="the run's folder (one under runs/, named for the settings)")
    add_save_every(parser)


def numbers(text: str) -> list[float]:
    return [float(word) for word in text.strip("[]()").split(",")]


def add_save_every(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--save-every",
        type=float,
        metavar="SECONDS",
        help="time between checkpoints (5; more for a large network)",
    )


def run(args: argparse.Namespace) -> Answer | None:
    given = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    try:
        settings = settle(given)
        require_effect(given, [settings])
    except BadSetting as error:
        raise ValueError(f"{flag(error.name)} {error.problem}") from None
    require_extra("study")
    from dwindle.study.training.recipe import line_of_code
    from dwindle.study.training.single import train

    if (outcome := train(settings, args.out, args.save_every)) is None:
        return None
    record, folder = outcome
    result, last = record.result, record.history[-1]
    weights = None if result.diverged else str(folder / "weights.pt")
    code = line_of_code(settings, record.epoch_steps)
    lines = [code]
    if record.diverged:
        lines.append(f"The run diverged by epoch {last.epoch:.4g}: lower --lr.")
    if weights:
        when = ", the end of the last full cycle," if result.cycle_ended else ""
        lines.append(f"The weights of epoch {result.epoch:.4g}{when} are in {weights}")
        lines.append(f"{'Top-5 test' if record.top == 5 else 'Test'} error: {result.test_error:.2%}")
    extras = {"diverged": record.diverged, "seconds": last.seconds, "top": record.top, "weights": weights}
    value = result._asdict() | extras | {"out": str(folder), "code": code, "settings": vars(settings)}
    return Answer(value, "\n".join(lines))
