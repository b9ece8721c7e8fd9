"""The picture of a watch's history."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dwindle.tools.watch.reading import Row

try:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("a plot needs matplotlib: pip install matplotlib") from error

# A title, what was measured, and what to hold it against.
_PANELS = (
    ("Weight norm (dashed: equilibrium)", "norm", "equilibrium_norm"),
    ("Shrink applied in a step (dashed: asked)", "applied", "asked"),
    ("Turn in a step, radians (dashed: equilibrium)", "turn", "equilibrium_turn"),
)


def draw(history: Sequence[Row], patterns: str | Iterable[str] | None) -> Figure:
    if not history:
        raise ValueError("there is no reading to plot yet: the first comes with the optimizer's next step")
    layers = defaultdict(list)
    for row in history:
        layers[row["layer"]].append(row)
    if patterns is None:
        names = [name for name, rows in layers.items() if any(row["asked"] for row in rows)] or list(layers)
    else:
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        names = [name for name in layers if any(fnmatchcase(name, pattern) for pattern in listed)]
        if not names:
            raise ValueError(f"layers={patterns!r} matches no watched layer; one is called {next(iter(layers))!r}")

    figure = Figure(figsize=(14, 4.5), layout="constrained")
    colors = colormaps["viridis"].resampled(len(names) + 1)
    for axes, (title, measured, reference) in zip(figure.subplots(1, 3), _PANELS, strict=True):
        handles = []
        for i, name in enumerate(names):
            steps, values, references = ([row[key] for row in layers[name]] for key in ("step", measured, reference))
            handles += axes.plot(steps, values, ".-", color=colors(i), linewidth=1, markersize=3)
            axes.plot(steps, references, "--", color=colors(i), linewidth=1)
        low, high = axes.dataLim.intervaly
        if 0 < low <= high:  # A decay that was lost is 0, and has to show.
            axes.set(yscale="log", ylim=(low / 2, high * 2))
        axes.set(title=title, xlabel="step")
    spacing = -(-len(names) // 12)  # Colors run in the model's order, so a dozen names place the rest.
    figure.legend(handles[::spacing], names[::spacing], loc="outside lower center", ncols=4, frameon=False)
    return figure
