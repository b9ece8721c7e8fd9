"""Times Muon's step beside torch's, and writes results/muon_step.csv."""

import argparse
import csv
from pathlib import Path

import torch
from models import transformer
from step import race

import dwindle
from dwindle import torch_compat

MODELS = {
    "narrow transformer": [shape for shape in transformer(128, 4) if len(shape) == 2],
    "LoRA": [(8, 1024), (1024, 8)] * 48,
    "GPT-2 blocks": [shape for shape in transformer(768, 1) if len(shape) == 2],
}


def stepper(cls, shapes, device):
    params = [torch.randn(shape, device=device) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = cls(params)
    optimizer.step()
    return optimizer.step, lambda: None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "muon_step.csv")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hardware = torch.cuda.get_device_name() if device == "cuda" else torch.backends.cpu.get_cpu_capability()
    with args.out.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["device", "bfloat16 hardware", "threads", "model", "torch_ms", "dwindle_ms"])
        for model in args.models:
            shapes = MODELS[model] * (12 if device == "cuda" and model.startswith("GPT") else 1)
            theirs, ours = race([stepper(cls, shapes, device) for cls in (torch.optim.Muon, dwindle.Muon)], device, 1)
            fast = device == "cuda" or torch_compat.cpu_has_bfloat16()
            writer.writerow([hardware, fast, torch.get_num_threads(), model, f"{theirs:.4g}", f"{ours:.4g}"])
            print(f"{model}: {theirs / ours:.2f}x torch's ({ours:.3g} ms)", flush=True)


if __name__ == "__main__":
    main()
