"""Guests and forks in the trackers that write local files, read back with the trackers' own readers."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from loggers import ClearMLBackend, DvcliveBackend, Run, TensorboardBackend, TensorboardLoggerHook, attach
from loggers.backends.base import Context
from loggers.errors import ArgumentError
from loggers.events import Edit, Scalars
from tests.support.clearml_sessions import clearml_points, parameters, sessions
from tests.support.dvclive_files import dvclive_points
from tests.support.histories import files_of, train
from tests.support.readback import tensorboard_points, tensorboard_texts, tensorboard_view


@pytest.fixture(autouse=True)
def inline(monkeypatch):
    monkeypatch.setenv("HOOKLINE_DELIVERY", "inline")


def score(state, step, name="bleu"):
    with attach(state) as side:
        side.log({name: step}, step, mode="val")


def test_a_tensorboard_that_is_watching_shows_a_guests_values_and_the_trainers_later_ones():
    with Run("w", ["tensorboard"]) as run:
        readers = EventAccumulator("w/tf_logs"), plugin_event_accumulator.EventAccumulator("w/tf_logs")
        for first in (1, 6, 11):
            states = train(run, range(first, first + 5), 1)
            [reader.Reload() for reader in readers]
            score(states[first + 4], first + 4)
            [reader.Reload() for reader in readers]
        train(run, [16, 17], 1)
    old, new = (reader.Reload() for reader in readers)
    for tag, steps in {"train/loss": list(range(1, 18)), "val/bleu": [5, 10, 15]}.items():
        assert [each.step for each in old.Scalars(tag)] == [each.step for each in new.Tensors(tag)] == steps
        assert [step for step, _ in tensorboard_view("w/tf_logs")[tag]] == steps
    assert tensorboard_texts("w/tf_logs", "hookline/status") == ["finished"]


def test_guests_at_once_and_out_of_order_never_put_a_tensorboard_tag_back():
    with Run("w", ["tensorboard"]) as run:
        states = train(run, range(1, 21), 1)
        run.log({"loss": 0.5}, 20, mode="val")
        run.close("killed")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(score, [states[5]] * 5, [20, 15, 10, 5, 5]))
    score(states[5], 5, "loss")
    with attach("w") as side:
        side.record(Edit(note="why", status="failed"))
    assert sorted(tensorboard_points("w/tf_logs")["val/bleu"]) == [(step, step) for step in states]
    assert tensorboard_view("w/tf_logs")["val/loss"] == [(20, 0.5)]
    for folder in (Path("w/tf_logs"), *Path("w/tf_logs").glob("attached-*")):
        assert all(points == sorted(points) for points in tensorboard_view(folder).values())
    assert tensorboard_texts("w/tf_logs", "hookline/status") == ["killed", "failed"]
    assert tensorboard_texts("w/tf_logs", "hookline/edit") == ["note: why"]


@pytest.mark.parametrize("guest_at", [0, 1, 2])
def test_a_replay_around_a_guests_file_doubles_nothing_in_tensorboard(guest_at):
    def write(state, step, uid="trainer"):
        backend, mode = TensorboardBackend(log_dir="board"), "train" if uid == "trainer" else "val"
        backend.open(Context("id", "w", 0, 1, Path(), Path(), state=state, uid=uid, is_guest=mode == "val"))
        backend.write([Scalars(mode=mode, step=step, values={"x": 1})])

    saved = {}
    for number, (is_saved, step) in enumerate([(True, 1), (False, 2), (True, 2)]):
        if number == guest_at:
            write({}, 1, "guest"), write({}, 1, "guest")
        write(saved if is_saved else dict(saved), step)
    assert tensorboard_view("board") == {"train/x": [(1, 1), (2, 1)], "val/x": [(1, 1)]}


def test_images_of_one_name_and_step_get_a_tensorboard_tag_each():
    with Run("w", ["tensorboard"]) as run:
        run.log_image("input", np.zeros((2, 2)), 1), run.log_image("input", np.ones((2, 2)), 1)
    assert EventAccumulator("w/tf_logs").Reload().Tags()["images"] == ["train/input", "train/input-2"]


@pytest.mark.parametrize("make", [TensorboardBackend, TensorboardLoggerHook, DvcliveBackend])
def test_a_bucket_is_refused_where_only_a_folder_will_do(make):
    with pytest.raises(ArgumentError, match="local folder"):
        make(**{"dir" if make is DvcliveBackend else "log_dir": "s3://bucket/logs"})


def test_dvclive_keeps_its_folder_through_guests_resumes_and_forks():
    backends = [DvcliveBackend(live_kwargs={"dvcyaml": False, "save_dvc_exp": False})]
    with Run("w", backends, config={"a": 1}) as run:
        states = train(run, range(1, 11), 1)
        score(states[10], 10), score(states[5], 5), score(states[5], 5)
        train(run, [11, 12], 1)
        run.close("failed")
    assert dvclive_points("dvclive")["val/bleu"] == [(10, 10), (5, 5)]
    with Run("elsewhere", backends, resume=states[5]) as run:
        train(run, [6], 2)
    expected = {"train/loss": [*((step, 1) for step in range(1, 6)), (6, 2)], "val/bleu": [(5, 5)]}
    assert dvclive_points("dvclive") == expected
    before = files_of("dvclive")
    with Run("cool", backends, fork=states[5]) as fork:
        train(fork, [6], 3)
    assert before.items() <= files_of("dvclive").items()
    assert dvclive_points(f"dvclive/{fork.id}") == {"train/loss": [(6, 3)]}


@pytest.mark.slow
def test_a_guest_has_a_clearml_task_of_its_own_and_a_fork_names_its_parent():
    with Run("w", [ClearMLBackend()]) as run:
        states = train(run, [5], 1)
    score(states[5], 5)
    with Run("cool", [ClearMLBackend()], fork=states[5]) as fork:
        train(fork, [6], 2)
    assert [list(clearml_points(each)) for each in sessions(run.id)] == [["train/loss"], ["val/bleu"]]
    (named,) = map(parameters, sessions(fork.id))
    assert (named["hookline/parent"], named["hookline/parent_step"]) == (run.id, "5")
    assert named["Source/python"] == sys.version.split()[0]
