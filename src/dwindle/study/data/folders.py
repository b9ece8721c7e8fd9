"""Folders of images by class, as people keep them."""

import os
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dwindle.study.data.source import Source, Split

# Pillow knows more, but reads some of them, such as EPS, by running the file.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
UNREADABLE = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef"}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}


def read_folder(root: Path) -> Source:
    """Lists the files of `root/<class>/`, or of `root/train/<class>/` with `test` and `val` beside it."""
    strays: list[Path] = []
    found = {split: _classes(folder, strays) for split, folder in _splits(root, strays).items()}
    classes = sorted(found["train"])
    if len(classes) < 2:
        raise ValueError(
            f"{root} has {len(classes)} class folder{'s' * (not classes)} to train on, and needs at least 2: "
            "give the folder that holds <class>/<image> or train/<class>/<image>"
        )
    numbers = {name: number for number, name in enumerate(classes)}
    splits = {}
    for split, files in found.items():
        if not files:
            raise ValueError(f"the {split} folder of {root} has no class folders: sort its images or move it away")
        for name in files.keys() - numbers:
            raise ValueError(f"{files[name][0].parent} is a class with no training images: add some or remove it")
        paths = [path for name in sorted(files) for path in files[name]]
        labels = [numbers[name] for name in sorted(files) for _ in files[name]]
        splits[split] = Split(np.array(paths, dtype=object), np.array(labels))
    if strays:
        print(
            f"Left out {len(strays)} that are not images in a class folder, such as {strays[0]}",
            file=sys.stderr,
        )
    test = splits.get("test") or splits.pop("validation", None)
    return Source(tuple(classes), splits["train"], test, splits.get("validation"))


def decode(path: Path, size: int) -> np.ndarray:
    """The upright middle square of an image file, in RGB."""
    try:
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as file:
            file.draft("RGB", (4 * size, 4 * size))  # A JPEG decodes much faster at a fraction of its size.
            return resized(_rgb(ImageOps.exif_transpose(file)), size)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image ({error}): replace or remove it") from error


def resized(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(image if image.size == (size, size) else ImageOps.fit(image, (size, size)))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to white or black.
        pixels, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError(f"its values are outside 0 to {white}")
        image = Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _splits(root: Path, strays: list[Path]) -> dict[str, Path]:
    entries = _visible(root)
    named = [
        (SPLITS[entry.name.lower()], entry) for entry in entries if entry.is_dir() and entry.name.lower() in SPLITS
    ]
    splits = dict(named)
    # A class can be called "train" too, but then it holds images and no class folders.
    if "train" not in splits or not _holds_classes(splits["train"]):
        for _, folder in named:
            if _holds_classes(folder):
                raise ValueError(f"{folder} looks like a split, but there is no train/<class>/ beside it")
        return {"train": root}
    for split, folder in named:
        if folder != splits[split]:
            raise ValueError(f"{folder} and {splits[split]} are both the {split} split: keep one")
    strays += [entry for entry in entries if entry not in splits.values()]
    return splits


def _holds_classes(folder: Path) -> bool:
    entries = _visible(folder)
    return 10 * sum(entry.is_dir() for entry in entries) > sum(entry.suffix.lower() in SUFFIXES for entry in entries)


def _classes(folder: Path, strays: list[Path]) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for entry in _visible(folder):
        if not entry.is_dir():
            strays.append(entry)
            continue
        images: list[Path] = []
        for path in _files(entry, set()):
            if path.suffix.lower() in UNREADABLE:
                raise ValueError(f"{path} is in a format that cannot be read: convert it to JPEG or PNG")
            (images if path.suffix.lower() in SUFFIXES else strays).append(path)
        if not images:
            raise ValueError(f"{entry} is a class folder with no images: add some or remove it")
        classes.setdefault(unicodedata.normalize("NFC", entry.name).strip().casefold(), []).extend(images)
    return classes


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in _visible(folder):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:  # A link may lead back up.
            yield from _files(entry, seen)


def _visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))  # noqa: PTH208 (names sort several times faster than paths)
    return [folder / name for name in names if not name.startswith(".") and name not in ("__MACOSX", "@eaDir")]
