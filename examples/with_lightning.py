"""Lightning, with one callback added."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from loggers.adapters.lightning import HooklineCallback


class Regression(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.layer(inputs), targets)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)]


torch.manual_seed(0)
inputs = torch.randn(320, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16)

trainer = lightning.Trainer(
    default_root_dir="work/lightning",
    max_epochs=3,
    devices=1,
    logger=False,
    callbacks=[HooklineCallback(backends=["tensorboard"])],
)
trainer.fit(Regression(lr=0.05), loader)
