import math
import sqlite3
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from loggers.errors import HooklineError
from loggers.importers import import_logs
from loggers.record import read_run


def imported(source, **options):
    return [read_run(run.path) for run in import_logs(source, "out", **options)]


def train(client, experiment):
    run = client.create_run(
        client.create_experiment(experiment), 1000, {"team": "vision"}, f"{experiment}-1"
    ).info
    metrics = [Metric("train_loss", value, 2000 + step, step) for step, value in enumerate([math.inf, 0.5])]
    metrics += [
        Metric("lr", 0.1, 2001, 1),
        Metric("eval_acc", 0.25, 3000, 0),
        Metric("eval_acc", 0.75, 4000, 0),
    ]
    client.log_batch(
        run.run_id, metrics, [Param("depth", "18"), Param("version", "1.10"), Param("password", "hunter22")]
    )
    client.set_terminated(run.run_id, "FAILED")
    return run


def check(run):
    assert run.scalars("train/loss") == ([0, 1], [math.inf, 0.5])
    assert run.series("train/loss").times.tolist() == [2, 2.001]
    assert run.scalars("val/acc") == ([0, 1], [0.25, 0.75])
    assert run.scalars("learning_rate") == ([1], [0.1])
    assert run.config == {"depth": 18, "version": "1.10", "password": "***"}
    assert (run.name, run.status, run.tags["team"]) == ("resnet-1", "failed", "vision")


@pytest.mark.slow
def test_a_database_by_file_uri_or_experiment(mlflow_sqlite):
    client = MlflowClient(mlflow_sqlite)
    train(client, "resnet"), train(client, "vit")
    [run] = imported(mlflow_sqlite, experiment="resnet")
    check(run)
    found = import_logs(mlflow_sqlite.removeprefix("sqlite:///"), "out")
    assert {run.name: run.is_new for run in found} == {"resnet-1": False, "vit-1": True}
    with pytest.raises(HooklineError, match="Did you mean 'resnet'"):
        import_logs(mlflow_sqlite, "out", experiment="resnt")


def test_a_file_store(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        train(MlflowClient(Path("mlruns").resolve().as_uri()), "resnet")
    [run] = imported("mlruns")
    check(run)


def test_another_database_is_left_as_it_is():
    with sqlite3.connect("other.db") as database:
        database.execute("CREATE TABLE things (name)")
    database.close()
    before = Path("other.db").read_bytes()
    with pytest.raises(HooklineError, match="no database of MLflow's"):
        import_logs("other.db", "out")
    assert Path("other.db").read_bytes() == before
