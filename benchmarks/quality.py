"""Whether each storage format trains as well as float32: python benchmarks/quality.py --images FOLDER

Within a seed, every arm starts from the same weights and sees the same batches. Each is scored in float32 on
held-out data. A finished run is a row of the CSV and is not repeated, so the command can be stopped and run again.
"""

import argparse
import csv
import hashlib
import time
from copy import deepcopy
from itertools import chain, count
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, stdev

import torch
from torch.nn import functional as F

import dwindle
from dwindle.study.data.selection import Selection, load
from dwindle.study.network import ShakeShake
from dwindle.study.settings import settle
from dwindle.study.training.batches import Batches
from dwindle.text import table

REFERENCE, WIDE_EMBEDDINGS = "torch float32", "bfloat16, embeddings at 24 bits"
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
ARMS = {  # The dtype of the weights, that of the forward and backward pass, and dwindle's keywords or None for torch.
    REFERENCE: (F32, F32, None),
    "torch bfloat16": (BF16, BF16, None),
    "torch master copies": (F32, BF16, None),  # Shows what the bfloat16 passes cost with an exact optimizer.
    "float32, bfloat16 moments": (F32, F32, {"moments": "bfloat16"}),
    "float32, compact": (F32, F32, {"moments": "compact"}),
    "bfloat16": (BF16, BF16, {}),
    "bfloat16, compact": (BF16, BF16, {"moments": "compact"}),
    "bfloat16, 24 bits": (BF16, BF16, {"weight_bits": 24}),
    "bfloat16, 32 bits": (BF16, BF16, {"weight_bits": 32}),
    WIDE_EMBEDDINGS: (BF16, BF16, {}),
    "float16": (F16, F32, {}),  # Few CPUs multiply in float16. The gradients are still rounded to it.
}


class Text:
    """Fine-tunes distilgpt2, without dropout. Its vocabulary is cut to the text's, which halves the work."""

    steps, lr, weight_decay = 150, 2e-5, 0.1
    window, held_out = 64, 48  # Tokens in a step, and windows that are scored.

    def __init__(self, args):
        import transformers

        name = "distilbert/distilgpt2"
        text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
        self.fingerprint = hashlib.sha256(text.encode()).hexdigest()[:16]
        # Repeated paragraphs would put held-out text into the training text.
        paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
        tokens = transformers.AutoTokenizer.from_pretrained(name)("\n".join(paragraphs), verbose=False)["input_ids"]
        if len(tokens) < (needed := 2 * self.held_out * (self.window + 1)):
            raise SystemExit(f"the text has {len(tokens)} tokens: give one with at least {needed}")
        vocabulary, tokens = torch.tensor(tokens).unique(return_inverse=True)
        windows = tokens.unfold(0, self.window + 1, self.window)
        order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
        self.test, self.train = windows[order].tensor_split([self.held_out])

        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", use_cache=False)
        model.lm_head.weight = model.transformer.wte.weight = torch.nn.Parameter(model.lm_head.weight[vocabulary])
        self.pretrained = model.eval()

    def model(self):
        return deepcopy(self.pretrained)

    def batches(self, seed):
        generator = torch.Generator().manual_seed(seed)
        while True:
            for index in torch.randperm(len(self.train), generator=generator):
                yield self._pair(self.train[index, None])

    def test_batches(self):
        return map(self._pair, self.test.split(8))

    @staticmethod
    def _pair(windows):
        return windows[:, :-1], windows[:, 1:].flatten()

    @staticmethod
    def scores(output):
        return output.logits.flatten(0, 1)


class Images:
    """Trains a Shake-Shake 8 2x16d from scratch on images of 16×16, with crops and flips, 32 to a batch."""

    steps, lr, weight_decay = 800, 1e-3, 0.1

    def __init__(self, args):
        self.settings = {"data": args.images, "image_size": 16, "batch_size": 32}
        self.source = Batches(load(Selection.of(settle(self.settings))), torch.device("cpu"))
        self.fingerprint = self.source.data.fingerprint

    def model(self):
        return ShakeShake(8, 16, len(self.source.data.classes)).to(memory_format=torch.channels_last)

    def batches(self, seed):
        settings = settle(self.settings | {"seed": seed})
        plans = chain.from_iterable(self.source.epoch(settings, epoch) for epoch in count())
        return (self.source.training(plan, augment=True) for plan in plans)

    def test_batches(self):
        return self.source.whole("test", 100)

    @staticmethod
    def scores(output):
        return output


TASKS = {"distilgpt2": Text, "shake-shake": Images}


def widen_embeddings(model, groups):
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for group in groups:
        del group["param_names"]
        for bits, wanted in (16, False), (24, True):
            if params := [p for p in group["params"] if (p in tables) == wanted]:
                yield group | {"params": params, "weight_bits": bits}


def train(task, arm, seed, steps, lr):
    """The trained weights, in float32."""
    dtype, compute, keywords = ARMS[arm]
    torch.manual_seed(seed)
    model = task.model().bfloat16().to(compute)  # A start that the bfloat16 arms can hold too.
    for param in model.parameters():
        param.data = param.data.to(dtype)

    def forward(inputs):
        return torch.func.functional_call(model, {n: p.to(compute) for n, p in model.named_parameters()}, inputs)

    make, extra = (torch.optim.AdamW, {"fused": True}) if keywords is None else (dwindle.AdamW, keywords)
    groups = dwindle.param_groups(model)
    if arm == WIDE_EMBEDDINGS:
        groups = list(widen_embeddings(model, groups))
    optimizer = make(groups, lr=lr, weight_decay=task.weight_decay, **extra)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, dwindle.cosine(steps, warmup=steps // 20))
    for _, (inputs, labels) in zip(range(steps), task.batches(seed), strict=False):
        scores = task.scores(forward(inputs.to(compute) if inputs.is_floating_point() else inputs))
        F.cross_entropy(scores.float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.float().state_dict() if keywords is None else dwindle.full_weights(model, optimizer)


@torch.no_grad()
def evaluate(task, weights):
    model = task.model().eval()
    model.load_state_dict(weights)
    pairs = [(task.scores(model(inputs)), labels) for inputs, labels in task.test_batches()]
    scores, labels = map(torch.cat, zip(*pairs, strict=True))
    error = (scores.argmax(1) != labels).double().mean()
    return {"loss": f"{F.cross_entropy(scores, labels):.5f}", "error": f"{error:.5f}"}


def read(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def append(path, row):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def summary(rows):
    """Each arm's mean loss, its difference from float32 seed by seed, and where it lies in float32's range."""
    runs = {arm: {row["seed"]: row for row in rows if row["arm"] == arm} for arm in ARMS}
    for arm, own in runs.items():
        seeds = [seed for seed in own if seed in runs[REFERENCE]]
        if len(seeds) < 2:
            continue
        losses, reference = ([float(side[seed]["loss"]) for seed in seeds] for side in (own, runs[REFERENCE]))
        gaps = [a - b for a, b in zip(losses, reference, strict=True)]
        loss = mean(losses)
        errors = [100 * float(own[seed]["error"]) for seed in seeds]
        yield {
            "arm": arm,
            "seeds": len(seeds),
            "loss ± sd": f"{loss:.4f} ± {stdev(losses):.4f}",
            "less float32's ± sd": f"{mean(gaps):+.4f} ± {stdev(gaps):.4f}",
            "error, % ± sd": f"{mean(errors):.2f} ± {stdev(errors):.2f}",
            "float32's range": "above" if loss > max(reference) else "below" if loss < min(reference) else "within",
        }


def run(name, args):
    task = TASKS[name](args)
    arms = [arm for arm in args.arms if arm != WIDE_EMBEDDINGS or name == "distilgpt2"]
    steps, lr = args.steps or task.steps, args.lr or task.lr
    setup = {"task": name, "data": task.fingerprint, "steps": str(steps), "lr": str(lr)}

    def finished():
        return [row for row in read(args.out) if setup.items() <= row.items()]

    for seed in range(args.seeds):
        for arm in arms:
            key = {"arm": arm, "seed": str(seed)}
            if not any(key.items() <= row.items() for row in finished()):
                start = time.process_time()
                scores = evaluate(task, train(task, arm, seed, steps, lr))
                append(args.out, row := setup | key | scores | {"cpu_seconds": round(time.process_time() - start)})
                print(*row.values(), sep="  ", flush=True)
    print(f"\n{name}, {steps} steps at {lr}\n{table(list(summary(finished())))}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), metavar="ARM", help="; ".join(ARMS))
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own documentation)")
    parser.add_argument("--images", default="cifar10", help="as for `dwindle train --data` (default: cifar10)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--lr", type=float, help="in place of each task's own")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "quality.csv")
    args = parser.parse_args()
    for name in args.tasks:
        run(name, args)
