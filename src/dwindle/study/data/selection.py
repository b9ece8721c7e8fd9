"""The images that a run uses: found, split, cut down and resized, the same way for every seed."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from dwindle.study.data import folders, official
from dwindle.study.data.source import Source, Split
from dwindle.study.settings import NAMED_DATA, Settings

TEST_FRACTION = 0.2  # Held out where the data has no test split.


class Selection(NamedTuple):
    """The settings that decide which pixels a run sees."""

    data: str
    image_size: int
    train_size: int | None
    eval_size: int | None
    validation: float

    @classmethod
    def of(cls, settings: Settings) -> "Selection":
        return cls(*(getattr(settings, name) for name in cls._fields))


class Data(NamedTuple):
    name: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    mean: tuple[float, ...]
    std: tuple[float, ...]
    top: int
    fingerprint: str  # Of the content, so that moved data is the same data and edited data is not.

    def epoch_steps(self, settings: Settings) -> int:
        return math.ceil(len(self.train.labels) / settings.batch_size)

    def batch(self, settings: Settings) -> int:
        """The images in an epoch's smallest batch."""
        return len(self.train.labels) // self.epoch_steps(settings)

    def eval_steps(self, settings: Settings) -> int:
        return max(1, round(settings.eval_every * self.epoch_steps(settings)))


def load(selection: Selection) -> Data:
    source = _source(selection.data)
    rest = _order(source.train.labels)
    held = []
    for given, fraction in (source.test, TEST_FRACTION), (source.validation, selection.validation):
        if given:
            held.append(given.take(_order(given.labels)[: selection.eval_size]))
        else:
            kept = len(rest) - math.ceil(round(len(rest) * fraction, 6))
            held.append(source.train.take(rest[kept:][: selection.eval_size]))
            rest = rest[:kept]
    if len(rest) < np.unique(source.train.labels).size:
        raise ValueError(f"{selection.data} has too few images to train on every class once some are held out")
    chosen = source.train.take(rest[: selection.train_size]), *reversed(held)
    splits = [Split(_pixels(split.images, selection.image_size), split.labels) for split in chosen]
    train, validation, test = splits
    mean, std = source.statistics or _statistics(train.images)
    digest = hashlib.sha256(repr((len(source.classes), mean, std, source.top)).encode())
    for split in splits:
        digest.update(repr(split.images.shape).encode())
        digest.update(split.images.reshape(-1).data)
        digest.update(split.labels.astype("<i8").tobytes())
    name = selection.data if selection.data in NAMED_DATA else Path(selection.data).resolve().name
    return Data(name, source.classes, train, validation, test, mean, std, source.top, digest.hexdigest()[:16])


def _source(data: str) -> Source:
    if data in NAMED_DATA:
        return {"digits": _digits, "cifar10": official.cifar10, "imagenet32": official.imagenet32}[data]()
    path = Path(data).expanduser()
    if not path.exists():
        raise ValueError(
            f"there is no data at {data}: give a folder of images by class, or one of {', '.join(NAMED_DATA)}"
        )
    if path.is_file() and not official.is_batch_or_archive(path):
        raise ValueError(
            f"{data} is neither a folder of images by class nor an archive of CIFAR-10 or ImageNet32x32, and only "
            "those are read. For tables, text or your own model, use `dwindle tune`"
        )
    files = [path] if path.is_file() else official.official_files(path)
    return official.read_official(files) if files else folders.read_folder(path)


def _digits() -> Source:
    from sklearn.datasets import load_digits  # A second's import that other data does not need.

    digits = load_digits()
    grey = (digits.images * (255 / 16)).round().astype(np.uint8)
    return Source(tuple("0123456789"), Split(grey[..., None].repeat(3, axis=-1), digits.target))


def _order(labels: np.ndarray) -> np.ndarray:
    """A fixed shuffle that opens with one image of each class, and gives each its share of any stretch."""
    order = np.random.RandomState(0).permutation(len(labels))  # This generator's stream never changes.
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    place = (np.arange(len(order)) - starts.repeat(counts)) / counts.repeat(counts)
    return order[np.argsort(place, kind="stable")]


def _pixels(images: np.ndarray, size: int) -> np.ndarray:
    if images.shape[1:] == (size, size, 3):
        return np.ascontiguousarray(images)
    try:
        pixels = np.empty((len(images), size, size, 3), np.uint8)
    except MemoryError:
        raise ValueError("the images do not fit in memory: lower image_size or train_size") from None

    def fill(indices: range) -> int:
        for index in indices:
            image = images[index]
            is_file = isinstance(image, Path)
            pixels[index] = folders.decode(image, size) if is_file else folders.resized(Image.fromarray(image), size)
        return len(indices)

    chunks = [range(len(images))[start : start + 64] for start in range(0, len(images), 64)]
    # Pillow decodes and resizes outside the interpreter's lock.
    with (
        ThreadPoolExecutor(4) as pool,
        tqdm(desc="reading", total=len(images), unit="image", delay=3, leave=False, disable=None) as bar,
    ):
        for count in pool.map(fill, chunks):
            bar.update(count)
    return pixels


def _statistics(images: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    sample = images[: 1 + 2**22 // images.shape[1] ** 2].reshape(-1, 3)
    return tuple(sample.mean(0).round(1).tolist()), tuple(sample.std(0).clip(1).round(1).tolist())
