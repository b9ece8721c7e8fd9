"""Lightning."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer, callbacks

from dwindle.optim.wrappers import unwrapped


class LearningRateMonitor(callbacks.LearningRateMonitor):
    """Lightning's monitor, which here logs the rate in use under `schedule=` too. Its own logs the base rate.

    Examples:
        >>> import lightning
        >>> from dwindle.hosts.lightning import LearningRateMonitor
        >>> logger = lightning.pytorch.loggers.CSVLogger("logs")
        >>> trainer = lightning.Trainer(logger=logger, callbacks=[LearningRateMonitor(logging_interval="step")])
    """

    def on_train_batch_start(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        with _rates_in_use(trainer):
            super().on_train_batch_start(trainer, *args, **kwargs)

    def on_train_epoch_start(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        with _rates_in_use(trainer):
            super().on_train_epoch_start(trainer, *args, **kwargs)


@contextmanager
def _rates_in_use(trainer: Trainer) -> Iterator[None]:
    scheduled = [
        (group, group["lr"], schedule(int(inner.param_groups[0]["clock"])))
        for optimizer in trainer.optimizers
        if (schedule := getattr(inner := unwrapped(optimizer), "schedule", None))
        for group in optimizer.param_groups
    ]
    try:
        for group, lr, eta in scheduled:
            group["lr"] = lr * eta
        yield
    finally:
        for group, lr, _ in scheduled:
            group["lr"] = lr
