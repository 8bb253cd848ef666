import os
import random
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from loggers import MlflowBackend, Run, StoreBackend, WandbBackend, pull_checkpoint
from loggers.errors import FormatError, HooklineError
from tests.support.stores import flip_a_byte, read_content, write_content
from tests.support.wandb_artifacts import ArtifactStandIn

pytestmark = pytest.mark.slow

WEIGHTS = random.Random(0).randbytes(1 << 20)
FOLDER = {"config.json": b"{}", "shards/one": b"weights"}


def train(*backends):
    with Run("work", backends, timeout=300) as run:
        for step in range(1, 201):  # enough to fill several blocks of an offline W&B file
            run.log({f"loss_{n}": 1 / step for n in range(10)}, step)
        run.log_checkpoint(write_content(Path("checkpoint-100"), FOLDER), 100, best=True)
        run.log_checkpoint(write_content(Path("last.pth"), WEIGHTS), 200)
    os.remove("last.pth")


def check_round_trips(source):
    pulled = pull_checkpoint("work", "out/")
    assert (pulled.source, pulled.step, pulled.path) == (source, 200, Path("out/last.pth"))
    assert pulled.path.read_bytes() == WEIGHTS
    for which in ("best", 100):
        assert (
            read_content(pull_checkpoint("work", f"out/{which}", which=which, source=source).path) == FOLDER
        )
    with pytest.raises(FileNotFoundError, match=r"no checkpoint at step 7"):
        pull_checkpoint("work", which=7)
    assert sorted(os.listdir("out")) == ["100", "best", "last.pth"]


def test_mlflow(mlflow_server):
    train(StoreBackend(checkpoints=None), MlflowBackend(tracking_uri=mlflow_server.url, checkpoints="all"))
    check_round_trips("mlflow")
    for path in Path(mlflow_server.folder).glob("artifacts/**/checkpoints/200/last.pth"):
        flip_a_byte(path)
    with pytest.raises(FormatError, match="download is damaged"):
        pull_checkpoint("work", "out/last.pth")
    assert Path("out/last.pth").read_bytes() == WEIGHTS


def test_wandb_offline(monkeypatch, tmp_path):
    train(WandbBackend(checkpoints="all"))
    check_round_trips("wandb")
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "another-machine"))
    with pytest.raises(HooklineError, match="wandb sync"):
        pull_checkpoint("work")


def test_wandb_online(monkeypatch):
    with ArtifactStandIn() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        train(WandbBackend(checkpoints="all"))
        # In a process of its own, since the SDK remembers the server and the key for as long as it lives.
        code = f"from {__name__} import check_round_trips; check_round_trips('wandb')"
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
        subprocess.run([sys.executable, "-c", code], check=True)

        (name,) = (name for name in server.objects if name.endswith("last.pth"))
        server.objects[name] = WEIGHTS[::-1]
        command = [sys.executable, "-m", "hookline", "pull", "work", "-o", "out/last.pth"]
        failed = subprocess.run(command, capture_output=True, text=True)
        assert failed.returncode == 1
        # That SDK lets the file through, so it meets our own check.
        cause = "download is damaged" if version("wandb").startswith("0.22.") else "digest mismatch"
        assert cause in failed.stderr.lower()
        assert Path("out/last.pth").read_bytes() == WEIGHTS
