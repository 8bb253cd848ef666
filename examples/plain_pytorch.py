"""A plain PyTorch loop. Stop it and start it again, and it goes on in the same run."""

from pathlib import Path

import torch

from loggers import Run, TextBackend

WORK_DIR, STEPS = Path("work/plain"), 200
checkpoint = WORK_DIR / "last.pth"

torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs.sum(1, keepdim=True)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=STEPS)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

resume = None
if checkpoint.exists():
    saved = torch.load(checkpoint)
    resume = saved["run"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

backends = [TextBackend(interval=50), "tensorboard"]
with Run(WORK_DIR, backends, config={"max_lr": 0.05}, resume=resume) as run:
    run.watch(optimizer)
    for step in range(run.step + 1, STEPS + 1):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        run.log({"loss": loss}, step)
        if step % 100 == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"run": run.state_dict()}, checkpoint)
            run.log_checkpoint(checkpoint)
