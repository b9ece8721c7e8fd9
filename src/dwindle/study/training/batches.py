"""Batches, cut and augmented on the device that holds the data."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dwindle.study.data.selection import Data
from dwindle.study.settings import Settings


class Batches:
    def __init__(self, data: Data, device: torch.device) -> None:
        self.data, self.device = data, device
        self.mean, self.std = (torch.tensor(values, device=device) for values in (data.mean, data.std))
        with warnings.catch_warnings():  # Ray shares arrays read-only, and nothing here writes to them.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self.splits = {
                name: (
                    torch.from_numpy(split.images).to(device),
                    torch.from_numpy(split.labels).to(device, torch.int64),
                )
                for name, split in (
                    ("train", data.train),
                    ("validation", data.validation),
                    ("test", data.test),
                )
            }
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # Runs read these on streams of their own.

    def epoch(self, settings: Settings, number: int) -> tuple[Tensor, ...]:
        """For each step, a row for each image: its index, the crop's top and left, and whether to flip.

        It depends on the seed and the epoch alone, so a run resumes at any step on any number of processes.
        The batches differ by one image at most: a tiny last batch would upset BatchNorm.
        """
        count, random = len(self.data.train.labels), np.random.default_rng([settings.seed, number])
        corners = random.integers(2 * self.margin + 1, size=(2, count))
        flips = random.integers(2 if settings.augment == "crop-flip" else 1, size=count)
        plan = torch.from_numpy(np.stack([random.permutation(count), *corners, flips], axis=1))
        return plan.to(self.device).tensor_split(self.data.epoch_steps(settings))

    def training(self, plan: Tensor, augment: bool) -> tuple[Tensor, Tensor]:
        images, labels = self.splits["train"]
        indices, tops, lefts, flips = plan.unbind(1)
        batch = self._normalized(images.index_select(0, indices))
        if augment:
            size, side = batch.shape[1], batch.shape[1] + 2 * self.margin
            padded = F.pad(batch, (0, 0, *[self.margin] * 4))
            steps = torch.arange(size, device=self.device)
            rows = (torch.arange(len(plan), device=self.device) * side + tops)[:, None] + steps
            columns = lefts[:, None] + torch.where(flips[:, None] == 1, size - 1 - steps, steps)
            places = rows[:, :, None] * side + columns[:, None, :]
            batch = padded.view(-1, 3).index_select(0, places.view(-1)).view(batch.shape)
        return batch.permute(0, 3, 1, 2), labels[indices]

    def whole(self, split: str, size: int, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """One process's share of a split, in order and not augmented."""
        images, labels = self.splits[split]
        for start in range(rank * size, len(labels), ranks * size):
            yield (
                self._normalized(images[start : start + size]).permute(0, 3, 1, 2),
                labels[start : start + size],
            )

    @property
    def margin(self) -> int:
        return self.data.train.images.shape[1] // 8  # The paper's 4 pixels at 32×32.

    def _normalized(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.std)
