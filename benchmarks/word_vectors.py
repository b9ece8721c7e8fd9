"""Trains examples/word_vectors.py in three ways, each at several rates, and writes results/word_vectors.csv."""

import csv
import runpy
from functools import partial
from pathlib import Path

import torch

import dwindle

HERE = Path(__file__).parent
STEPS, RATES = 1500, (0.005, 0.01, 0.02, 0.04)
WAYS = {
    "dwindle": (dwindle.Embedding, dwindle.AdamW),
    "dense fused AdamW": (torch.nn.Embedding, partial(torch.optim.AdamW, fused=True)),
    "SparseAdam": (partial(torch.nn.Embedding, sparse=True), torch.optim.SparseAdam),
}

if __name__ == "__main__":
    example = runpy.run_path(HERE.parent / "examples" / "word_vectors.py")
    data = example["corpus"]()
    example["train"](data, 3)  # Loads the kernels.
    with (HERE / "results" / "word_vectors.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["words", "threads", "way", "lr", "held_out_loss", "seconds"])
        for lr in RATES:
            for name, way in WAYS.items():
                loss, seconds = example["train"](data, STEPS, lr, *way)
                writer.writerow(row := [data[2], torch.get_num_threads(), name, lr, f"{loss:.4f}", f"{seconds:.1f}"])
                print(*row, flush=True)
