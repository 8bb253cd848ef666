"""A courier's worker, as a thread of the test, against a real MLflow server behind a proxy that injects faults."""

import contextlib
import threading

import pytest

from loggers import MlflowBackend, Run
from loggers.courier.supervisor import assignment_for
from loggers.courier.worker import Worker
from loggers.journal.folder import RunFolder
from tests.support.loopback import wait_until
from tests.support.mlflow_server import FaultyProxy
from tests.support.readback import mlflow_points, mlflow_runs

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(mlflow_server, monkeypatch):
    monkeypatch.setattr("loggers.courier.worker._POLL_SECONDS", 0.05)
    with FaultyProxy(mlflow_server) as proxy:
        yield proxy


@contextlib.contextmanager
def delivering(run, proxy):
    """Yields the worker and its messages. At the end, closes the run and waits for the worker."""
    ended, messages = threading.Event(), []
    assignment = assignment_for("mlflow", MlflowBackend(tracking_uri=proxy.url), 1)
    worker = Worker(RunFolder(run.path), assignment, ended, lambda notice: messages.append(str(notice)))
    worker.start()
    try:
        yield worker, messages
    finally:
        proxy.fault = None
        run.close()
        ended.set()
        worker.join(120)


def log(run, last_step):
    for step in range(run.step + 1, last_step + 1):
        run.log({"loss": float(step)}, step)


def assert_each_point_once(run, proxy):
    (stored,) = mlflow_runs(client := proxy.server.client(), run.id)
    expected = [(step, step) for step in range(1, run.step + 1)]
    assert (stored.info.status, mlflow_points(client, stored.info.run_id)["train/loss"]) == (
        "FINISHED",
        expected,
    )


@pytest.mark.parametrize(
    ("fault", "at_start"), [("down", True), ("frozen", True), (429, True), ("frozen", False), (503, False)]
)
def test_an_outage_costs_one_warning_and_no_point(proxy, monkeypatch, fault, at_start):
    if fault == "frozen":
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
    proxy.fault, run = fault if at_start else None, Run("w", [])
    log(run, 20)
    with delivering(run, proxy) as (worker, messages):
        if not at_start:
            wait_until(lambda: worker.position >= 20, "the first rows")
            proxy.fault = fault
        log(run, 40)
        wait_until(lambda: messages and proxy.faults_served >= 2, "a retry")
        log(run, 60)
    assert [("is failing" in each, "is back" in each) for each in messages] == [(True, False), (False, True)]
    assert_each_point_once(run, proxy)


def test_a_lost_reply_doubles_nothing(proxy):
    proxy.lose_reply_to, run = ["runs/create", "log-batch", "log-batch", "runs/update"], Run("w", [])
    log(run, 499)
    with delivering(run, proxy):
        pass
    assert proxy.lose_reply_to == []
    assert len(proxy.authorizations) < 40  # one for each request
    assert_each_point_once(run, proxy)
