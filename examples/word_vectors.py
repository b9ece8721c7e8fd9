"""Skip-gram vectors for the words of Python's standard library, with dense AdamW's result at the cost of the batch."""

import re
import sys
import sysconfig
import time
from pathlib import Path

import torch
from torch.nn import functional as F

import dwindle

WIDTH, BATCH, NEGATIVES, WINDOW = 64, 512, 3, 4


def corpus():
    """The words as numbers. One run of 1,000 in twenty is held out."""
    files = [f for f in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")) if "site-packages" not in f.parts]
    numbers = {}
    words = (word for file in files for word in re.findall(rb"[A-Za-z_]\w+", file.read_bytes()))
    text = torch.tensor([numbers.setdefault(word, len(numbers)) for word in words])
    held_out = torch.arange(len(text)) // 1000 % 20 == 0
    return text[~held_out], text[held_out], len(numbers)


def loss_of(centres, contexts, text, generator, batch=BATCH):
    """Tell a word's neighbour from words drawn anywhere."""
    at = torch.randint(len(text) - WINDOW, (batch, 1 + NEGATIVES), generator=generator)
    centre = text[at[:, 0]]
    at[:, 0] += torch.randint(1, WINDOW + 1, (batch,), generator=generator)
    scores = (centres(centre)[:, None] * contexts(text[at])).sum(-1)
    return F.cross_entropy(scores, torch.zeros(batch, dtype=torch.long))


def train(data, steps, lr=0.05, layer=dwindle.Embedding, optimizer=dwindle.AdamW, seed=0):
    """The held-out loss, and the seconds that training took."""
    text, held_out, vocabulary = data
    generator = torch.manual_seed(seed)
    tables = [layer(vocabulary, WIDTH) for _ in range(2)]
    for table in tables:
        torch.nn.init.normal_(table.weight, std=0.1)
    optimizer = optimizer([table.weight for table in tables], lr=lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, dwindle.cosine(steps))
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(*tables, text, generator).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return loss_of(*tables, held_out, torch.manual_seed(0), 50_000).item(), time.perf_counter() - start


if __name__ == "__main__":
    data = corpus()
    loss, seconds = train(data, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    print(f"{data[2]} words: held-out loss {loss:.3f} after {seconds:.1f} s")
