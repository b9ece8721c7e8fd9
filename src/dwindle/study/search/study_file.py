"""Reads a study file into panels, each a grid of rates and decays for one optimizer."""

import itertools
import math
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dwindle.study.settings import (
    DECAYS,
    NAMED_DATA,
    OPTIMIZERS,
    OPTIONS,
    BadSetting,
    Settings,
    checked,
    named_data,
    require_effect,
    settle,
    suggestion,
    written,
)

VERSION = 1
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("studies").glob("*.toml"))}
OWN_KEYS = ("version", "title", "seeds", "best_seeds", "grid", "optimizers")
MOST_RUNS, MOST_PANELS, MOST_BYTES = 100_000, 100, 1_000_000

Table = tuple[str, ...]  # The keys that lead to a table of the file.


class Panel(NamedTuple):
    label: str  # The name of its table under [optimizers].
    condition: str  # The values that it takes of any other setting that the file varies.
    cells: tuple[Settings, ...]

    @property
    def title(self) -> str:
        return f"{self.label}, {self.condition}" if self.condition else self.label


class Study(NamedTuple):
    name: str
    title: str
    text: str
    panels: list[Panel]
    seeds: list[int]
    best_seeds: list[int]  # Further seeds, for each panel's best cell alone.


class Axis(NamedTuple):
    values: list[Any]
    table: Table


class Mistake(Exception):
    def __init__(self, table: Table, key: str, problem: str) -> None:
        self.table, self.key, self.problem = table, key, problem


def read_study(name: str, data: str | None = None) -> Study:
    """A built-in study or a file. `data` replaces the data that the file gives at its top or in [grid]."""
    path = BUILT_IN.get(name, Path(name))
    if not path.is_file():
        raise ValueError(f"{name} is neither a file nor a built-in study{suggestion(name, BUILT_IN)}")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES:,} bytes, too large for a study file")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return _study(path, text, tomllib.loads(text), data)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except Mistake as mistake:
        inside = f" in [{'.'.join(mistake.table)}]" if mistake.table else ""
        line = _line(text, mistake.table, mistake.key)
        raise ValueError(f"{path}{line}: {mistake.key}{inside} {mistake.problem}") from None


def _study(path: Path, text: str, content: dict[str, Any], data: str | None) -> Study:
    if content.get("version", VERSION) != VERSION:
        raise Mistake((), "version", f"is {content['version']!r}, and this dwindle reads version {VERSION}")
    title = content.get("title", path.stem)
    if not isinstance(title, str):
        raise Mistake((), "title", "must be text in quotes")
    seeds = _values((), "seeds", content.get("seeds", [0]), "seed")
    best_seeds = _values((), "best_seeds", content["best_seeds"], "seed") if content.get("best_seeds") else []

    shared = _axes((), {key: value for key, value in content.items() if key not in OWN_KEYS}, path)
    for key, axis in _axes(("grid",), _table((), "grid", content.get("grid", {})), path).items():
        if key in shared:
            raise Mistake(("grid",), key, "is also at the top of the file: keep one")
        shared[key] = axis
    if data:
        shared["data"] = Axis([data], ())
    if not content.get("optimizers"):
        raise Mistake((), "optimizers", "is missing: add a table such as [optimizers.AdamW]")

    arms = {
        label: _arm(label, own, shared, path) for label, own in _table((), "optimizers", content["optimizers"]).items()
    }
    runs = len(seeds) * sum(math.prod(len(axis.values) for axis in axes.values()) for axes in arms.values())
    if runs + len(best_seeds) * len(arms) > MOST_RUNS:
        raise Mistake((), "grid", f"and seeds make over {MOST_RUNS:,} runs: use fewer values")
    panels = [panel for label, axes in arms.items() for panel in _panels(label, axes)]
    if len(panels) > MOST_PANELS:
        raise Mistake((), "grid", f"makes {len(panels)} heatmaps, and a report holds {MOST_PANELS}: split the study")
    _require_effect(shared, panels)
    for label, axes in arms.items():
        own = {key: axis for key, axis in axes.items() if key not in shared}
        _require_effect(own, [panel for panel in panels if panel.label == label])
    return Study(path.stem, title, text, panels, seeds, [seed for seed in best_seeds if seed not in seeds])


def _arm(label: str, content: Any, shared: dict[str, Axis], path: Path) -> dict[str, Axis]:
    """One optimizer's settings. Its own replace the shared ones, and its decay does so whatever the unit."""
    table = ("optimizers", label)
    own = _axes(table, _table(("optimizers",), label, content), path)
    if "optimizer" not in own:
        try:
            own["optimizer"] = Axis([checked("optimizer", label)], table)
        except BadSetting:
            hint = 'To keep it as a label, add optimizer = "..." below it'
            problem = f"is not an optimizer{suggestion(label, OPTIMIZERS)} {hint}"
            raise Mistake(("optimizers",), label, problem) from None
    replaced = DECAYS if own.keys() & DECAYS else ()
    return {key: axis for key, axis in shared.items() if key not in replaced} | own


def _panels(label: str, axes: dict[str, Axis]) -> Iterator[Panel]:
    inner = {key: sorted(axis.values) for key, axis in axes.items() if key in ("lr", *DECAYS)}
    outer = {key: axis.values for key, axis in axes.items() if key not in inner}
    seen = set()
    for fixed in _crossed(outer):
        try:
            cells = tuple(settle({"validation": 0.1} | fixed | cell) for cell in _crossed(inner))
        except BadSetting as error:
            raise Mistake(axes[error.name].table, error.name, error.problem) from None
        if cells not in seen:  # A varied setting may have no effect on this optimizer.
            seen.add(cells)
            varied = [key for key in outer if len(outer[key]) > 1 and getattr(cells[0], key) is not None]
            yield Panel(label, ", ".join(_phrase(key, fixed[key]) for key in varied), cells)


def _phrase(key: str, value: Any) -> str:
    if key == "data":
        return Path(value).name
    return value if key in ("schedule", "network", "optimizer", "precision") else f"{key} {written(value)}"


def _crossed(lists: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))


def _axes(table: Table, content: dict[str, Any], path: Path) -> dict[str, Axis]:
    axes = {}
    for key, given in content.items():
        if key == "seed":
            raise Mistake(table, key, "is written seeds = [0, 1, 2], at the top of the file")
        if key in OWN_KEYS:
            raise Mistake(table, key, "belongs at the top of the file, above the first [table]")
        if key == "optimizer" and table[:1] != ("optimizers",):
            raise Mistake(table, key, "is written as a table for each one, such as [optimizers.AdamW]")
        if key not in OPTIONS:
            raise Mistake(table, key, f"is not a setting{suggestion(key, [*OWN_KEYS, *OPTIONS])}")
        values = _values(table, key, given, key)
        if key == "data":
            values = [named_data(value, path.parent) or _beside(path, table, value) for value in values]
        axes[key] = Axis(values, table)
    return axes


def _beside(path: Path, table: Table, data: str) -> str:
    place = (path.parent / Path(data).expanduser()).absolute()
    if not place.exists():
        raise Mistake(table, "data", f"is not one of {', '.join(NAMED_DATA)}, and there is nothing at {place}")
    return str(place)


def _values(table: Table, key: str, given: Any, setting: str) -> list[Any]:
    if given == []:
        raise Mistake(table, key, "is an empty list: give a value")
    several = isinstance(given, list) and (OPTIONS[setting].kind is not tuple or isinstance(given[0], list))
    try:
        return list(dict.fromkeys(checked(setting, value) for value in (given if several else [given])))
    except BadSetting as error:
        raise Mistake(table, key, error.problem) from None


def _table(table: Table, key: str, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict):
        example = "optimizers.AdamW" if key == "optimizers" else ".".join([*table, key])
        raise Mistake(table, key, f"must be written as a table, such as [{example}]")
    return content


def _require_effect(axes: dict[str, Axis], panels: list[Panel]) -> None:
    try:
        require_effect(axes, (panel.cells[0] for panel in panels))
    except BadSetting as error:
        raise Mistake(axes[error.name].table, error.name, error.problem) from None


def _line(text: str, table: Table, key: str) -> str:
    """Where a key is written, which tomllib does not tell. Empty if it is missing or in an inline table."""
    current = ""
    for number, line in enumerate(text.split("\n"), 1):
        bare = re.sub(r"""["'\s]""", "", line)
        if header := re.match(r"\[+([^\]]*)\]", bare):
            current = header[1]
        found = current if header else f"{current}.{bare.partition('=')[0]}".lstrip(".")
        if found == re.sub(r"""["'\s]""", "", ".".join([*table, key])):
            return f", line {number}"
    return ""
