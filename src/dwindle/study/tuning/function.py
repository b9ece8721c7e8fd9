"""The user's function: found in a file, checked, called, and sent to workers."""

import inspect
import numbers
import sys
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cloudpickle

from dwindle.study.settings import suggestion
from dwindle.study.tuning.fingerprint import changed, describe, digest
from dwindle.study.tuning.losses import Trial

type Train = Callable[..., object]

NOTE = "dwindle.tune stopped"  # How the note on an error from the user's code begins.


class InFile(NamedTuple):
    """Workers run the file's text again. That needs no shared disk, and nothing in it has to pickle."""

    path: Path
    source: bytes
    name: str

    @classmethod
    def read(cls, target: str) -> "InFile":
        file, _, name = (f"{target}:train" if target.lower().endswith(".py") else target).rpartition(":")
        if not file.lower().endswith(".py"):
            raise ValueError(f"give a Python file and a function in it, as in model.py:train, not {target!r}")
        if not (path := Path(file).expanduser()).is_file():
            raise ValueError(f"there is no file {file}")
        return cls(path.absolute(), path.read_bytes(), name)

    def load(self) -> Train:
        """Runs the file as an import would, so its `if __name__ == "__main__"` block stays out."""
        stem = self.path.stem
        module = ModuleType(f"{stem}_tuned" if stem in sys.modules or stem == "__main__" else stem)
        module.__file__, sys.modules[module.__name__] = str(self.path), module
        sys.path.insert(0, str(self.path.parent))
        arguments, sys.argv = sys.argv, [str(self.path)]  # A file that parses its arguments gets its defaults.
        try:
            exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            error.add_note(f"{NOTE} while it loaded {self.path}.")
            raise
        finally:
            sys.argv = arguments
        if not callable(function := getattr(module, self.name, None)):
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
            raise ValueError(f"{self.path} has no function {self.name}{suggestion(self.name, own) if own else ''}")
        return function


class Parcel(NamedTuple):
    """A function on its way to the workers."""

    fingerprint: str
    content: bytes

    @classmethod
    def of(cls, train: Train | InFile) -> "Parcel":
        try:
            content = cloudpickle.dumps(train)
        except Exception as error:  # An object's own pickling can raise anything.
            raise ValueError(
                f"the function cannot be sent to other processes ({error}): make that object inside the function, "
                "use `dwindle tune file.py:train`, or leave out workers"
            ) from error
        return cls(digest(content), content)


class Outcome(NamedTuple):
    loss: float
    seconds: float
    changes: set[str]  # What the function itself changed of the things that it uses: its state, not its settings.


def name_of(train: object) -> str:
    name = name_of(train.func) if isinstance(train, partial) else getattr(train, "__name__", "")
    return name if name.isidentifier() else "train"


def call_text(train: object, trial: Trial) -> str:
    return f"{name_of(train)}(lr={trial.lr!r}, weight_decay={trial.weight_decay!r}, seed={trial.seed})"


def require_signature(train: object) -> None:
    if not callable(train):
        raise TypeError(f"train must be a function, not {train!r}: pass it without calling it")
    try:
        inspect.signature(train).bind(lr=1.0, weight_decay=0.0, seed=0)
    except TypeError as error:
        raise ValueError(
            f"{name_of(train)} must take lr, weight_decay and seed as keywords, and need no more ({error})"
        ) from None


def attempt(train: Train, trial: Trial) -> Outcome:
    before, began = describe(train), time.monotonic()
    try:
        loss = _loss(train(**trial._asdict()))
    except (Exception, SystemExit) as error:
        error.add_note(f"{NOTE} in {call_text(train, trial)}.")
        raise
    return Outcome(loss, time.monotonic() - began, changed(before, describe(train)))


def attempt_in_worker(parcel: Parcel, trial: Trial) -> Outcome | str:
    """An error comes back as its traceback's text, since the user's own class of error may not unpickle."""
    try:
        return attempt(_unpacked(parcel), trial)
    except (Exception, SystemExit):
        return traceback.format_exc()


def is_users(error: BaseException) -> bool:
    return any(note.startswith(NOTE) for note in getattr(error, "__notes__", ()))


@cache
def _unpacked(parcel: Parcel) -> Train:
    train = cloudpickle.loads(parcel.content)
    return train.load() if isinstance(train, InFile) else train


def _loss(returned: object) -> float:
    """A number, or an array of any framework that holds just one."""
    shape = getattr(returned, "shape", None)
    value = returned
    if shape is not None and all(side == 1 for side in shape):
        value = returned.item() if hasattr(returned, "item") else float(returned)  # type: ignore[arg-type]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        found = f"{returned!r:.200}" if shape is None else f"a {type(returned).__name__} of shape {tuple(shape)}"
        raise TypeError(f"the function returned {found}: it must return one number, the validation loss")
    return float(value)
