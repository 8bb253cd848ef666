"""Short runs into `./store`, whose curves and checkpoints tell which attempt made them."""

import contextlib
import shutil
from pathlib import Path

from loggers import Run, StoreBackend, pull_checkpoint


def start(work_dir, **arguments):
    backends = [StoreBackend(store="store", checkpoints="all")]
    return Run(work_dir, backends, delivery="inline", provenance=False, **arguments)


def train(run, steps, value):
    """Logs `value` as the loss and saves every fifth step. Returns the checkpoints' states by step."""
    states = {}
    for step in steps:
        run.log({"loss": value}, step)
        if step % 5 == 0:
            path = Path(str(run.path).partition("/runs/")[0], f"{step}.pth")
            path.write_text(f"{value} at {step}")
            run.log_checkpoint(path)
            states[step] = run.state_dict()
    return states


def curve(record):
    return record.scalars("train/loss")[1]


def pulled(run, **arguments):
    arguments |= {} if str(run).startswith("store://") else {"store": "store"}
    return pull_checkpoint(run, "pulled", progress=False, **arguments).path.read_text()


def copy_live(work_dir, copy):
    """As with `cp -r`, a file that the uploader frees or renames meanwhile is left out."""
    with contextlib.suppress(shutil.Error):
        shutil.copytree(work_dir, copy)


def files_of(folder):
    return {str(path): path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}
