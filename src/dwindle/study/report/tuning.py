"""The report of `dwindle.tune`, as a page, as text and as plain values."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from dwindle import units
from dwindle.study.intervals import Noise
from dwindle.study.report.drawing import Drawing, Tile, chart, colour, finished, heatmap
from dwindle.study.report.page import write_page
from dwindle.study.report.verdict import Line, edge_text, setting, ties_line
from dwindle.study.runs.store import Json
from dwindle.study.search import choice
from dwindle.study.search.choice import Point
from dwindle.study.tuning.request import Request
from dwindle.text import table

SHOWN = 8  # Rows in the terminal. The page has them all.


def write_report(name: str, request: Request, points: list[Point], ranked: list[Point], out: Path) -> tuple[Json, str]:
    """A point's `amount` is torch's weight_decay."""
    title = f"Rate and decay for {name}"
    if not ranked:
        verdict = [Line("Next", "every setting diverged. Lower the rate.")]
        return write_page(out, "page.html", [], title=title, verdict=verdict), ""
    best, noise, ties = ranked[0], choice.seed_noise(ranked), choice.ties(ranked)
    on_axes = [_on_axes(point, request) for point in points]
    edges = choice.edges(_on_axes(best, request), on_axes, "weight_decay" if request.is_grid else "decay")
    verdict = [
        *_verdict(request, points, ranked, ties),
        *_next_steps(request, edges, on_axes, [_on_axes(tie, request) for tie in ties or []]),
    ]
    summary: Json = {
        "lr": best.lr,
        "weight_decay": best.amount,
        "loss": fmean(best.scores),
        "seeds": len(best.scores),
        "noise": noise and noise.deviation,
        "units": _units(best, request.steps),
        "ties": ties and [{"lr": point.lr, "weight_decay": point.amount} for point in ties],
        "edges": [edge.name for edge in edges],
        "settings": [_row(point, best, noise) for point in ranked + [each for each in points if each.diverged]],
        "verdict": list(map(str, verdict)),
        "code": f"{name}(lr={best.lr!r}, weight_decay={best.amount!r}, seed=0)",
    }
    decay = _decay_text(best, request.steps)
    drawings = _drawings(request, points, best, ties or [])
    shown = {"title": title, "verdict": verdict, "decay": decay, "gap": _gap_text}
    summary |= write_page(out, "tuning.html", drawings, **summary | shown)
    rows = [
        {"lr": row["lr"], "weight_decay": row["weight_decay"], "seeds": row["seeds"]}
        | {
            "loss": "diverged" if row["loss"] is None else f"{row['loss']:.5g}",
            "above the choice, on shared seeds": _gap_text(row),
        }
        for row in summary["settings"][:SHOWN]
    ]
    caveat = "# At the edge of what was tried: widen the search before you rely on this.\n" * bool(edges)
    parts = ["\n".join(map(str, verdict)), table(rows), f"Report: {summary['report']}", decay, caveat + summary["code"]]
    return summary, "\n\n".join(parts)


def _verdict(request: Request, points: list[Point], ranked: list[Point], ties: list[Point] | None) -> Iterator[Line]:
    best, noise = ranked[0], choice.seed_noise(ranked)
    seeds = f"over {len(best.scores)} seeds" if len(best.scores) > 1 else "for one seed"
    spread = f" Seeds differ by about {noise.deviation:.2g}." if noise else ""
    yield Line("Choice", f"{setting(best, 'weight_decay')}, with a loss of {fmean(best.scores):.5g} {seeds}.{spread}")
    if ties is not None:
        if len(points) > 1:
            yield ties_line(ties, "weight_decay")
    elif len(best.scores) > 1:
        yield Line("Ties", "unknown, since every seed gave the same loss. Does the function use its seed?")
    else:
        more = sum(len(point.scores) for point in points) + 4
        yield Line("Ties", f"unknown, since one seed shows no noise. With runs={more}, the best get more seeds.")

    at_rate = [point for point in ranked if point.lr == best.lr]
    undecayed = next((point for point in ranked if not point.amount), None)
    decayed = next((point for point in ranked if point.amount), None)
    if len(at_rate) > 1 and len({point.scores[0] for point in at_rate}) == 1:
        yield Line("Decay", "every weight_decay gave the same loss. Does the function pass it to its optimizer?")
    elif undecayed and decayed and noise:
        gap = noise.gap(undecayed.above(decayed), min(len(undecayed.scores), len(decayed.scores)))
        words = {"held": "it helps", "contradicted": "it hurts", "undecided": "no clear difference"}[gap.verdict]
        without = f"With none, at lr={undecayed.lr:g}, the loss changes by {gap.value:+.2g} ± {gap.margin:.2g}."
        yield Line("Decay", f"{words}. {without}")


def _next_steps(request: Request, edges: list[choice.Edge], points: list[Point], ties: list[Point]) -> Iterator[Line]:
    more = f"widen it with runs={request.runs + 8}. The finished runs are reused."
    strongest = max(point.amount or 0 for point in points)
    if not (request.is_grid or edges) and all(point in ties for point in points if point.amount == strongest):
        yield Line("Next", f"even the search's strongest decay ties with the choice, so more may help: {more}")
    for edge in edges:
        if request.is_grid:
            yield Line("Next", f"the {edge_text(edge)}")
        else:
            where = f"the best {edge.name} is the {edge.side} that was tried, at the search's edge"
            yield Line("Next", f"{where}: {more}")


def _on_axes(point: Point, request: Request) -> Point:
    """A search moves in the paper's λ."""
    return point if request.is_grid else point._replace(amount=point.lr * (point.amount or 0))


def _units(best: Point, steps: int | None) -> dict[str, float | None]:
    """None is an infinite timescale, or a normalized decay for a run of unknown length."""
    decay = best.lr * (best.amount or 0)
    return {
        "weight_decay": best.amount,
        "decay": decay,
        "normalized_decay": units.from_paper(decay, "normalized", steps=steps) if steps else None,
        "timescale": units.from_paper(decay, "timescale") if decay else None,
    }


def _decay_text(best: Point, steps: int | None) -> str:
    known = _units(best, steps)
    if not best.amount:
        return "The decay in every unit: weight_decay=0, decay=0, normalized_decay=0, or an infinite timescale."
    texts = (
        f"{name}={known['decay']:.3g}*sqrt(steps)" if value is None else f"{name}={value:.4g}"
        for name, value in known.items()
    )
    return f"The decay in every unit: {', '.join(texts)}."


def _row(point: Point, best: Point, noise: Noise | None) -> Json:
    row = {"lr": point.lr, "weight_decay": point.amount, "seeds": len(point.scores)}
    if point.diverged or point is best:
        return row | {"loss": None if point.diverged else fmean(point.scores), "gap": None, "margin": None}
    margin = noise and noise.gap(0, min(len(point.scores), len(best.scores))).margin
    return row | {"loss": fmean(point.scores), "gap": point.above(best), "margin": margin}


def _gap_text(row: Json) -> str:
    if row["gap"] is None:
        return ""
    return f"{row['gap']:+.2g}" + (f" ± {row['margin']:.2g}" if row["margin"] else "")


def _drawings(request: Request, points: list[Point], best: Point, ties: list[Point]) -> Iterator[Drawing]:
    if len(points) < 2:
        return
    unit = "weight_decay" if request.is_grid else "decay λ = lr · weight_decay"
    tiles = [
        Tile(
            *_on_axes(point, request)[:2],
            value=None if point.diverged else point.above(best),
            mark="best" if point == best else "tie" if point in ties else None,
        )
        for point in points
    ]
    gaps = [tile.value for tile in tiles if tile.value is not None]
    columns, rows = len({tile.amount for tile in tiles}), len({tile.lr for tile in tiles})
    figure = Figure((min(14, 3 + 0.7 * columns), min(10, 1.5 + 0.5 * rows)), layout="constrained")
    axes = figure.add_subplot()
    heatmap(axes, tiles, Normalize(min(gaps), max(2 * median(gaps), min(gaps) + 1e-9)), "loss above the choice's")
    axes.set(xlabel=unit)
    caption = (
        "How far each loss is above the choice's, on the seeds that both have; darker is lower. The star is the "
        "choice, rings tie with it, a cross diverged, and an empty cell was not run."
    )
    yield Drawing("heatmaps", "Rate against decay", caption, figure)
    caption = "Every run that did not diverge, against its rate and against its decay. Runs with no decay are dashed."
    yield Drawing("slices", "The runs", caption, _slices(points, best))


def _slices(points: list[Point], best: Point) -> Figure:
    figure, (left, right) = chart(2)
    others = [point for point in points if point != best]
    for index, (label, group, marker) in enumerate([("other settings", others, "o"), ("the choice", [best], "*")]):
        runs = [(point, loss) for point in group for loss in point.scores if loss < math.inf]
        style: Json = {"color": colour(index), "markersize": 6 + 7 * index, "alpha": 0.8}
        left.plot([point.lr for point, _ in runs], [loss for _, loss in runs], marker, label=label, **style)
        decayed = [(point.lr * point.amount, loss) for point, loss in runs if point.amount]
        right.plot([decay for decay, _ in decayed], [loss for _, loss in decayed], marker, **style)
        for loss in (loss for point, loss in runs if not point.amount):
            right.axhline(loss, color=colour(index), linestyle="--", linewidth=1)
    left.set(xlabel="rate α", ylabel="validation loss")
    right.set(xlabel="decay λ = lr · weight_decay")
    return finished(figure, logarithmic="xy")
