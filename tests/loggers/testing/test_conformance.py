"""The suite is worth only as much as it catches."""

import json
from pathlib import Path
from unittest import SkipTest

import pytest

from loggers import ArgumentError, Run
from loggers.events import Text
from loggers.testing import BackendConformance, MemoryBackend
from tests.support import faulty_backends as faulty

CAUGHT_BY = [
    (faulty.ResolvesDifferentlyEachTime, "test_options_can_cross_to_the_courier", "when resolved again"),
    (faulty.Rounds, "test_each_point_is_stored_once", "learning_rate"),
    (faulty.AppendsBlindly, "test_a_write_whose_answer_was_lost_is_not_doubled", "the tracker holds"),
    (faulty.SkipsABatchThatItHasBegun, "test_a_write_that_broke_off_is_completed", "the tracker holds"),
    (faulty.CannotCloseTwice, "test_a_close_can_be_repeated", "File exists"),
    (faulty.BuffersUntilClose, "test_a_kill_after_a_write_loses_and_doubles_nothing", "the tracker holds"),
    (
        faulty.RemembersOnlyInMemory,
        "test_a_kill_after_a_write_loses_and_doubles_nothing",
        "the tracker holds",
    ),
    (faulty.StartsAnewOnResume, "test_a_resumed_run_stays_one_run", "the tracker holds"),
    (faulty.SharesOneFile, "test_two_runs_stay_apart", "the tracker holds"),
    (faulty.NeedsAPoint, "test_a_run_without_points_can_end", "out of range"),
    (faulty.AlwaysFinishes, "test_the_status_is_the_true_one", "shown as 'finished'"),
    (faulty.RejectsTheConfig, "test_every_kind_of_event_is_taken", "ordinary data was rejected"),
    (faulty.ZeroesNan, "test_nan_and_infinity_are_kept_or_rejected", "NaN and infinity became"),
    (faulty.MergesNames, "test_awkward_names_are_kept_apart_or_rejected", "a curve of their own"),
]


class TestSound(BackendConformance):
    kind = faulty.Sound

    def make_backend(self, folder):
        return self.kind(folder=str(folder))

    def read_points(self, backend, context):
        points = {}
        for tag, step, value in self.read(backend, context)["rows"]:
            points.setdefault(tag, []).append((step, value))
        return points

    def read_status(self, backend, context):
        return self.read(backend, context)["status"]

    def read(self, backend, context):
        return json.loads(Path(backend.folder, context.state["file"]).read_text())


def suite_for(kind):
    suite = TestSound()
    suite.kind = kind
    return suite


@pytest.mark.parametrize(("kind", "test", "complaint"), CAUGHT_BY)
def test_a_fault_is_caught(kind, test, complaint, tmp_path):
    with pytest.raises((AssertionError, OSError, IndexError), match=complaint):
        getattr(suite_for(kind), test)(tmp_path)


def test_each_test_catches_some_fault():
    assert {test for _, test, _ in CAUGHT_BY} == {
        n for n in vars(BackendConformance) if n.startswith("test_")
    }


def test_a_class_that_the_courier_cannot_import_is_caught(tmp_path):
    class Local(faulty.Sound):
        pass

    with pytest.raises(ArgumentError, match="cannot import"):
        suite_for(Local).test_options_can_cross_to_the_courier(tmp_path)


def test_a_status_that_cannot_be_read_is_a_skip_and_not_a_pass(tmp_path):
    class WithoutStatus(TestSound):
        read_status = BackendConformance.read_status

    with pytest.raises(SkipTest):
        WithoutStatus().test_the_status_is_the_true_one(tmp_path)


def test_the_memory_backend_shows_a_run_as_it_is_logged():
    memory = MemoryBackend()
    with Run("work", [memory], config={"lr": 0.1}) as run:
        run.log({"loss": 0.5, "sample": "hello"}, 1)
        assert (memory.points, memory.status) == ({"train/loss": [(1, 0.5)]}, "running")
    with Run("work", [memory], resume=True) as run:
        run.log({"loss": 0.25})
    assert memory.points == {"train/loss": [(1, 0.5), (2, 0.25)]}
    assert (memory.config, memory.status) == ({"lr": 0.1}, "finished")
    assert [event.text for event in memory.events if isinstance(event, Text)] == ["hello"]
