"""AdamWR in Lightning. The restarts are inside the optimizer, so there is no scheduler to configure."""

import lightning
import torch
from torch import nn

import dwindle


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        self.losses = []

    def training_step(self, x):
        loss = nn.functional.mse_loss(self.network(x), x.sum(1, keepdim=True))
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return dwindle.AdamWR(dwindle.param_groups(self), lr=0.03, first_cycle=10)


module = Regression()
trainer = lightning.Trainer(max_steps=30, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(module, torch.utils.data.DataLoader(torch.randn(960, 8), batch_size=32))
print(f"loss {module.losses[0]:.3f} -> {module.losses[-1]:.3f}")
