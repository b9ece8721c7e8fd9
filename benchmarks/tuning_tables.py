"""Tables of finished runs for the race in tuning.py: python benchmarks/tuning_tables.py --images FOLDER

FOLDER holds CIFAR-10 as train/<class>/<image>. A run takes a few seconds of one core, with torch's own AdamW. A
finished run is a row of the CSV and is not repeated, so the command can be stopped and run again.
"""

import argparse
import csv
import itertools
import math
import time
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

TABLE = Path(__file__).with_name("results") / "tuning_runs.csv"
# Multiples of a task's middle rate. They reach as far as a search does from a guess that is 30 times off.
RATES = (0.001, 0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 4, 10, 30, 1000)
TOTAL_DECAYS = (0, 0.03, 0.3, 1, 2, 4, 8, 16, 40, 200)  # lr · weight_decay · steps
STAGES = (120, 1), (60, 2), (24, 5)  # So many of the best cells get so many seeds.


def read_images(folder, count, size):
    by_class = [sorted(path.iterdir())[: count // 10] for path in sorted((folder / "train").iterdir())]
    paths = [path for row in zip(*by_class, strict=True) for path in row]
    pixels = np.stack([Image.open(path).convert("RGB").resize((size, size)) for path in paths])
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2) - 120.0) / 62, torch.arange(count) % 10


class Classifier:
    """Four convolutions with BatchNorm, from scratch, on 500 images at 16×16."""

    steps, batch, middle_rate, held_out = 400, 24, 0.01, 1500

    def __init__(self, folder):
        self.inputs, self.targets = read_images(folder, 2000, 16)

    def model(self):
        layers = []
        for inputs, outputs, stride in (3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2):
            layers += nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
        layers += nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, 10)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Transformer(nn.Module):
    def __init__(self, width, context):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Parameter(torch.randn(context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)
        self.mask = nn.Transformer.generate_square_subsequent_mask(context)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


class LanguageModel:
    """A byte-level transformer of 2 layers × 48, from scratch, on 9,600 bytes of Python's language reference."""

    steps, batch, middle_rate, held_out = 400, 12, 0.01, 1000

    def __init__(self, folder):
        # Repeated paragraphs would put held-out text into the training text.
        paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
        windows = torch.tensor(list("\n".join(paragraphs).encode("ascii", "ignore"))).unfold(0, 25, 24)
        windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))[:1400]]
        self.inputs, self.targets = windows[:, :-1], windows[:, 1:]

    def model(self):
        return Transformer(48, 24)


class FineTune:
    """The last block of ImageNet's ResNet-18 and a new head, on 500 images at 64×64. The frozen layers run once."""

    steps, batch, middle_rate, held_out = 40, 16, 0.002, 500

    def __init__(self, folder):
        import transformers

        net = transformers.ResNetModel.from_pretrained("microsoft/resnet-18")
        frozen = nn.Sequential(net.embedder, *net.encoder.stages[:3], net.encoder.stages[3].layers[0])
        images, self.targets = read_images(folder, 1000, 64)
        with torch.no_grad():
            self.inputs = torch.cat([frozen(part) for part in images.split(100)])
        self.block = net.encoder.stages[3].layers[1].train().to(memory_format=torch.channels_last)

    def model(self):
        return nn.Sequential(deepcopy(self.block), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(512, 10))


TASKS = {"classifier": Classifier, "language model": LanguageModel, "fine-tune": FineTune}


def train(task, lr, weight_decay, seed):
    """The cross-entropy on the held-out examples, after a warm-up over a tenth of the steps and a cosine."""
    torch.manual_seed(seed)
    model = task.model()
    matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=lr, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 10 * (step + 1) / task.steps) * (1 + math.cos(math.pi * step / task.steps)) / 2
    )

    def loss_of(rows):
        return F.cross_entropy(model(task.inputs[rows]).flatten(0, -2), task.targets[rows].flatten())

    for rows in torch.randint(task.held_out, len(task.inputs), (task.steps, task.batch)):
        if not (loss := loss_of(rows)).isfinite():
            return math.nan
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return fmean(loss_of(rows).item() for rows in torch.arange(task.held_out).split(250))


def read_table():
    """For each task and cell of (lr, total decay), the loss of each seed."""
    losses = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(TABLE.read_text().splitlines()):
        losses[row["task"]][float(row["lr"]), float(row["total_decay"])].append(float(row["loss"]))
    return losses


def fill(name, task, cells, seeds):
    done = read_table()[name]
    for seed, (lr, total_decay) in itertools.product(range(seeds), cells):
        if seed >= len(done[lr, total_decay]):
            began = time.process_time()
            loss = train(task, lr, total_decay / task.steps / lr, seed)
            with TABLE.open("a") as file:
                print(
                    name, lr, total_decay, seed, f"{loss:.5g}", f"{time.process_time() - began:.1f}", sep=",", file=file
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True)
    folder = parser.parse_args().images
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Under the largest decays, the weights would be slow to multiply.
    if not TABLE.exists():
        TABLE.write_text("task,lr,total_decay,seed,loss,seconds\n")
    tasks = {name: make(folder) for name, make in TASKS.items()}
    for (count, seeds), (name, task) in itertools.product(STAGES, tasks.items()):
        losses = read_table()[name]
        cells = [(round(task.middle_rate * rate, 12), decay) for rate in RATES for decay in TOTAL_DECAYS]
        if seeds > 1:
            cells.sort(key=lambda cell: np.nan_to_num(losses[cell][0], nan=math.inf))
        fill(name, task, cells[:count], seeds)


if __name__ == "__main__":
    main()
