"""A tiny Lightning model that notes what it really did."""

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader

STEPS_PER_EPOCH = 4
VAL_LOSSES = [0.75, 0.25, 0.5, 0.625]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        self.used = {}
        self.mishaps = {}

    def training_step(self, batch, batch_idx):
        self.mishaps.get(step := self.global_step + 1, lambda: None)()
        loss = self.head(self.body(batch)).pow(2).mean()
        self.log("train_loss", loss)
        body, head = self.optimizers().param_groups
        self.used[step] = {
            "train/loss": loss.item(),
            "learning_rate/body": body["lr"],
            "learning_rate/head": head["lr"],
            "momentum": body["momentum"],
        }
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", VAL_LOSSES[self.current_epoch % 4], sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("acc", 0.5)

    def configure_optimizers(self):
        groups = [{"name": name, "params": part.parameters()} for name, part in self.named_children()]
        optimizer = torch.optim.SGD(groups, momentum=0.9)
        rates = [self.hparams.lr / 10, self.hparams.lr]
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        rows = torch.randn(2 * STEPS_PER_EPOCH, 2, generator=torch.Generator().manual_seed(0))
        return DataLoader(rows, batch_size=2)

    val_dataloader = test_dataloader = train_dataloader


def trainer(*callbacks, **options):
    return Trainer(callbacks=list(callbacks), **{"max_epochs": 3} | QUIET | options)
