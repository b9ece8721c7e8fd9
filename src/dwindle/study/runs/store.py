"""The finished runs in a study's folder, and the table of them."""

import csv
import io
from pathlib import Path

from dwindle.study.runs.files import write
from dwindle.study.runs.records import Evaluation, Record, RunFolder
from dwindle.study.settings import OPTIONS

FIGURES = ("heatmaps", "curves", "generalization", "restarts", "budgets")
COLUMNS = ("version", "run", *OPTIONS, "images", "top", "ran_in", "result", *Evaluation._fields)


class Results:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.records: dict[str, Record] = {}
        self.read_new()
        table = out / "results.csv"
        if not self.records and not (table.exists() and table.read_bytes().startswith(b"version,run,")):
            for name in "results.csv", "report.html", *(f"{figure}.png" for figure in FIGURES):
                if (out / name).exists():
                    raise ValueError(f"{out} holds a {name} from elsewhere: give another --out")

    def read_new(self) -> None:
        for folder in map(RunFolder, self.out.glob("runs/*")):
            if folder.path.name not in self.records and (record := folder.record()):
                self.records[record.key] = record

    def folder(self, key: str) -> RunFolder:
        return RunFolder(self.out / "runs" / key)

    def add(self, record: Record) -> None:
        self.folder(record.key).finish(record)
        self.records[record.key] = record

    def write_table(self) -> None:
        """A row for each evaluation of each run. `result` marks the one that stands for its run."""
        text = io.StringIO()
        table = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        table.writeheader()
        for key, record in sorted(self.records.items()):
            name = record.data_name
            run = vars(record.settings) | {"version": 1, "run": key, "images": record.fingerprint}
            # A spreadsheet would run a folder's name that begins like a formula.
            run |= {
                "data": f"'{name}" if name[:1] in "=+-@\t\r" else name,
                "top": record.top,
                "ran_in": record.ran_in,
            }
            result = record.history[-1] if record.diverged else record.result
            table.writerows(run | row._asdict() | {"result": row is result} for row in record.history)
        write(self.out / "results.csv", text.getvalue().encode(errors="replace"))
