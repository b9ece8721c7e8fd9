"""The finished runs in a folder, each a JSON file of its own, and the table of them."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from dwindle.study.runs.files import write

FIGURES = ("heatmaps", "curves", "generalization", "restarts", "budgets", "slices")
RECORD_FILE = "result.json"

type Json = dict[str, Any]


class Finished(Protocol):
    @property
    def key(self) -> str:
        """Equal for two runs only if one can stand for the other."""

    def as_dict(self) -> Json: ...


class Store[R: Finished]:
    def __init__(self, out: Path, parse: Callable[[Json], R]) -> None:
        self.out, self.parse = out, parse
        self.records: dict[str, R] = {}
        self.read_new()
        table = out / "results.csv"
        if not self.records and not (table.exists() and table.read_bytes().startswith(b"version,run,")):
            for name in "results.csv", "report.html", *(f"{figure}.png" for figure in FIGURES):
                if (out / name).exists():
                    raise ValueError(f"{out} holds a {name} from elsewhere: give another --out")

    def read_new(self) -> None:
        for folder in self.out.glob("runs/*"):
            if folder.name not in self.records and (record := read_record(folder, self.parse)):
                self.records[record.key] = record

    def folder(self, key: str) -> Path:
        return self.out / "runs" / key

    def add(self, record: R) -> None:
        write_record(self.folder(record.key), record)
        self.records[record.key] = record

    def write_table(self, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
        text = io.StringIO()
        table = csv.DictWriter(text, ("version", "run", *columns), lineterminator="\n")
        table.writeheader()
        table.writerows({"version": 1} | {name: _inert(value) for name, value in row.items()} for row in rows)
        write(self.out / "results.csv", text.getvalue().encode(errors="replace"))


def read_record[R](folder: Path, parse: Callable[[Json], R]) -> R | None:
    if not (path := folder / RECORD_FILE).exists():
        return None
    try:
        return parse(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        raise unreadable(path, error) from error


def write_record(folder: Path, record: Finished) -> None:
    write(folder / RECORD_FILE, json.dumps(record.as_dict(), allow_nan=False).encode())


def unreadable(path: Path, error: Exception) -> ValueError:
    reason = str(error).partition("\n")[0].partition(". ")[0]
    return ValueError(
        f"{path} cannot be read ({reason}): move it away to run that training again, or give another --out"
    )


def _inert(value: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
