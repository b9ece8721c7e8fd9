"""Times dwindle inside its hosts, and writes results/hosts.csv.

    python benchmarks/hosts.py [fsdp2] [deepspeed] [ema] [optax] [lora] [full]

The contenders take turns, and each figure is a median.
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from models import MODELS
from step import parameters, race
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dwindle
from dwindle.text import table

RESULTS = Path(__file__).parent / "results" / "hosts.csv"
COLUMNS = ("job", "case", "contender", "ms")
SHAPES = ("LoRA", "Shake-Shake", "GPT-2")
RANKS = 2
BATCH = (2, 128)
TORCH_FUSED = partial(torch.optim.AdamW, fused=True)


def warmed_race(calls, seconds, before=lambda: None):
    for call in calls.values():
        call()
    return dict(zip(calls, race([(call, before) for call in calls.values()], "cpu", seconds), strict=True))


def fsdp2():
    """The optimizer's step on the first of two ranks, with one thread each."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(fsdp2_rank, (folder, results), RANKS)
    return results.get()


def fsdp2_rank(rank, folder, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    cases = {}
    for name in SHAPES:
        cases |= fsdp2_cases(name)
    if rank == 0:
        results.put(cases)
    dist.destroy_process_group()


def fsdp2_cases(name):
    def sharded():
        module = nn.Module()
        module.weights = nn.ParameterList(torch.rand(shape) for shape in MODELS[name]())
        params = list(fully_shard(module, mesh=dist.init_device_mesh("cpu", (RANKS,))).parameters())
        for param in params:
            param.grad = 1e-3 * param.detach()
        return params

    from torch.distributed.fsdp import fully_shard

    def clip_and_step():
        nn.utils.clip_grad_norm_(theirs.param_groups[0]["params"], 1.0)
        theirs.step()

    theirs, params, cases = TORCH_FUSED(sharded()), sharded(), {}
    for case, step, clip in ((name, theirs.step, None), (f"{name}, clipped", clip_and_step, 1.0)):
        calls = {"torch fused": step, "dwindle": dwindle.AdamW(params, max_grad_norm=clip).step}
        # The ranks share the memory bus, so they start each turn together. A race of no seconds has five turns.
        races = [warmed_race(calls, 0, dist.barrier) for _ in range(7)]
        cases[case] = {who: statistics.median(times[who] for times in races) for who in calls}
    return cases


def deepspeed():
    """DeepSpeed's own optimizer for offloading. It compiles on first use, with ninja and a C++ compiler."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def flat(name):  # As ZeRO hands a group over.
        param = nn.Parameter(nn.utils.parameters_to_vector(parameters(name, "cpu")).detach())
        param.grad = param.detach().flip(0)
        return [param]

    kinds = {
        "DeepSpeedCPUAdam": partial(DeepSpeedCPUAdam, weight_decay=0.01),
        "dwindle": dwindle.AdamW,
        "dwindle, compact": partial(dwindle.AdamW, moments="compact"),
    }
    cases = {name: partial(parameters, name, "cpu") for name in SHAPES}
    cases |= {f"{name}, flat": partial(flat, name) for name in SHAPES}
    return {
        case: warmed_race({who: kind(make()).step for who, kind in kinds.items()}, 3) for case, make in cases.items()
    }


def ema():
    """The averaging function, beside the memory's speed for its traffic, and then the whole `update_parameters`."""
    kinds, cases = {"torch": get_ema_multi_avg_fn(0.999), "dwindle": dwindle.ema(0.999)}, {}
    for name, dtype in product(("LoRA", "GPT-2"), ("float32", "bfloat16")):
        model = nn.ParameterList(p.detach() for p in parameters(name, "cpu")).to(getattr(torch, dtype))
        averaged = {who: AveragedModel(model, multi_avg_fn=kind) for who, kind in kinds.items()}
        lists = {who: [[p.detach() for p in m.parameters()] for m in (averaged[who], model)] for who in kinds}
        calls = {who: partial(kind, *lists[who], torch.tensor(1)) for who, kind in kinds.items()}
        a, b = torch.ones(2, sum(p.nbytes for p in model) // 4)
        cases[f"{name}, {dtype}"] = warmed_race(calls, 2)
        floor = {"one add_ of as many bytes": partial(a.add_, b), "dwindle": calls["dwindle"]}
        cases[f"{name}, {dtype}, against memory"] = warmed_race(floor, 2)
        calls = {who: partial(averaged[who].update_parameters, model) for who in kinds}
        cases[f"{name}, {dtype}, whole update"] = warmed_race(calls, 2)
    return cases


def optax():
    """`update` and `apply_updates` under `jit`, with donated buffers."""
    import jax
    import optax

    def stepper(optimizer, shapes, dtype):
        @partial(jax.jit, donate_argnums=0)
        def step(carried, grads):
            updates, state = optimizer.update(grads, carried[1], carried[0])
            return optax.apply_updates(carried[0], updates), state

        def call():
            carried[0] = jax.block_until_ready(step(carried[0], grads))

        params, grads = ([jax.device_put(torch.rand(s).numpy().astype(dtype)).copy() for s in shapes] for _ in range(2))
        carried = [(params, optimizer.init(params))]
        return call

    contenders = {"optax.adamw": optax.adamw(1e-3), "dwindle": dwindle.optax.adamw(1e-3)}
    return {
        f"{name}, {dtype}": warmed_race({who: stepper(tx, MODELS[name](), dtype) for who, tx in contenders.items()}, 2)
        for name, dtype in (*((name, "float32") for name in SHAPES), ("Shake-Shake", "bfloat16"))
    }


def fine_tune(lora, rounds=7):
    """Whole steps of distilgpt2 on one batch, and the optimizer's part of them."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", fan_in_fan_out=True))
    tokens = torch.randint(model.config.vocab_size, BATCH)
    kinds = {"torch": torch.optim.AdamW, "torch fused": TORCH_FUSED, "dwindle": dwindle.AdamW}
    optimizers = {who: kind([p for p in model.parameters() if p.requires_grad], 1e-5) for who, kind in kinds.items()}
    times = {case: {who: [] for who in kinds} for case in ("whole step", "optimizer")}
    for _ in range(rounds):
        # Only the second of two steps counts, since the first finds the heap as a rival left it.
        for (who, optimizer), _ in product(optimizers.items(), range(2)):
            start = time.perf_counter()
            model(tokens, labels=tokens).loss.backward()
            middle = time.perf_counter()
            optimizer.step()
            optimizer.zero_grad()
            end = time.perf_counter()
            times["whole step"][who].append(end - start)
            times["optimizer"][who].append(end - middle)
    return {case: {who: 1e3 * statistics.median(t[1::2]) for who, t in each.items()} for case, each in times.items()}


JOBS = {
    "fsdp2": fsdp2,
    "deepspeed": deepspeed,
    "ema": ema,
    "optax": optax,
    "lora": partial(fine_tune, True),
    "full": partial(fine_tune, False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", choices=[*JOBS, "all"], default="all")
    chosen = parser.parse_args().jobs
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for job in JOBS if "all" in chosen else chosen:
        rows = [
            dict(zip(COLUMNS, (job, case, who, f"{ms:.4g}"), strict=True))
            for case, times in JOBS[job]().items()
            for who, ms in times.items()
        ]
        print(table(rows))
        old = list(csv.DictReader(RESULTS.read_text().splitlines())) if RESULTS.exists() else []
        with RESULTS.open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows([row for row in old if row["job"] != job] + rows)


if __name__ == "__main__":
    main()
