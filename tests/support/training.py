"""A tiny model, data and hooks for tests that need a real training run."""

import logging

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from runner import EpochBasedRunner, Hook, IterBasedRunner, set_random_seed


class Points(Dataset):
    """A fixed regression problem. `reads` lists the samples loaded in this process."""

    def __init__(self, size=16, jitter=0.0):
        generator = torch.Generator().manual_seed(size)
        self.x = torch.randn(size, 4, generator=generator)
        self.y = self.x.sum(1, keepdim=True).tanh()
        self.jitter = jitter
        self.reads = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads.append(index)
        noise = self.jitter * torch.randn(4) if self.jitter else 0
        return self.x[index] + noise, self.y[index]

    def evaluate(self, results, logger=None):
        return {"error": (torch.stack(results) - self.y).abs().mean()}


class Net(nn.Module):
    def __init__(self, dropout=0.0, batch_norm=False):
        super().__init__()
        norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout))
        self.predictor = nn.Linear(8, 1)

    def forward(self, x):
        return self.predictor(self.body(x))

    def train_step(self, batch, optimizer=None):
        x, y = batch
        loss = nn.functional.mse_loss(self(x).float(), y)
        return {"loss": loss, "log_vars": {"loss": loss.detach()}, "num_samples": len(x)}

    val_step = train_step


class Probe(Hook):
    """Collects `read(runner)` at a stage, in `seen`."""

    def __init__(self, stage, read):
        self.seen = []
        setattr(self, stage, lambda runner, *_: self.seen.append(read(runner)))


def probe(runner, stage, read, priority="LOWEST"):
    hook = Probe(stage, read)
    runner.register_hook(hook, priority)
    return hook.seen


def make_loader(size=16, batch_size=4, jitter=0.0, **options):
    return DataLoader(Points(size, jitter), batch_size=batch_size, **options)


def make_runner(work_dir="work", *, max_epochs=None, max_iters=None, model=None, lr=0.1, seed=0, **options):
    """An EpochBasedRunner, or an IterBasedRunner if `max_iters` is given, with SGD and no hooks."""
    set_random_seed(seed)
    if model is not None and not isinstance(model, nn.Module):
        model = model()
    model = Net() if model is None else model
    if "optimizer" not in options:
        options["optimizer"] = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    options.setdefault("logger", logging.getLogger("test"))
    kind = EpochBasedRunner if max_iters is None else IterBasedRunner
    return kind(model, work_dir=work_dir, max_epochs=max_epochs, max_iters=max_iters, **options)


def train(runner, loader=None):
    runner.run([make_loader() if loader is None else loader], [("train", 1)])
    return runner


def scripted(name, scores):
    """An EvalHook's `dataloader` and `test_fn`, such that the evaluations give `scores` in turn."""
    remaining = iter(scores)
    return {"dataloader": DataLoader([0]), "test_fn": lambda model, loader: {name: next(remaining)}}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
