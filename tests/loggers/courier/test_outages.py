"""A courier's worker, as a thread of the test, against a real MLflow server behind a proxy that injects faults."""

import contextlib
import errno
import threading

import pytest

from loggers import MlflowBackend, Run, attach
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


def score(run, url):
    """Another address of the server stands for another machine: no lock is shared with the trainer."""
    with attach(run.path, [MlflowBackend(tracking_uri=url)]) as side:
        side.log({"score": 0.5}, 5, mode="val")


def assert_one_run_with_the_score(run, proxy):
    assert_each_point_once(run, proxy)
    (stored,) = mlflow_runs(proxy.server.client(), run.id)
    assert stored.data.metrics["val/score"] == 0.5


def overtaken_by_a_guest(proxy):
    """Returns the run and its worker's messages."""
    asked, overtaken, run = threading.Event(), threading.Event(), Run("w", [])
    proxy.hold["runs/create"] = lambda: (asked.set(), overtaken.wait(60))
    log(run, 20)
    with delivering(run, proxy) as (_, messages):
        assert asked.wait(60)
        score(run, proxy.server.url)
        overtaken.set()
    return run, messages


@pytest.mark.parametrize("lost", [[], ["runs/create"]])
def test_a_guest_that_overtakes_the_creation_of_the_run_shares_it(proxy, lost):
    proxy.lose_reply_to = [*lost]
    run, _ = overtaken_by_a_guest(proxy)
    assert_one_run_with_the_score(run, proxy)


def test_a_twin_that_may_not_be_deleted_is_named_and_stays_empty(proxy, mocker):
    mocker.patch("mlflow.MlflowClient.delete_run", side_effect=PermissionError(errno.EACCES, "no"))
    run, messages = overtaken_by_a_guest(proxy)
    empty, full = sorted(mlflow_runs(proxy.server.client(), run.id), key=lambda each: len(each.data.metrics))
    assert (empty.data.metrics, full.data.metrics) == ({}, {"train/loss": 20, "val/score": 0.5})
    assert full.info.status == "FINISHED"
    assert sum(empty.info.run_id in each for each in messages) == 1


def test_two_that_create_the_run_in_lockstep_end_with_one(proxy):
    run, together = Run("w", []), threading.Barrier(2, timeout=60)
    log(run, 20)
    with FaultyProxy(proxy.server) as other:
        for each in (proxy, other):

            def create(each=each):
                each.hold["runs/search"] = together.wait
                together.wait()

            each.hold |= {"runs/create": create, "runs/delete": together.wait}
        with delivering(run, proxy):
            score(run, other.url)
    assert_one_run_with_the_score(run, proxy)
    assert proxy.hold == other.hold == {}
