"""Real trainers that hang, and the webhook."""

import contextlib
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from loggers import Run, read_run, read_runs
from loggers.alerts.stalls import patience, watch
from loggers.events import Plan, Scalars
from loggers.journal.writer import JournalWriter, run_folder
from loggers.testing import MemoryBackend
from tests.support.loopback import LoopbackServer, wait_until

SECRET = "/hooks/T000/hushhush"
HANGS = """
import ctypes, pathlib, time, loggers

with loggers.Run("work", [], config={"webhook": %(url)r}, alerts={"stall": 1.5, "webhook": %(url)r}) as run:
    while not any(run.path.glob("cursors/*.lock")):  # a thread hands the run to the courier, and needs the GIL
        time.sleep(0.01)
    pathlib.Path("work/five.pt").write_text("weights")
    for step in range(1, 8):
        run.log({"loss": 1.0, "learning_rate": 0.25}, step)
        if step == 5:
            run.log_checkpoint("work/five.pt", step)
    ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # PyDLL keeps the GIL
    run.log({"loss": 1.0}, 8)
"""


class Webhook(LoopbackServer):
    def __init__(self, *statuses):
        super().__init__()
        self.statuses, self.posts = list(statuses), []

    def answer(self, method, path, headers, body):
        if (status := self.statuses.pop(0) if self.statuses else 200) == 200:
            self.posts.append((path, json.loads(body)))
        return status, {}, b""


def assert_secret_is_kept(folder, *texts):
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert files
    assert not [data for data in (*files, *(text.encode() for text in texts)) if b"hushhush" in data]


@contextlib.contextmanager
def started(script):
    Path("train.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "train.py"], env=environment, **pipes) as trainer:
        try:
            yield trainer
        finally:
            trainer.kill()


@pytest.mark.slow
def test_a_trainer_that_hangs_with_the_gil_raises_its_alert_at_the_webhook(tmp_path):
    with Webhook(503) as webhook, started(HANGS % {"url": webhook.url + SECRET}) as trainer:
        wait_until(lambda: any(post["step"] == 7 for _, post in webhook.posts), "the alert")
        assert read_runs(["work"])[0].last_step == 7
        _, errors = trainer.communicate("go on")
    ((path, post),) = [each for each in webhook.posts if each[1]["step"] == 7]
    assert (path, post["kind"], post["learning_rate"], post["checkpoint"]) == (
        SECRET,
        "stall",
        0.25,
        "five.pt",
    )
    (record,) = read_runs(["work"])
    assert (record.status, record.last_step, record.problems) == ("finished", 8, [])
    assert [alert.message for alert in record.alerts if alert.step == 7] == [post["message"]]
    assert errors.count(post["message"]) == 1
    assert "not delivered" not in errors
    assert_secret_is_kept(tmp_path / "work", errors)


@pytest.mark.slow
def test_the_watchdog_leaves_with_a_killed_trainer():
    script = "import loggers\nrun = loggers.Run('.', [], provenance=False, alerts={'stall': 1e4})\ninput()"
    with started(script) as trainer:
        wait_until(psutil.Process(trainer.pid).children, "the watchdog")
        trainer.kill()
        assert trainer.stderr.read() == ""  # it ends only when the watchdog has let go of it


@pytest.mark.slow
def test_system_samples_do_not_hide_a_stall_and_inline_backends_learn_of_it(tmp_path):
    tracker = MemoryBackend()
    with Run(tmp_path, [tracker], provenance=False, system_metrics=0.1, alerts={"stall": 1}) as run:
        run.log({"loss": 1.0}, 3)
        wait_until(
            lambda: any(getattr(event, "kind", "") == "stall" for event in tracker.events), "the alert"
        )
    assert [(alert.kind, alert.step) for alert in read_run(run.path).alerts] == [("stall", 3)]


@pytest.mark.slow
@pytest.mark.parametrize("status", [200, 404])
def test_a_run_that_ends_as_it_breaks_still_posts(tmp_path, monkeypatch, caplog, status):
    with Webhook(*[status] * 9) as webhook:
        monkeypatch.setenv("HOOKLINE_WEBHOOK", webhook.url + SECRET)
        with Run(tmp_path, [], name="<!here>", delivery="inline") as run:
            run.log_text("note", "not for the webhook")
            run.log({"loss": math.nan}, 1)
    if status == 200:
        ((_, post),) = webhook.posts
        assert post["text"] == "&lt;!here&gt;: train/loss is nan at step 1; no checkpoint before it"
        assert (post["run"], len(caplog.messages)) == (run.id, 1)
    else:
        assert "webhook: skipped " in caplog.text
        assert "the webhook answered with status 404" in caplog.text
    assert_secret_is_kept(tmp_path, caplog.text)


def row(mode, step, minutes):
    return Scalars(mode=mode, step=step, time=1 + 60 * minutes, values={"loss": 1.0})


@pytest.mark.parametrize(
    ("events", "longest", "minutes"),
    [
        ([], 0, math.inf),
        ([row("train", 9, 2)], 0, 10),
        ([row("val", 0, 1), row("train", 9, 45)], 0, 45),
        ([row("train", 9, 300)], 0, 60),
        ([row("val", 5, 200), row("train", 9, 300)], 1, 10),
        ([row("val", 5, 200), row("train", 9, 300)], 25, 75),
        ([Plan(total_steps=9), row("train", 9, 2)], 0, math.inf),
    ],
    ids=[
        "starting",
        "early",
        "first evaluation",
        "late first evaluation",
        "short ones",
        "long ones",
        "trained",
    ],
)
def test_the_default_patience_allows_for_evaluations(tmp_path, events, longest, minutes):
    writer = JournalWriter(folder := run_folder(tmp_path, "run"), "run", "run", started=1.0)
    for event in events:
        writer.append(event)
    assert patience(folder.journal(1), 60 * longest) == 60 * minutes


def test_a_long_pause_is_learnt_and_each_stall_is_one_alert(tmp_path):
    def sleep(seconds):
        """Logs at these minutes: a first evaluation, a longer one, and then nothing until long after."""
        clock.append(clock[-1] + seconds)
        if clock[-1] / 60 in (1, 9, 29, 30):
            run.log({"loss": 1.0})
            run.log({"acc": 0.5}, mode="val")
        if clock[-1] == 300 * 60:
            run.close()

    run, clock = Run(tmp_path, [], provenance=False, alerts={"stall": False}), [0]
    watch(str(run.path), 1, None, sleep)
    (alert,) = read_run(run.path).alerts
    assert (alert.step, round(alert.value / 60)) == (4, 60)
