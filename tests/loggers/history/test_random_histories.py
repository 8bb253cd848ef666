"""Random histories, played for real and against a small model of the rules."""

import itertools
import random
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from loggers import attach
from loggers.record import read_runs
from loggers.store import Store
from loggers.store.gc import Retention, collect
from tests.support.histories import pulled, start, train


@dataclass
class Model:
    name: str
    work_dir: str
    losses: list = field(default_factory=list)
    """The value at step 1, 2 and so on. Each attempt logs its own number."""
    scores: dict = field(default_factory=dict)
    states: dict = field(default_factory=dict)
    """By step, of its own checkpoints that no resume has superseded."""
    parent: tuple | None = None
    status: str = ""


class World:
    def __init__(self, seed, mocker):
        self.random, self.serial, self.runs, self.skew = random.Random(seed), itertools.count(1), [], 0
        now = time.time
        mocker.patch("time.time", lambda: now() + self.skew)

    def train(self, model, step, **arguments):
        value, last = next(self.serial), step + self.random.choice([5, 7, 10])
        model.status = self.random.choice(["finished", "failed", "interrupted", "killed"])
        self.skew = self.random.choice([-900, 0, 900])
        with start(model.work_dir, **arguments) as run:
            states = train(run, range(step + 1, last + 1), value)
            run.close(model.status)
        model.losses = model.losses[:step] + [value] * (last - step)
        model.scores = {at: score for at, score in model.scores.items() if at <= step}
        model.states = {at: state for at, state in model.states.items() if at <= step} | states

    def new(self, parent=None, step=0):
        name = f"run{next(self.serial)}"
        self.runs.append(model := Model(name, f"work/{name}"))
        if parent:
            model.losses, model.scores, model.parent = parent.losses, parent.scores, (parent.name, step)
        return model

    def play(self):
        model = self.random.choice(self.runs)
        step, state = self.random.choice(sorted(model.states.items()))
        match self.random.choice(
            ["resume", "resume elsewhere", "fork", "branch", "attach", "evaluate", "move"]
        ):
            case "resume" if model.status != "finished":
                self.train(model, step, resume=state)
            case "resume elsewhere" if model.status != "finished":
                model.work_dir = f"work/job{next(self.serial)}"
                self.train(model, step, resume=state, name=model.name)
            case "fork":
                self.train(self.new(model, step), step, fork=state)
            case "branch" if model.status == "finished":
                branch = self.new(model, step)
                self.train(branch, step, resume=state, name=branch.name)
            case "attach":
                with attach(state) as side:
                    self.score(model, side, step)
            case "evaluate":
                with start(f"work/eval{next(self.serial)}", resume=state) as run:
                    self.score(model, run, step)
            case "move":
                model.work_dir = shutil.move(model.work_dir, f"work/moved{next(self.serial)}")

    def score(self, model, run, step):
        """A score is a fact about weights, so it shows in every run that has them."""
        run.log({"bleu": step}, step, mode="val")
        for each in self.runs:
            if each.losses[step - 1 : step] == [model.losses[step - 1]]:
                each.scores = each.scores | {step: step}

    def check_curves(self, places):
        records = read_runs(places)
        names = {record.id: record.name for record in records}
        assert sorted(names.values()) == sorted(model.name for model in self.runs)
        for model in self.runs:
            (record,) = (each for each in records if each.name == model.name)
            scores = (
                dict(zip(*record.scalars("val/bleu"), strict=True)) if "val/bleu" in record.keys() else {}
            )
            parent = record.parent and (names[record.parent[0]], record.parent[1])
            assert record.scalars("train/loss") == (list(range(1, len(model.losses) + 1)), model.losses)
            assert (record.status, parent, scores) == (model.status, model.parent, model.scores)

    def check_checkpoints(self):
        for model in self.runs:
            step = max(model.states)
            assert pulled(f"store://{model.name}?store=store") == f"{model.losses[step - 1]} at {step}"
            assert Store("store").run(model.name).last_step == len(model.losses)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_every_reader_agrees_with_the_model(seed, mocker, monkeypatch):
    monkeypatch.setenv("HOOKLINE_DELIVERY", "inline")
    world = World(seed, mocker)
    world.train(world.new(), 0)
    for _ in range(14):
        world.play()
    places = ["store", *map(str, Path("work").iterdir())]
    world.random.shuffle(places)
    for given in (["work"], ["store"], places):
        world.check_curves(given)
    world.check_checkpoints()
    collect(store := Store("store"), Retention(last=1))
    world.check_checkpoints()
    assert [len(store.snapshots(run.id)) for run in store.runs()] == [1] * len(world.runs)
