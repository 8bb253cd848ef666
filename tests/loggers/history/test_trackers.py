"""What a backend is asked to do for resumes, guests and branches."""

from typing import ClassVar

import pytest

from loggers import Backend, Run
from loggers.delivery.from_journal import Delivery
from loggers.events import Config, Resume, Scalars
from loggers.journal.folder import RunFolder
from tests.support.histories import train


class Diary(Backend):
    calls: ClassVar[list] = []
    finished_at: ClassVar[int | None] = None

    def open(self, context):
        if self.finished_at and context.parent is None and not context.is_guest:
            context.guard_finished(self.finished_at)
        self.calls.append(("open", context.name, context.is_guest, context.parent, dict(context.state)))
        context.state["of"] = context.name

    def write(self, events):
        self.calls.extend(
            type(each).__name__ for each in events if isinstance(each, Config | Resume | Scalars)
        )

    def close(self, status):
        self.calls.append(status)


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(Diary, "calls", [])
    return Diary.calls


@pytest.fixture(params=["inline", "from the journal"])
def attempt(request, calls):
    def attempt(work_dir, steps=(), status="finished", score=False, **arguments):
        calls.clear()
        backends = [Diary()] if request.param == "inline" else []
        with Run(work_dir, backends, delivery="inline", config={"a": 1}, **arguments) as run:
            if score:
                run.log({"bleu": 1}, mode="val")
            states = train(run, steps, 1)
            run.close(status)
        delivery = Delivery(folder := RunFolder(run.path), "diary", Diary(), folder.attempts()[-1], print)
        while not backends and delivery.advance():
            pass
        return run, states

    return attempt


def test_a_guest_sends_its_values_and_leaves_the_config_and_the_status(attempt, calls):
    _, states = attempt("w", range(1, 11), "failed")
    attempt("w", resume=states[5])
    assert calls == []
    attempt("w", resume=states[5], score=True)
    assert calls == [("open", "w", True, None, {"of": "w"}), "Scalars", "failed"]


def test_a_resume_opens_the_same_run_once_it_trains(attempt, calls):
    _, states = attempt("w", range(1, 11), "failed")
    attempt("w", [6], resume=states[5])
    assert calls == [("open", "w", False, None, {"of": "w"}), "Resume", "Config", "Scalars", "finished"]


@pytest.mark.parametrize("how", ["fork", "resume"])
def test_a_fork_or_a_branch_is_a_new_run_that_names_its_parent(attempt, calls, how):
    parent, states = attempt("w", range(1, 11))
    _, states = attempt("cool", range(6, 11), "killed", **{how: states[5]})
    assert calls[:3] == [("open", "cool", False, (parent.id, 5), {}), "Config", "Scalars"]
    attempt("cool", [11], resume=states[10])
    assert calls[0][2:] == (False, (parent.id, 5), {"of": "cool"})


@pytest.mark.parametrize(("step", "is_branch"), [(5, True), (10, False)])
def test_a_tracker_alone_may_know_that_the_run_has_finished(attempt, calls, monkeypatch, step, is_branch):
    parent, states = attempt("w", range(1, 11))
    monkeypatch.setattr(Diary, "finished_at", 10)
    attempt("cool", [step + 1], resume=states[step] | {"places": []})
    assert (calls[0][1], calls[0][3]) == (("cool", (parent.id, 5)) if is_branch else ("w", None))
