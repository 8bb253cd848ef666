"""The demo against the whole stack, and what each service then shows."""

import hashlib
import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import fsspec
import pytest
import torch

from loggers.store import Store
from tests.support.loopback import wait_until

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def demo(stack):
    stack.run("demo", "--epochs=3")
    return stack.folder / "work/demo"


@pytest.fixture
def client(stack, s3_store, monkeypatch):
    """The environment that docs/stack.md gives to a user."""
    for name, value in stack.settings("demo").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HOOKLINE_STORE")
    return Store(stack.settings("demo")["HOOKLINE_STORE"])


def get(url, **headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as reply:
        return reply.read().decode()


def hookline(*arguments):
    command = [Path(sys.executable).with_name("hookline"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_mlflow_keeps_the_runs_in_postgres_and_the_files_in_s3(demo, client):
    import mlflow

    tracker = mlflow.MlflowClient()
    runs = tracker.search_runs([each.experiment_id for each in tracker.search_experiments()])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    s3 = fsspec.filesystem("s3", skip_instance_cache=True)
    for run in runs:
        assert len(tracker.get_metric_history(run.info.run_id, "learning_rate")) > 1
        assert s3.glob(f"mlflow/*/{run.info.run_id}/artifacts/checkpoints/*/*")


def test_mlflow_answers_to_its_name_in_the_network_and_to_no_other(stack):
    stack.up("mlflow")
    url = f"{stack.url('mlflow')}/api/2.0/mlflow/experiments/get?experiment_id=0"
    for host in ("mlflow:5000", "localhost:5001"):
        assert "Default" in get(url, Host=host)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(url, Host="other.invalid")


def test_pull_gives_the_same_bytes_from_the_store_and_from_mlflow(demo, client):
    stored = client.runs()
    assert [run.status for run in stored] == ["finished"] * 12
    run = next(run for run in stored if run.name == "cyclic")
    (folder,) = demo.glob(f"**/runs/{run.id}")
    hookline("pull", run.id, "-o", "store.pth", "--store", client.url)
    hookline("pull", folder, "-o", "mlflow.pth", "--from", "mlflow", "--trust")
    original = (folder.parents[1] / "latest.pth").read_bytes()
    for name in ("store.pth", "mlflow.pth"):
        assert hashlib.sha256(Path(name).read_bytes()).digest() == hashlib.sha256(original).digest()
    assert torch.load("store.pth", weights_only=True)["state_dict"]
    assert "0 problems" in hookline("store", "verify", "--store", client.url)


def test_tensorboard_shows_the_demo(stack, demo):
    def runs_with_a_schedule():
        tags = json.loads(get(f"{stack.url('tensorboard')}/data/plugin/scalars/tags"))
        return sum("learning_rate" in each for each in tags.values())

    wait_until(lambda: runs_with_a_schedule() == 3, "the demo's runs")


def test_the_dashboard_shows_the_store(stack, demo, client):
    wanted = [run.id for run in client.runs()]
    assert len(wanted) == 12
    url = f"{stack.url('dashboard')}/api/runs"
    wait_until(lambda: all(run_id in get(url, Host="localhost:8050") for run_id in wanted), "the demo's runs")
