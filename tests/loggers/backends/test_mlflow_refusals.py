"""What MLflow refuses is listed, or kept for `hookline sync`. It is never called delivered, and holds up nothing."""

import json
from pathlib import Path

import mlflow
import pytest

from loggers import MlflowBackend, Run
from loggers.backends.base import Context
from loggers.backends.mlflow.runs import find_or_create_run
from loggers.delivery.from_journal import Delivery
from loggers.errors import BlockedError
from loggers.journal.folder import RunFolder
from tests.support.mlflow_server import FaultyProxy
from tests.support.readback import mlflow_points, mlflow_runs


class Refusing(FaultyProxy):
    """`refusal` gives the answer to a batch, or None to pass it on."""

    def __init__(self, server, refusal):
        super().__init__(server)
        self.refusal, self.batches = refusal, 0

    def answer(self, method, path, headers, body):
        self.batches += path.endswith("log-batch")
        if path.endswith("log-batch") and (refused := self.refusal(json.loads(body))):
            status, code, message = refused
            return (
                status,
                {},
                (json.dumps({"error_code": code, "message": message}) if code else message).encode(),
            )
        return super().answer(method, path, headers, body)


pytestmark = pytest.mark.slow


def logged(rows, uri, **arguments):
    with Run("w", [], provenance=False, **arguments) as run:
        for step, row in enumerate(rows, 1):
            run.log(row, step)
    return run, Delivery(RunFolder(run.path), "mlflow", MlflowBackend(tracking_uri=uri).resolve(), 1, print)


def finish(delivery):
    while delivery.advance():
        pass


def held(client, run):
    (found,) = mlflow_runs(client, run.id)
    return mlflow_points(client, found.info.run_id)


def with_metric(name, answer):
    return lambda batch: any(each["key"] == name for each in batch.get("metrics", ())) and answer


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("passes", (500, "INTERNAL_ERROR", "oops")),
        ("passes", (502, None, "Bad Gateway")),
        ("passes", (429, "REQUEST_LIMIT_EXCEEDED", "slow down")),
        ("passes", (400, "BAD_REQUEST", "QueuePool limit of size 5 overflow 10 reached")),
        ("item", (400, "BAD_REQUEST", "exceeded maximum allowed number of metrics")),
        ("item", (400, "INVALID_PARAMETER_VALUE", "bad name")),
        ("item", (400, "QUOTA_EXCEEDED", "too many")),
        ("item", (413, None, "Request Entity Too Large")),
        ("user", (401, None, "Unauthorized")),
        ("user", (403, "PERMISSION_DENIED", "no")),
        ("user", (404, None, "Not Found")),
        ("user", (200, None, "<html>Please log in</html>")),
        ("user", (400, "INVALID_PARAMETER_VALUE", "The run 1 must be in the 'active' state.")),
    ],
    ids=str,
)
def test_each_point_arrives_once_or_is_listed(mlflow_server, kind, answer):
    with Refusing(mlflow_server, with_metric("train/odd", answer)) as proxy:
        run, delivery = logged([{"loss": 1, "odd": 1}, {"loss": 2}], proxy.url)
        if kind != "item":
            with pytest.raises(BlockedError if kind == "user" else mlflow.MlflowException):
                finish(delivery)
            proxy.refusal = lambda batch: None
        finish(delivery)
    points = held(mlflow_server.client(), run)
    assert points.pop("train/loss") == [(1, 1), (2, 2)]
    assert (points, delivery.cursor.skipped_count) == (
        ({}, 1) if kind == "item" else ({"train/odd": [(1, 1)]}, 0)
    )


def test_a_name_that_is_always_refused_is_counted_and_costs_few_requests(mlflow_server):
    with Refusing(mlflow_server, with_metric("train/odd", (400, "BAD_REQUEST", "no"))) as proxy:
        run, delivery = logged([{"loss": 1, "odd": 1}] * 200, proxy.url)
        finish(delivery)
    assert (len(held(mlflow_server.client(), run)["train/loss"]), delivery.cursor.skipped_count) == (200, 200)
    assert proxy.batches < 40


def test_a_server_that_begins_to_refuse_every_point_blocks_and_loses_none(mlflow_server):
    def refusal(batch):
        return any(int(each["step"]) > 4 for each in batch.get("metrics", ())) and (
            400,
            "BAD_REQUEST",
            "full",
        )

    with Refusing(mlflow_server, refusal) as proxy:
        run, delivery = logged([{"loss": 1}] * 40, proxy.url)
        with pytest.raises(BlockedError, match="full"):
            finish(delivery)
        proxy.refusal = lambda batch: None
        finish(delivery)
    assert (len(held(mlflow_server.client(), run)["train/loss"]), delivery.cursor.skipped_count) == (40, 0)


def test_a_server_with_limits_of_its_own_gets_the_params_that_fit_and_the_whole_config(mlflow_server):
    taken = []

    def refusal(batch):
        params = batch.get("params", [])
        if len(taken) + len(params) > 200 or any(len(each["value"]) > 500 for each in params):
            return 400, "INVALID_PARAMETER_VALUE", "A field of the entity is over the size limit."
        return taken.extend(params)

    config = {"long": "x" * 900} | {f"key{n}": n for n in range(300)}
    with Refusing(mlflow_server, refusal) as proxy:
        run, delivery = logged([{"loss": 1}], proxy.url, config=config)
        finish(delivery)
        (found,) = mlflow_runs(client := mlflow_server.client(), run.id)
        assert (
            json.loads(Path(client.download_artifacts(found.info.run_id, "config.json")).read_text())
            == config
        )
    assert (len(found.data.params), len(found.data.params["long"])) == (200, 500)
    assert ["refused 101 params" in each for each in delivery.cursor.skipped] == [True]


def test_a_file_store_skips_the_name_that_it_cannot_hold_and_doubles_nothing(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    run, delivery = logged(
        [{"loss": 1, "loss/box": 1, "acc": 1}] * 5, uri := Path("mlruns").absolute().as_uri()
    )
    finish(delivery)
    expected = [(step, 1) for step in range(1, 6)]
    assert held(mlflow.MlflowClient(uri), run) == {"train/loss": expected, "train/acc": expected}
    assert delivery.cursor.skipped_count == 5


@pytest.mark.parametrize("uri", ["nonsense://store", "sqlite:///notes.txt", "mlruns"])
def test_a_store_that_cannot_be_opened_blocks(uri):
    if uri == "mlruns" and not hasattr(mlflow.environment_variables, "MLFLOW_ALLOW_FILE_STORE"):
        pytest.skip("this MLflow allows the file store")
    Path("notes.txt").write_text("This is not a database. " * 10)
    with pytest.raises(BlockedError):
        finish(logged([{"loss": 1}], uri)[1])


def test_databricks_without_an_experiment_blocks_and_names_the_option(mlflow_sqlite):
    backend, context = MlflowBackend(tracking_uri="databricks"), Context("id", "w", 0, 1, Path(), Path())
    with pytest.raises(BlockedError, match="exp_name"):
        find_or_create_run(mlflow.MlflowClient(mlflow_sqlite), backend, context)
