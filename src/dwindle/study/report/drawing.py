"""What the figures of every report share."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.typing import ColorType


class Drawing(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


class Tile(NamedTuple):
    lr: float
    amount: float | None
    value: float | None  # None if it diverged.
    mark: str | None  # "best" or "tie".


def heatmap(axes: Axes, tiles: Sequence[Tile], scale: Normalize, name: str) -> None:
    """A setting with no tile stays blank."""
    rates = sorted({tile.lr for tile in tiles})
    amounts = sorted({tile.amount for tile in tiles}, key=lambda amount: amount or 0)
    values = np.full((len(rates), len(amounts)), np.nan)
    for tile in tiles:
        x, y = amounts.index(tile.amount), rates.index(tile.lr)
        if tile.value is None:
            axes.plot(x, y, "x", color="0.3")
            continue
        values[y, x] = tile.value
        ink = "white" if scale(tile.value) < 0.55 else "black"
        if max(values.shape) <= 20:
            text = f"{tile.value:.3f}" if 0.01 <= abs(tile.value) < 1 else f"{tile.value:.3g}"
            axes.text(x, y - 0.12, text, ha="center", va="center", fontsize=8, color=ink)
        if tile.mark == "best":
            axes.plot(x, y + 0.24, "*", color="white", markeredgecolor="black", markeredgewidth=0.6, markersize=12)
        elif tile.mark:
            axes.plot(x, y + 0.25, "o", color=ink, fillstyle="none", markersize=5)
    colours = mpl.colormaps["viridis"].with_extremes(bad="0.93")
    image = axes.imshow(values, cmap=colours, norm=scale, origin="lower", aspect="auto")
    axes.figure.colorbar(image, ax=axes, label=name, extend="max")
    labels = ["" if amount is None else f"{amount:.3g}" for amount in amounts]
    axes.set_xticks(range(len(amounts)), labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=9)
    axes.set_yticks(range(len(rates)), [f"{rate:.3g}" for rate in rates], fontsize=9)
    axes.set(ylabel="rate α")


def chart(columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, 4.6), layout="constrained")
    return figure, list(figure.subplots(1, columns, squeeze=False)[0])


def finished(figure: Figure, logarithmic: str) -> Figure:
    for axes in figure.axes:
        for name in logarithmic:
            if 0 < getattr(axes.dataLim, f"{name}min") < np.inf:  # An error of 0 has no logarithm.
                axes.set(**{f"{name}scale": "log"})
    for axes in figure.axes:
        axes.grid(alpha=0.25, which="major")
        axes.spines[["top", "right"]].set_visible(False)
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            if axis.get_scale() == "log" and high < 100 * low:  # Powers of ten alone would be too few.
                axis.set_major_locator(
                    ticker.LogLocator(subs=(1, 2, 5)) if high > 5 * low else ticker.MaxNLocator(6, steps=[1, 2, 5])
                )
                axis.set_major_formatter("{x:g}")
                axis.set_minor_locator(ticker.NullLocator())
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def colour(index: int) -> ColorType:
    return mpl.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def drawable(text: str) -> bool:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(character)) for character in text)


def wrapped(text: str) -> str:
    """A user's words as a label. Matplotlib reads $...$ as mathematics, and hides a label that begins with _."""
    return " " + textwrap.fill(text, 34, max_lines=3, placeholder="…").replace("$", r"\$")
