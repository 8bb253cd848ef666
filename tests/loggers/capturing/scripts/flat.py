"""Top-level code with a hand-set LR, accumulation, a loader with a worker, and a checkpoint. It only prints."""

import argparse
import hashlib
import json
import os
import random
import signal
import sys

assert "numpy" not in sys.modules, "a variable set here would come too late for it"

import numpy as np  # noqa: E402
import torch  # noqa: E402

parser = argparse.ArgumentParser()
parser.add_argument("--name")
parser.add_argument("--api-key")
parser.parse_args()
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(0)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
        return torch.randn(3)


model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.9))
batches = iter(torch.utils.data.DataLoader(Data(), batch_size=2, num_workers=1))
rates, losses = [], []
for step in range(4):
    rates.append(0.01 * random.random())
    optimizer.param_groups[0]["lr"] = rates[-1]
    losses.append(0.0)
    for _ in range(2):
        loss = model(next(batches)).square().mean() / 2
        loss.backward()
        losses[-1] += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    print("step", step)
torch.save({"model": model.state_dict()}, "ckpt.pt")

seen = {
    "rates": rates,
    "losses": losses,
    "weights": hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest(),
    "random": [random.random(), np.random.rand(), torch.rand(()).item()],
    "main": [__name__, __file__, __spec__, sys.argv, sys.path],
    "signals": [str(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGPIPE)],
    "streams": [sys.stdout is sys.__stdout__, sys.stdout.fileno(), os.isatty(0)],
}
print(json.dumps(seen))
torch.ones(()).backward()
