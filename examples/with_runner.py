"""The runner, configured as in mmcv."""

import logging

import torch
from torch.utils.data import DataLoader, TensorDataset

from runner import EpochBasedRunner


class Regression(torch.nn.Linear):
    def train_step(self, batch, optimizer):
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self(inputs), targets)
        return {"loss": loss, "num_samples": len(inputs)}


logging.basicConfig(level=logging.INFO, format="%(message)s")
torch.manual_seed(0)
inputs = torch.randn(320, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16)
model = Regression(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

runner = EpochBasedRunner(
    model, optimizer=optimizer, work_dir="work/runner", logger=logging.getLogger("example"), max_epochs=3
)
runner.register_training_hooks(
    lr_config={"policy": "CosineAnnealing", "min_lr": 0.0, "by_epoch": False},
    optimizer_config={"grad_clip": None},
    checkpoint_config={"interval": 1},
    log_config={"interval": 10, "hooks": [{"type": "TextLoggerHook"}, {"type": "TensorboardLoggerHook"}]},
)
runner.run([loader], [("train", 1)])
