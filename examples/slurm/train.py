"""The script of train.sbatch. Every start of the job runs the same code."""

import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from runner import IterBasedRunner


class Regression(torch.nn.Linear):
    def train_step(self, batch, optimizer):
        time.sleep(0.05)  # stands in for a model that is worth a cluster
        inputs, targets = batch
        return {"loss": torch.nn.functional.mse_loss(self(inputs), targets), "num_samples": len(inputs)}


work_dir = Path(sys.argv[1])
torch.manual_seed(0)
inputs = torch.randn(320, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16, shuffle=True, num_workers=1)
model = Regression(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)

runner = IterBasedRunner(model, optimizer=optimizer, work_dir=work_dir, max_iters=400)
runner.register_training_hooks(
    lr_config={"policy": "CosineAnnealing", "min_lr": 0.0},
    optimizer_config={},
    checkpoint_config={"interval": 100, "max_keep_ckpts": 2},
    log_config={
        "hooks": [
            {"type": "TextLoggerHook"},
            {"type": "BackendLoggerHook", "backend": "store", "interval": 1},
        ]
    },
)
runner.auto_resume(fallback=f"store://{work_dir.name}")  # a run is named after its work dir
runner.run([loader], [("train", 1)])
