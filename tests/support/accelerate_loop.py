"""A small Accelerate loop that notes what it really did."""

import torch
from accelerate import Accelerator


def every_step(accelerator, step, loss):
    accelerator.log({"loss": loss}, step=step)


def prepare(tracker, accumulation=1, **options):
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, log_with=tracker, gradient_accumulation_steps=accumulation, **options)
    accelerator.init_trackers("project", {"width": 2})
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


def train(tracker, *, steps=12, folder="states", resume=None, log=every_step, accumulation=1):
    """Saves every fourth step. `resume` is a checkpoint and its step. Returns each step's values by tag."""
    accelerator, model, optimizer, scheduler = prepare(tracker, accumulation)
    source, start = resume or (None, 0)
    if source:
        accelerator.load_state(source)
    used = {}
    for step in range(start + 1, steps + 1):
        (group,) = optimizer.param_groups
        used[step] = {"learning_rate": group["lr"], "momentum": group["betas"][0]}
        for _ in range(accumulation):
            with accelerator.accumulate(model):
                loss = model(torch.ones(2)).pow(2).sum()
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        used[step]["train/loss"] = loss.item()
        log(accelerator, step, loss.item())
        if step % 4 == 0:
            accelerator.save_state(f"{folder}/step_{step}")
    accelerator.end_training()
    return used
