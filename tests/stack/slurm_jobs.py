"""What the tasks of test_slurm.py run. The first argument names the function."""

import os
import sys
import time
from pathlib import Path

from loggers import Run


def ranks():
    """The run is opened before the process group. It goes on until a signal stops it."""
    import torch

    from runner import init_dist

    rank = int(os.environ["SLURM_PROCID"])
    with Run("work", [], stop_signals=True) as run:
        init_dist("slurm", "gloo", init_method=f"file://{Path.cwd()}/rendezvous", rank=rank, world_size=2)
        step = 0
        while not run.should_stop:
            step += 1
            total = torch.tensor(rank + 1.0)
            torch.distributed.all_reduce(total)
            run.log({"total": total}, step)
            time.sleep(0.02)
    Path(f"stopped-{rank}").write_text(str(step))


def independent():
    task = int(os.environ["SLURM_ARRAY_TASK_ID"]) * 10 + int(os.environ["SLURM_PROCID"])
    with Run("work", [], name=f"task-{task}") as run:
        for step in range(1, 4):
            run.log({"task": task}, step)


def lightning_fit():
    import lightning
    import torch

    from loggers.adapters.lightning import HooklineCallback

    is_requeued = "SLURM_RESTART_COUNT" in os.environ

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            time.sleep(0 if is_requeued else 0.2)
            loss = self.layer(batch).square().mean()
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    callback = HooklineCallback(backends=["store"])
    options = {"logger": False, "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(default_root_dir="work", max_steps=300, callbacks=[callback], **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1000, 1)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
