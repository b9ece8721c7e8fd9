"""Peak memory of training, saving and loading, in bytes a parameter: python benchmarks/memory.py

Each figure is Linux's high-water mark of resident memory, in a fresh process. Subtracted is what the process held
after the same work on a toy model: the interpreter, the libraries and the compiled kernels. Activations stay in.
"""

import argparse
import csv
import gc
import multiprocessing
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import dwindle
from dwindle.text import table

TOKENS = 8
TOY = {"vocab_size": 256, "n_layer": 1, "n_embd": 48}
MODELS = {"GPT-2 on bytes": {"vocab_size": 256}, "GPT-2": {}}  # The second has 31% of its weights in one tensor.
ARMS = {  # The weights' dtype, the optimizer, its keywords, and whether it steps in the backward pass.
    "torch float32": (torch.float32, torch.optim.AdamW, {"fused": True}, False),
    "float32": (torch.float32, dwindle.AdamW, {}, False),
    "float32, compact": (torch.float32, dwindle.AdamW, {"moments": "compact"}, False),
    "bfloat16": (torch.bfloat16, dwindle.AdamW, {}, False),
    "bfloat16, compact": (torch.bfloat16, dwindle.AdamW, {"moments": "compact"}, False),
    "bfloat16, compact, step_in_backward": (torch.bfloat16, dwindle.AdamW, {"moments": "compact"}, True),
}


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def peak(work):
    Path("/proc/self/clear_refs").write_text("5")  # Lowers the high-water mark to what is resident now.
    work()
    return status("VmHWM")


class Job:
    def __init__(self, shape, arm, folder):
        dtype, make, keywords, self.in_backward = ARMS[arm]
        config = GPT2Config(**shape, use_cache=False, bos_token_id=0, eos_token_id=0)
        self.model = GPT2LMHeadModel._from_config(config, dtype=dtype)
        self.optimizer = make(self.model.parameters(), lr=1e-4, **keywords)
        self.files = {Path(folder, "model.pt"): self.model, Path(folder, "optimizer.pt"): self.optimizer}

    def train(self):
        for _ in range(3):  # The state first exists at the end of a step.
            tokens = torch.randint(self.model.config.vocab_size, (1, TOKENS + 1))
            loss = torch.nn.functional.cross_entropy(self.model(tokens[:, :-1]).logits[0], tokens[0, 1:])
            if self.in_backward:
                self.optimizer.step_in_backward(loss)
            else:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()

    def save(self):
        for path, owner in self.files.items():
            torch.save(owner.state_dict(), path)

    def load(self):
        for path, owner in self.files.items():
            owner.load_state_dict(torch.load(path))

    def load_mapped(self):
        """The most memory that is not pages of a file, which the system can drop."""
        held = []
        for path, owner in self.files.items():
            owner.load_state_dict(checkpoint := torch.load(path, mmap=True))
            held.append(status("RssAnon"))
            del checkpoint
        return max(held)


def measure(model, arm, folder, phases):
    with TemporaryDirectory() as scratch:
        toy = Job(TOY, arm, scratch)
        for work in toy.train, toy.save, toy.load:
            work()
    gc.collect()
    before, private = status("VmRSS"), status("RssAnon")
    job = Job(MODELS[model], arm, folder)
    size = job.model.num_parameters()
    used = {
        phase: job.load_mapped() - private if phase == "load_mapped" else peak(getattr(job, phase)) - before
        for phase in phases
    }
    peaks = {phase: round(count / size, 2) for phase, count in used.items()}
    return {"parameters": size, "subtracted_mb": round(before / 1e6), **peaks}


def row(model, arm, pool):
    with TemporaryDirectory() as folder:
        trained = pool.apply(measure, (model, arm, folder, ("train", "save")))
        loaded = {
            phase: pool.apply(measure, (model, arm, folder, (phase,)))[phase] for phase in ("load", "load_mapped")
        }
        stored = sum(path.stat().st_size for path in Path(folder).iterdir()) / trained["parameters"]
    return {"model": model, "arm": arm, **trained, **loaded, "files": round(stored, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="; ".join(MODELS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), metavar="ARM", help="; ".join(ARMS))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "memory.csv")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload([GPT2LMHeadModel.__module__])
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        rows = [row(model, arm, pool) for model in args.models for arm in args.arms]
    with args.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(table(rows))
