"""A tiny BERT built from a config. As a program, it ends its training in each way, and trains on two ranks."""

import gc
import os
import signal
import sys
import time

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from loggers import StoreBackend
from loggers.adapters.accelerate import HooklineTracker
from loggers.adapters.transformers import HooklineCallback
from tests.support import accelerate_loop

SCORES = [0.25, 0.75, 0.5, 0.125]


class Witness(TrainerCallback):
    """Notes what each step really used, and makes a mishap happen in one."""

    def __init__(self, mishaps=None):
        self.used = {}
        self.mishaps = mishaps or {}

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.mishaps.get(step := state.global_step + 1, lambda: None)()
        self.used[step] = [(group["lr"], group["betas"][0]) for group in optimizer.param_groups]


def trainer(*callbacks, groups=False, **options):
    """Three epochs of four steps. The second scores best."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=8, max_position_embeddings=4, **sizes))
    rows = [{"input_ids": [n, 7 - n], "labels": n % 2} for n in range(8)]
    defaults = {
        "output_dir": "out",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "warmup_steps": 2,
        "logging_steps": 3,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "metric_for_best_model": "score",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    parts = [
        {"name": "body", "params": model.bert.parameters(), "lr": 0.001},
        {"name": "head", "params": model.classifier.parameters(), "lr": 0.01, "betas": (0.8, 0.99)},
    ]
    made = Trainer(
        model,
        TrainingArguments(**defaults | options),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {"score": SCORES[int(made.state.epoch or 1) - 1]},
        callbacks=list(callbacks),
        optimizers=(torch.optim.AdamW(parts) if groups else None, None),
    )
    return made


def fail():
    raise RuntimeError("out of memory")


MISHAPS = {
    "exception": fail,
    "caught": fail,
    "ctrl-c": lambda: signal.raise_signal(signal.SIGINT),
    "sigterm": lambda: signal.raise_signal(signal.SIGTERM),
}


def suffer(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trainer(HooklineCallback(), Witness({6: MISHAPS[name]}), output_dir=name).train()
    except RuntimeError:
        if name != "caught":
            raise


def be_rank(rank, port):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    save = torch.save

    def save_late(value, path, **options):
        time.sleep(0.2)
        save(value, path, **options)

    if rank == "1":
        torch.save = save_late
    store = StoreBackend(store="store", checkpoints="all")
    callback = HooklineCallback(backends=[store], delivery="inline")
    trainer(callback, output_dir="ranks", ddp_backend="gloo").train()
    tracker = HooklineTracker("accelerated", [store], delivery="inline")

    def log(accelerator, step, loss):
        tracker.run.log_text("rank", rank, step)

    accelerate_loop.train(tracker, folder="states", steps=8, log=log)


def main(port):
    """Forks share the slow imports, and each still ends as a program does."""
    gc.freeze()  # or each would spend seconds on its way out, collecting the imports
    for jobs in [*([(suffer, name)] for name in MISHAPS), [(be_rank, rank, port) for rank in "01"]]:
        for function, *arguments in jobs:
            if os.fork() == 0:
                return function(*arguments)
        for _ in jobs:
            os.wait()
    return None


if __name__ == "__main__":
    main(sys.argv[1])
