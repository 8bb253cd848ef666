"""Runs the three schedules with a progress bar, then shows where to look."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hookline.demo.training import SCHEDULES, Places, train
from hookline.terminal import print_table
from loggers import RunRecord, read_run
from loggers._util.secrets import redact_text
from loggers.charts import plot_runs
from loggers.delivery.backlog import backlog
from loggers.journal.folder import RunFolder
from runner import Hook


class _ProgressHook(Hook):
    def __init__(self, name: str, epochs: int) -> None:
        columns = (
            TextColumn(f"{name:<14} epoch"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
        )
        self._bar = Progress(*columns)
        self._task = self._bar.add_task("", total=epochs)

    def before_run(self, runner: Any) -> None:
        self._bar.start()

    def after_evaluate(self, runner: Any, metrics: Any) -> None:
        self._bar.update(self._task, advance=1, description=f"val accuracy {metrics['accuracy']:.1%}")

    def teardown(self, runner: Any, status: str) -> None:
        self._bar.stop()


def run_demo(out: Path, epochs: int) -> bool:
    """True if everything was delivered."""
    places = Places(
        out,
        tracking_uri=os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{out / 'mlflow.db'}",
        store=os.environ.get("HOOKLINE_STORE") or str(out / "store"),
    )
    for name in SCHEDULES:
        train(name, epochs, places, _ProgressHook(name, epochs))
    records = [read_run(out / name) for name in SCHEDULES]
    plot_runs([record.path for record in records], out / "schedules.png", log=["train/loss"])
    headers = ["Run", "Status", "Steps", "Peak LR", "Val accuracy", "Checkpoint", "Undelivered"]
    print_table(headers, [_summary(record) for record in records])
    for title, command in _commands(places, records[-1]).items():
        print(f"{title:<14} {redact_text(command)}")
    return not any(_undelivered(record) for record in records)


def _undelivered(record: RunRecord) -> list[str]:
    return [name for name, count in backlog(RunFolder(record.path)).items() if count]


def _summary(record: RunRecord) -> list[str]:
    steps, rates = record.scalars("learning_rate")
    accuracy = record.scalars("val/accuracy")[1][-1]
    figures = [str(steps[-1]), f"{max(rates):.3g}", f"{accuracy:.1%}"]
    return [
        record.name,
        record.status,
        *figures,
        record.checkpoints[-1].name,
        ", ".join(_undelivered(record)) or "-",
    ]


def _commands(places: Places, record: RunRecord) -> dict[str, str]:
    out, uri = shlex.quote(_short(places.out)), places.tracking_uri
    mlflow = f"{_tool('mlflow')} ui --backend-store-uri {shlex.quote(uri)}"
    return {
        "Dashboard": f"{_tool('hookline')} ui {out}",
        "TensorBoard": f"{_tool('tensorboard')} --logdir {out}",
        "MLflow": uri if uri.startswith("http") else mlflow,
        "W&B (upload)": f"{_tool('wandb')} sync {out}/*/wandb/offline-run-*",
        "Store": f"{_tool('hookline')} store ls --store {shlex.quote(places.store)}",
        "Checkpoint": f"{_tool('hookline')} pull {shlex.quote(_short(record.path))} -o last.pth",
        "Plot": _short(places.out / "schedules.png"),
    }


def _tool(name: str) -> str:
    """As it must be typed: `make demo` does not activate its environment."""
    path = Path(sys.executable).with_name(name)
    return name if shutil.which(name) == str(path) or not path.exists() else shlex.quote(_short(path))


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
