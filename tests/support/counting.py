"""A model whose loss is its input, so that every logged value can be told in advance."""

import logging

import torch

from runner import EpochBasedRunner


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def train_step(self, batch, optimizer=None):
        return {"loss": batch.float().mean(), "num_samples": len(batch)}

    def val_step(self, batch, optimizer=None):
        return self.train_step(-batch)


class Scored(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(torch.zeros(1))

    def evaluate(self, results, logger=None):
        return {"mAP": 0.5, "loss": 7.0, "summary": "good"}


def make_runner(*hooks, cls=EpochBasedRunner, model=None, **options):
    model = Counting() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    logger = logging.getLogger("counting")
    logger.setLevel(logging.INFO)
    runner = cls(model, optimizer=optimizer, work_dir="w", logger=logger, **options)
    for hook in hooks:
        runner.register_hook(hook)
    return runner
