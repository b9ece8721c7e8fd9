"""A data set as it is stored, before it is split, cut down and resized."""

from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """`images` holds bytes as (image, row, column, colour), or the paths of files not yet decoded."""

    images: np.ndarray
    labels: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Split":
        return Split(self.images[which], self.labels[which])


class Source(NamedTuple):
    classes: tuple[str, ...]
    train: Split
    test: Split | None = None
    validation: Split | None = None
    # What to subtract from each colour and divide it by. None takes them from the training images.
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    top: int = 1  # An answer is right if the label is among this many guesses.
