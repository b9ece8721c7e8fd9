"""CIFAR-10 and ImageNet32x32 in the files that their authors publish, packed or unpacked."""

import hashlib
import io
import os
import shutil
import tarfile
import urllib.request
import zipfile
from collections.abc import Iterator
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple
from urllib.error import HTTPError

import filelock
import numpy as np
from tqdm import tqdm

from dwindle.study.data.pickles import read_pickle
from dwindle.study.data.source import Source, Split

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR_MD5 = {
    "cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530",
    "cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a",
}
PUBLISHED = ("cifar-10-binary", "cifar-10-python", "cifar-10-batches", "imagenet32_")  # How their names begin.


class Layout(NamedTuple):
    name: str
    files: tuple[str, ...]  # The training files, and then the test file.
    classes: tuple[str, ...]
    first_label: int
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    top: int


CIFAR = Layout(
    "CIFAR-10",
    (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
    ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    first_label=0,
    statistics=((125.3, 123.0, 113.9), (63.0, 62.1, 66.7)),
    top=1,
)
IMAGENET = Layout(
    "ImageNet32x32",
    (*(f"train_data_batch_{number}" for number in range(1, 11)), "val_data"),
    tuple(str(label) for label in range(1, 1001)),
    first_label=1,
    statistics=((122.7, 116.65, 104.0), (255.0, 255.0, 255.0)),
    top=5,
)
LAYOUTS = {
    name + suffix: layout for layout in (CIFAR, IMAGENET) for name in layout.files for suffix in ("", ".bin", ".npz")
}


def home() -> Path:
    return Path(os.environ.get("DWINDLE_DATA") or "~/.cache/dwindle").expanduser()


def cifar10() -> Source:
    home().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home() / ".lock"):  # Under torchrun every process comes here at once.
        path = next((home() / name for name in CIFAR_MD5 if (home() / name).exists()), None) or _download()
    if not _is_intact(path, path.name):
        raise ValueError(f"{path} does not have the official MD5: delete it, and it will be downloaded again")
    return read_official([path])


def imagenet32() -> Source:
    folder = home() / "imagenet32"
    if not (files := official_files(folder)):
        raise ValueError(
            "ImageNet32x32 cannot be downloaded without an account. Get its training and validation "
            f"archives from image-net.org and put them in {folder}, or give their folder as the data"
        )
    return read_official(files)


def official_files(folder: Path) -> list[Path]:
    """The official batches in `folder` or one level down, or else the official archives in it."""
    packed = [path for path in folder.glob("*") if path.name.lower().startswith(PUBLISHED)]
    batches = [place / name for place in (folder, *sorted(packed)) for name in LAYOUTS if (place / name).is_file()]
    return batches or sorted(path for path in packed if path.suffix in (".gz", ".tar", ".zip"))


def is_batch_or_archive(path: Path) -> bool:
    """A damaged archive counts, so that the error is about the damage."""
    return path.name in LAYOUTS or path.suffix.lower() in (".gz", ".tgz", ".tar", ".zip") or tarfile.is_tarfile(path)


def read_official(paths: list[Path]) -> Source:
    batches: dict[str, Split] = {}
    for path in paths:
        place = str(path)
        try:
            for name, file in _members(path):
                place = str(path) if name == path.name else f"{name} in {path}"
                batches[PurePosixPath(name).stem] = _batch(name, file)
        except Exception as error:  # A damaged archive or pickle can raise almost anything.
            raise ValueError(f"{place} cannot be read: {error}") from error
    if not batches:
        raise ValueError(f"{paths[0]} is not CIFAR-10 or ImageNet32x32: unpack other images and give their folder")
    layout = LAYOUTS[next(iter(batches))]
    if batches.keys() - layout.files:
        raise ValueError(f"{paths[0].parent} holds both CIFAR-10 and ImageNet32x32: give each a folder")
    if missing := [name for name in layout.files if name not in batches]:
        raise ValueError(f"{paths[0].parent} lacks these files of {layout.name}: {', '.join(missing)}")
    *train, test = (batches[name] for name in layout.files)
    whole = Split(*map(np.concatenate, zip(*train, strict=True)))
    return Source(layout.classes, whole, test, statistics=layout.statistics, top=layout.top)


def _members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The batches in a file. Archives are read in place, so no name inside one ever becomes a path."""
    if path.name in LAYOUTS:
        yield path.name, io.BytesIO(path.read_bytes())
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as bundle:
            for entry in bundle.namelist():
                if (name := PurePosixPath(entry).name) in LAYOUTS:
                    yield name, io.BytesIO(bundle.read(entry))
    else:
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                if (name := PurePosixPath(member.name).name) in LAYOUTS and (file := archive.extractfile(member)):
                    yield name, io.BytesIO(file.read())


def _batch(name: str, file: IO[bytes]) -> Split:
    if name.endswith(".bin"):
        records = np.frombuffer(file.read(), np.uint8).reshape(-1, 1 + 3072)
        pixels, given = records[:, 1:], records[:, 0]
    else:
        content = np.load(file, allow_pickle=False) if name.endswith(".npz") else read_pickle(file)
        pixels, given = content["data"], content["labels"]
    layout = LAYOUTS[name]
    labels = np.asarray(given, dtype=np.int64) - layout.first_label
    if pixels.dtype != np.uint8 or pixels.shape != (len(labels), 3072):
        raise ValueError("it does not hold one 32×32 colour image for each label")
    if labels.min() < 0 or labels.max() >= len(layout.classes):
        raise ValueError(f"its labels are not {layout.name}'s {len(layout.classes)}, counted from {layout.first_label}")
    return Split(np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), labels)


def _download() -> Path:
    """Keeps what has arrived, and asks for the rest the next time."""
    path = home() / next(iter(CIFAR_MD5))
    url, partial = CIFAR_URL + path.name, path.with_suffix(".partial")
    have = partial.stat().st_size - 1 if partial.exists() else 0  # Less a byte: an empty range would be refused.
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have > 0 else {})
    try:
        with urllib.request.urlopen(request, timeout=60) as response, partial.open("ab") as file:
            file.truncate(have if response.status == HTTPStatus.PARTIAL_CONTENT else 0)
            with tqdm.wrapattr(response, "read", total=response.length, desc=path.name) as shown:
                shutil.copyfileobj(shown, file)
            if response.length:
                raise OSError(f"the connection closed with {response.length:,} bytes to go")
        if not _is_intact(partial, path.name):
            partial.unlink()
            raise OSError("what arrived does not have the official MD5")
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError):
            error.close()  # It holds the connection.
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                partial.unlink()
        raise OSError(f"cannot download {url} ({error}): try again, or put that file in {home()}") from error
    return partial.replace(path)


def _is_intact(path: Path, name: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest() == CIFAR_MD5[name]
