"""The training loop. A run can stop after any step, and go on from its checkpoint with the same result."""

import contextlib
import math
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

from dwindle.schedules import cycle_at
from dwindle.study.devices import has_bfloat16
from dwindle.study.network import ConvNet, Network, ShakeShake
from dwindle.study.settings import Settings
from dwindle.study.training.batches import Batches
from dwindle.study.training.cuda_graph import Replayer, can_capture
from dwindle.study.training.memory import least_bytes, require_room
from dwindle.study.training.recipe import optimizer_for
from dwindle.study.training.records import Checkpoint, Evaluation, Record


class Run:
    def __init__(self, settings: Settings, batches: Batches, checkpoint: Checkpoint | None = None) -> None:
        self.settings, self.batches, self.device = settings, batches, batches.device
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.epoch_steps = batches.data.epoch_steps(settings)
        self.total_steps = settings.epochs * self.epoch_steps
        if batches.data.batch(settings) < self.ranks:
            raise ValueError(f"a batch has fewer images than the {self.ranks} processes: raise --batch-size")
        self.bfloat16 = has_bfloat16(self.device) if settings.precision == "auto" else settings.precision == "bfloat16"

        require_room(least_bytes(settings, batches.data.batch(settings) // self.ranks), self.device)
        torch.manual_seed(settings.seed)
        self.model = make_network(settings, len(batches.data.classes))
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        replays = self.ranks == 1 and settings.optimizer != "Muon" and can_capture(self.device)
        self.replayer = Replayer() if replays else None
        self.optimizer = optimizer_for(self.model, settings, self.epoch_steps, replays)
        self.step, self.seconds = 0, 0.0
        self.history: list[Evaluation] = []
        self.kept: dict[str, Tensor] | None = None  # The weights at the end of the last full cycle.
        self.epoch_loss = torch.zeros(2, device=self.device)  # The sum, and the images in it.
        if checkpoint:
            self._restore(checkpoint)
        self.forward = nn.parallel.DistributedDataParallel(self.model) if self.ranks > 1 else self.model

    @property
    def finished(self) -> bool:
        return self.step == self.total_steps or (bool(self.history) and self.history[-1].diverged)

    def steps(self) -> Iterator[None]:
        """Trains to the end, pausing after each step. Every pause is a place to save or stop."""
        plan, began = None, time.perf_counter()
        while not self.finished:
            epoch, index = divmod(self.step, self.epoch_steps)
            if plan is None or index == 0:
                plan = self.batches.epoch(self.settings, epoch)
            if index == 0:
                self.epoch_loss.zero_()
            self.train_on(plan[index])
            self.step += 1

            cycle_ended = self.settings.schedule == "restarts" and self._cycle_ended()
            due = self.step % self.batches.data.eval_steps(self.settings) == 0 or self.step == self.total_steps
            # Reading the loss waits for the device, so divergence is looked for once an epoch.
            broken = self.step % self.epoch_steps == 0 and not math.isfinite(self._mean_loss())
            self.seconds += time.perf_counter() - began
            if cycle_ended or due or broken:
                self.history.append(self._evaluation(cycle_ended))
                if cycle_ended and not self.history[-1].diverged:
                    self.kept = self.weights()
            began = time.perf_counter()
            yield

    def train_on(self, plan: Tensor) -> None:
        self._seed_shaking()
        mixes = self.model.draw(len(range(self.rank, len(plan), self.ranks)), self.device)
        if self.replayer:
            self.replayer.call(self._learn, plan, mixes)
        else:
            self._learn(plan, mixes)

    def _learn(self, plan: Tensor, mixes: Tensor) -> None:
        images, labels = self.batches.training(plan[self.rank :: self.ranks], self.settings.augment != "none")
        with self._precision():
            loss = F.cross_entropy(self.forward(images, mixes), labels, reduction="sum")
        self.optimizer.zero_grad()
        (loss * (self.ranks / len(plan))).backward()  # DDP averages over processes, whose shares can differ.
        self.optimizer.step()
        self.epoch_loss += self._summed(F.pad(loss.detach()[None], (0, 1), value=len(labels)))

    @torch.no_grad()
    def evaluate(self, split: str) -> tuple[float | None, float | None]:
        """The error and the loss, or None for a split with no images."""
        if not (count := len(self.batches.splits[split][1])):
            return None, None
        if self.ranks > 1:  # Each process has its own BatchNorm statistics, and the first one's are saved.
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        totals = torch.zeros(2, device=self.device)
        size = self.settings.batch_size * (1 if self.device.type == "cpu" else 8)  # A GPU waits on the launches.
        self.model.eval()
        with self._precision():
            for images, labels in self.batches.whole(split, size, self.rank, self.ranks):
                scores = self.model(images).float()
                guesses = scores.topk(self.batches.data.top).indices
                right = (guesses == labels[:, None]).any(1) & scores.isfinite().all(1)
                totals += torch.stack([(~right).sum(), F.cross_entropy(scores, labels, reduction="sum")])
        self.model.train()
        wrong, loss = self._summed(totals).tolist()
        return wrong / count, loss / count

    def weights(self) -> dict[str, Tensor]:
        state = self.model.state_dict()
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in state.items()
        }

    def record(self) -> Record:
        data = self.batches.data
        precision = "bfloat16" if self.bfloat16 else "float32"
        return Record(self.settings, data.name, data.fingerprint, data.top, self.epoch_steps, precision, self.history)

    def checkpoint(self) -> Checkpoint:
        return {
            "record": self.record().as_dict(),
            "step": self.step,
            "seconds": self.seconds,
            "epoch_loss": self.epoch_loss,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "kept": self.kept,
        }

    @property
    def save_every(self) -> float:
        """Seconds between checkpoints, such that even a large network spends little of its time on them."""
        return 5 + sum(parameter.numel() for parameter in self.model.parameters()) / 200_000

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.history = Record.from_dict(checkpoint["record"]).history
        self.step, self.seconds, self.kept = checkpoint["step"], checkpoint["seconds"], checkpoint["kept"]
        self.epoch_loss.copy_(checkpoint["epoch_loss"])
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])

    def _evaluation(self, cycle_ended: bool) -> Evaluation:
        numbers = [self._mean_loss(), *self.evaluate("validation"), *self.evaluate("test")]
        diverged = any(number is not None and not math.isfinite(number) for number in numbers)
        finite = [number if number is not None and math.isfinite(number) else None for number in numbers]
        return Evaluation(self.step, self.step / self.epoch_steps, self.seconds, cycle_ended, diverged, *finite)

    def _cycle_ended(self) -> bool:
        """The optimizer's own `cycle_ended` would wait for a GPU at every step."""
        cycle = cycle_at(self.optimizer.schedule, self.step)
        return cycle is not None and cycle[0] == self.step

    def _mean_loss(self) -> float:
        return float(self.epoch_loss[0] / self.epoch_loss[1])

    def _summed(self, values: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(values)
        return values

    def _seed_shaking(self) -> None:
        """Seeds each step afresh, so that a checkpoint need hold no generator's state."""
        seed = int(np.random.SeedSequence([self.settings.seed, self.step, self.rank]).generate_state(1)[0])
        on_cpu = self.device.type == "cpu"
        (torch.default_generator if on_cpu else torch.get_device_module(self.device)).manual_seed(seed)

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else contextlib.nullcontext()


def make_network(settings: Settings, classes: int) -> Network:
    return ShakeShake(settings.depth, settings.width, classes) if settings.depth else ConvNet(settings.width, classes)
