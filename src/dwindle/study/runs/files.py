"""Files that survive a kill or a full disk, and a lock on the folder that holds them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock


def write(path: Path, content: bytes) -> None:
    """The new file takes the place of the old only once all of it is on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(
            f"cannot write {path}: {error.strerror}. What was saved before is intact: "
            "put this right and run the same command again"
        ) from error


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keeps a second command out of `folder`. The system releases the lock if this process is killed."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file: give --out a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise OSError(f"another dwindle command is writing to {folder}: wait for it, or give another --out") from None
    with lock:
        yield
