"""The Hugging Face Trainer, Accelerate and Lightning, each against the same run with torch's optimizer."""

from functools import partial

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from hosts.common import (
    EXAMPLES,
    FORMATS,
    LR,
    THIRD_PARTY_WARNINGS,
    as_configured,
    assert_near,
    assert_same,
    batch,
    loss_of,
    network,
    train,
    weights,
)
from hosts.hugging_face import HALFWAY, STEPS, assert_same_run, fit, tiny_gpt2
from lightning.pytorch.callbacks import BackboneFinetuning
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

import dwindle
from dwindle.hosts.lightning import LearningRateMonitor

pytestmark = THIRD_PARTY_WARNINGS

TORCH = partial(torch.optim.AdamW, lr=LR, weight_decay=0.5)
OURS = partial(dwindle.AdamW, lr=LR, weight_decay=0.5)
RESTARTS = partial(dwindle.AdamWR, lr=LR, normalized_decay=0.02, first_cycle=2)


class ByHand(torch.optim.AdamW):
    """`RESTARTS`, written out: cycles of 2 and 4 steps."""

    def step(self, closure=None):
        done = int(next(iter(self.state.values()))["step"]) if self.state else 0
        length, eta = [(2, 1), (2, 0.5), (4, 1), (4, 0.85355339), (4, 0.5), (4, 0.14644661)][done]
        self.param_groups[0].update(lr=LR * eta, weight_decay=0.02 / length**0.5 / LR)
        return super().step(closure)


# Each host trains from the start, saving halfway, or from what was saved. It returns its last losses and its weights.


def hugging_face(make, folder, dtype=torch.float32, resume=False):
    model = tiny_gpt2(dtype)
    saved = folder / f"checkpoint-{HALFWAY}" if resume else None
    losses = fit(model, folder, saved, {"lr_scheduler_type": "constant"}, optimizers=(make(model.parameters()), None))
    return losses[HALFWAY:], weights(model)


def accelerate(make, folder, dtype=torch.float32, resume=False):
    accelerator, model, losses = Accelerator(cpu=True, gradient_accumulation_steps=2), network(dtype), []
    model, optimizer = accelerator.prepare(model, make(model.parameters()))
    for step in range(HALFWAY if resume else 0, STEPS):
        if step == HALFWAY:
            (accelerator.load_state if resume else accelerator.save_state)(folder)
        for part in (2 * step, 2 * step + 1):
            with accelerator.accumulate(model):
                loss = loss_of(model, *batch(part))
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses[-HALFWAY:]), weights(model)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses = network(), []

    def training_step(self, data):
        loss = loss_of(self.network, *data)
        self.losses.append(loss.item())
        return loss

    def train_dataloader(self):
        return DataLoader([batch(0)], batch_size=None)


QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def pytorch_lightning(make, folder, dtype=torch.float32, resume=False):
    module = Regression().to(dtype)
    module.configure_optimizers = lambda: make(module.parameters())
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_epochs=HALFWAY, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=STEPS, gradient_clip_val=1, callbacks=[saver], **QUIET)
    trainer.fit(module, ckpt_path=folder / f"step={HALFWAY}.ckpt" if resume else None, weights_only=True)
    return torch.tensor(module.losses[-HALFWAY:]), weights(module)


@pytest.fixture(params=[hugging_face, accelerate, pytorch_lightning])
def host(request):
    return request.param


def test_torchs_run_is_matched_in_any_unit_and_resumed(host, tmp_path):
    expected = host(TORCH, tmp_path)
    assert_same_run(host(OURS, tmp_path, resume=True), expected)
    assert_same_run(host(OURS, tmp_path / "torch"), expected)
    assert_same_run(host(partial(dwindle.AdamW, lr=LR, decay=0.5 * LR), tmp_path / "paper"), expected)


def test_restarts_match_the_paper_and_resume(host, tmp_path):
    unbroken = host(RESTARTS, tmp_path)
    assert_same_run(unbroken, host(ByHand, tmp_path / "by hand"))
    assert_same(host(RESTARTS, tmp_path, resume=True), unbroken)


@pytest.mark.parametrize("storage", ["bfloat16", "24 bits"])
def test_bfloat16_follows_float32_and_resumes_to_the_last_bit(host, tmp_path, storage):
    dtype, options = FORMATS[storage]
    make = partial(RESTARTS, **options)
    unbroken = host(make, tmp_path, dtype)
    torch.testing.assert_close(unbroken[0], host(RESTARTS, tmp_path / "float32")[0], rtol=0.01, atol=0)
    assert_same(host(make, tmp_path, dtype, resume=True), unbroken)


# The Hugging Face Trainer

WARM = {"warmup_steps": 2, "learning_rate": LR, "weight_decay": 0.5, "gradient_accumulation_steps": 2}


def test_trainer_builds_our_class_as_it_builds_its_own(tmp_path):
    theirs, ours, resumed = (tiny_gpt2(torch.float32) for _ in range(3))
    expected = fit(theirs, tmp_path, settings=WARM), weights(theirs)
    passed = {"settings": WARM, "optimizer_cls_and_kwargs": (dwindle.AdamW, {"lr": LR})}
    assert_same_run((fit(resumed, tmp_path, tmp_path / "checkpoint-3", **passed), weights(resumed)), expected)
    assert_same_run((fit(ours, tmp_path, **passed), weights(ours)), expected)


def test_trainers_own_groups_cannot_hide_a_decay_in_the_papers_unit(tmp_path):
    with pytest.raises(ValueError, match=r"reaches no parameter.*weight_decay=0\.5"):
        fit(tiny_gpt2(torch.float32), tmp_path, optimizer_cls_and_kwargs=(dwindle.AdamW, {"lr": LR, "decay": LR / 2}))


def test_trainers_default_schedule_on_top_of_ours_is_noticed(tmp_path):
    model = tiny_gpt2(torch.float32)
    with pytest.warns(UserWarning, match='lr_scheduler_type="constant"'):
        fit(model, tmp_path, optimizers=(RESTARTS(model.parameters()), None))


@pytest.mark.parametrize("lora", [False, True])
def test_distilgpt2_has_torchs_losses(tmp_path, lora):
    def run(kind):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        settings = {"max_steps": 2, "save_strategy": "no", "weight_decay": 0.1, "per_device_train_batch_size": 1}
        options = {"lr": 3e-3 if lora else 1e-4, "fused": True}
        if not lora:
            return fit(model, tmp_path, settings=settings, optimizer_cls_and_kwargs=(kind, options))
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        return fit(model, tmp_path, settings=settings, optimizers=(kind(dwindle.param_groups(model), **options), None))

    torch.testing.assert_close(run(dwindle.AdamW), run(torch.optim.AdamW), rtol=1e-4, atol=0)


def test_lora_on_a_bfloat16_model_resumes_to_the_last_bit(tmp_path):
    def run(resume):
        config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = get_peft_model(tiny_gpt2(torch.bfloat16), config)
        optimizer = RESTARTS(dwindle.param_groups(model), moments="compact")
        fit(model, tmp_path, resume, {"lr_scheduler_type": "constant"}, optimizers=(optimizer, None))
        assert optimizer.cycle_ended
        return dwindle.full_weights(model, optimizer)

    assert_same(run(None), run(tmp_path / "checkpoint-3"))


# Accelerate


def test_accelerates_wrapper_works_with_our_tools_and_mixed_precision():
    accelerator, model, alone = Accelerator(cpu=True, mixed_precision="bf16"), network(), network()
    model, wrapper = accelerator.prepare(model, OURS(model.parameters(), max_grad_norm=1))
    train(model, wrapper, range(STEPS))
    alone.forward = torch.autocast("cpu")(alone.forward)
    norm = train(alone, TORCH(alone.parameters()), range(STEPS), clip=1)
    assert_near(weights(model), weights(alone))
    assert_near(wrapper.optimizer.grad_norm, norm)
    assert_same(dwindle.to_torch(wrapper)["state"], wrapper.state_dict()["state"])


# Lightning


def test_lightnings_wrapper_reaches_the_real_optimizer():
    class Manual(Regression):
        automatic_optimization = False

        def configure_optimizers(self):
            return RESTARTS(self.parameters(), max_grad_norm=1)

        def training_step(self, data):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(super().training_step(data))
            optimizer.step()
            seen.append((optimizer.cycle_ended, optimizer.describe()[0]["lr"], optimizer.grad_norm > 0))
            assert_same(dwindle.full_weights(self, optimizer), self.state_dict())

    seen = []
    lightning.Trainer(max_epochs=3, enable_checkpointing=False, **QUIET).fit(Manual())
    assert [(ended, round(lr / LR, 3), bool(norm)) for ended, lr, norm in seen] == [
        (False, 0.5, True),
        (True, 1, True),
        (False, 0.854, True),
    ]


def test_a_backbone_that_lightning_thaws_decays_as_in_torch():
    def run(make):
        module = Regression()
        module.backbone = module.network[0]
        module.configure_optimizers = lambda: make(module.network[1:].parameters())
        thaw = BackboneFinetuning(2, lambda epoch: 4)
        lightning.Trainer(max_epochs=STEPS, callbacks=[thaw], enable_checkpointing=False, **QUIET).fit(module)
        return weights(module)

    assert_near(run(partial(dwindle.AdamW, lr=LR, decay=0.5 * LR)), run(TORCH))


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_our_monitor_logs_the_rate_in_use(tmp_path, interval):
    def run(make, monitor):
        module = Regression()
        module.configure_optimizers = lambda: make(module.parameters())
        settings = QUIET | {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1, "enable_checkpointing": False}
        lightning.Trainer(max_epochs=STEPS, callbacks=monitor, **settings).fit(module)
        return weights(module)

    monitor = LearningRateMonitor(interval)
    assert_near(run(RESTARTS, monitor), run(ByHand, None))
    etas = [1, 0.5, 1, 0.85355339, 0.5, 0.14644661]
    assert monitor.lrs == {"lr-AdamWR": pytest.approx([LR * eta for eta in etas])}


OLD_JSONARGPARSE = pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")


@OLD_JSONARGPARSE
def test_lightning_builds_the_example_from_its_configuration(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.chdir(tmp_path)
    flags = ["fit", f"--config={EXAMPLES / 'lightning.yaml'}", "--trainer.max_epochs=3"]
    settings = {
        "trainer_defaults": QUIET
        | {"logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}, "log_every_n_steps": 1},
        "seed_everything_default": False,
    }
    first = LightningCLI(Regression, args=flags, **settings)
    again = LightningCLI(Regression, args=["fit", f"--config={first.trainer.log_dir}/config.yaml"], **settings)
    for cli in (first, again):
        assert_same(weights(cli.model), weights(as_configured()))
        assert cli.trainer.callback_metrics["lr-AdamW"] == pytest.approx(3e-3 * 2 / 10)
    torch.load(first.trainer.checkpoint_callback.best_model_path, weights_only=True)


@OLD_JSONARGPARSE
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"decay": 0.005, "moments": "compact"}),
        ("AdamW", {"weight_decay": 0.5}),
        ("AdamW", {}),
        ("AdamWR", {"first_cycle": 2}),
        ("AdamWR", {"first_cycle": 2, "timescale": 50}),
        ("SGDW", {"normalized_decay": 0.02, "total_steps": 6}),
    ],
)
def test_lightnings_command_line_builds_what_python_would(tmp_path, monkeypatch, name, options):
    monkeypatch.setattr("sys.argv", ["train.py"])
    flags = ["fit", f"--optimizer=dwindle.{name}", *(f"--optimizer.{key}={value}" for key, value in options.items())]
    trainer = QUIET | {"max_epochs": 3, "enable_checkpointing": False, "default_root_dir": str(tmp_path)}
    first = LightningCLI(Regression, args=flags, trainer_defaults=trainer, seed_everything_default=False)
    saved = ["fit", f"--config={tmp_path / 'config.yaml'}"]
    again = LightningCLI(Regression, args=saved, save_config_callback=None, seed_everything_default=False)
    expected = network()
    train(expected, getattr(dwindle, name)(expected.parameters(), **options), [0, 0, 0])
    assert_same(weights(first.model), weights(expected))
    assert_same(weights(again.model), weights(expected))


def test_a_table_under_lightning_goes_by_rows_and_its_checkpoint_is_current(tmp_path):
    class Recommender(lightning.LightningModule):
        def __init__(self, home):
            super().__init__()
            torch.manual_seed(0)
            self.home, self.table, self.steps_owed = home, home[0](50_000, 8), 0

        def training_step(self, index):
            if debt := getattr(getattr(self.table.weight, "ledger", None), "debt", None):
                self.steps_owed = debt.log.now
            return self.table(index).square().sum()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(0, 48, 2), batch_size=2)

        def configure_optimizers(self):
            return self.home[1](self.parameters(), lr=LR, weight_decay=0.5)

    saved = []
    for home in (torch.nn.Embedding, torch.optim.AdamW), (dwindle.Embedding, dwindle.AdamW):
        options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "enable_checkpointing": False}
        trainer, module = lightning.Trainer(max_epochs=1, **options, **QUIET), Recommender(home)
        trainer.fit(module)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        saved.append(torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"])
    assert module.steps_owed == 5
    assert_near(*saved)
