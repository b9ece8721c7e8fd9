"""What a run leaves behind: its record, and until it finishes its checkpoint."""

import hashlib
import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dwindle.study.data.selection import Selection
from dwindle.study.runs.store import Json, read_record, unreadable, write_record
from dwindle.study.settings import Settings, later_defaults

VERSION = 1  # Of records and checkpoints.

type Checkpoint = dict[str, Any]  # As `Run.checkpoint` makes it.


class Evaluation(NamedTuple):
    """Errors are fractions. A loss that is not finite, or a split with no images, gives None."""

    step: int
    epoch: float
    seconds: float  # Of training, on the clock: runs that share a GPU each count all of it.
    cycle_ended: bool
    diverged: bool
    train_loss: float | None
    validation_error: float | None
    validation_loss: float | None
    test_error: float | None
    test_loss: float | None


class Record(NamedTuple):
    settings: Settings
    data_name: str
    fingerprint: str
    top: int
    epoch_steps: int
    ran_in: str  # The precision that was used.
    history: list[Evaluation]

    @property
    def key(self) -> str:
        return run_key(self.settings, self.fingerprint)

    @property
    def diverged(self) -> bool:
        return self.history[-1].diverged

    @property
    def result(self) -> Evaluation:
        """That of the weights to keep: those at the end of the last full cycle, or else the last."""
        return next((row for row in reversed(self.history) if row.cycle_ended and not row.diverged), self.history[-1])

    def as_dict(self) -> Json:
        history = [row._asdict() for row in self.history]
        return {"version": VERSION, **self._asdict(), "settings": vars(self.settings), "history": history}

    @classmethod
    def from_dict(cls, content: Json) -> "Record":
        if content["version"] != VERSION:
            raise ValueError(f"its format is version {content['version']}, and this dwindle reads {VERSION}")
        if "history" not in content:
            raise ValueError("it is not a run of dwindle train or study")
        stored = content["settings"] | ({"betas": tuple(betas)} if (betas := content["settings"].get("betas")) else {})
        settings = Settings(**later_defaults(stored["optimizer"]) | stored)
        history = [Evaluation(**row) for row in content["history"]]
        return cls(*(content[name] for name in cls._fields))._replace(settings=settings, history=history)


def identity(settings: Settings, fingerprint: str) -> dict[str, object]:
    """All that decides a run's result. The fingerprint stands for every setting that selects the images."""
    chosen = {name: value for name, value in vars(settings).items() if name not in Selection._fields}
    return chosen | {"images": fingerprint}


def run_key(settings: Settings, fingerprint: str) -> str:
    """The name of a run's folder. Settings newer than the format count only off their defaults, so old names hold."""
    defaults = later_defaults(settings.optimizer).items()
    named = {name: value for name, value in identity(settings, fingerprint).items() if (name, value) not in defaults}
    content = json.dumps([VERSION, named], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def pack(content: Mapping[str, object]) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def unpack(content: bytes) -> Checkpoint:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint_file = path, path / "checkpoint.pt"

    def record(self) -> Record | None:
        """The finished run's record."""
        return read_record(self.path, Record.from_dict)

    def checkpoint(self) -> Checkpoint | None:
        if not self.checkpoint_file.exists():
            return None
        try:
            checkpoint = unpack(self.checkpoint_file.read_bytes())
            Record.from_dict(checkpoint["record"])
        except (ValueError, LookupError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise unreadable(self.checkpoint_file, error) from error
        return checkpoint

    def finish(self, record: Record) -> None:
        write_record(self.path, record)
        self.checkpoint_file.unlink(missing_ok=True)
