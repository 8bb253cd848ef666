import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from loggers import ArgumentError, Run, StoreBackend, attach, read_run
from loggers.errors import RunNotFoundError
from loggers.store import Store
from loggers.store.gc import Retention, collect
from tests.support.histories import curve, pulled, start, train


@pytest.fixture(autouse=True)
def inline(monkeypatch):
    monkeypatch.setenv("HOOKLINE_DELIVERY", "inline")


@pytest.mark.parametrize("by", ["folder", "state", "reference", "state alone", "reference alone"])
def test_attached_values_media_and_files_join_the_run(by):
    with start("w") as run:
        states = train(run, range(1, 21), 1)
        run.close("failed")
    if "alone" in by:
        shutil.rmtree("w")
    target = {"folder": "w", "state": states[10], "reference": "store://w?store=store"}[by.split()[0]]
    Path("report.txt").write_text("fine")
    with attach(target) as side:
        side.log({"bleu": 0.3}, 2000, mode="val")
        side.log_text("sample", "hello", 10)
        side.log_image("picture", np.eye(2), 10)
        side.log_file("report.txt", 10)
    for place in ["store"] if "alone" in by else ["store", "w"]:
        record = read_run(place)
        assert (record.id, record.status, record.last_step, curve(record)) == (
            side.id,
            "failed",
            20,
            [1] * 20,
        )
        assert record.scalars("val/bleu") == ([2000], [0.3])
        text, image = record.media
        assert (text.text, (record.path / image.file).read_bytes()[1:4]) == ("hello", b"PNG")
        assert [each.name for each in record.artifacts] == ["report.txt"]
    assert pulled("store://w?store=store") == "1 at 20"


def test_several_attach_at_once_while_it_trains():
    def score(step):
        with attach("w") as side:
            side.log({"bleu": step}, step, mode="val")

    with start("w") as run, ThreadPoolExecutor(4) as pool:
        list(pool.map(score, range(1, 9)))
        train(run, range(1, 11), 1)
        assert (read_run("w").status, read_run("store").status) == ("running", "running")
    for place in ("w", "store"):
        assert read_run(place).scalars("val/bleu") == (list(range(1, 9)), list(range(1, 9)))


def test_an_attached_score_ranks_the_checkpoint_of_its_step():
    with start("w") as run:
        train(run, range(1, 21), 1)
    with attach("w") as side:
        for step, bleu in ((5, 0.1), (10, 0.9), (15, 0.5)):
            side.log({"bleu": bleu}, step, mode="val")
    collect(Store("store"), Retention(best=1, by="val/bleu"))
    assert [each.step for each in Store("store").snapshots(run.id)] == [10, 20]


def test_a_score_goes_with_the_weights_that_a_resume_dropped():
    with start("w") as run:
        states = train(run, range(1, 21), 1)
        run.close("killed")
    with attach("w") as side:
        for step in (10, 15, 25):
            side.log({"bleu": 1}, step, mode="val")
    with start("w", resume=states[10]) as run:
        train(run, range(11, 31), 2)
    assert read_run("w").scalars("val/bleu")[0] == read_run("store").scalars("val/bleu")[0] == [10, 25]


@pytest.mark.parametrize("has_ended", [True, False])
def test_an_evaluator_that_began_early_scores_the_weights_of_its_own_time(has_ended):
    with start("w") as run:
        side = attach("w")
        states = train(run, range(1, 21), 1)
        run.close("failed")
    side.log({"bleu": 0.1}, 10, mode="val")
    if has_ended:
        side.log({"bleu": 0.9}, 20, mode="val")
        side.close()
    with start("w", resume=states[10]) as run:
        train(run, range(11, 31), 2)
    if not has_ended:
        side.log({"bleu": 0.2}, 20, mode="val")
        side.close()
    expected = ([10], [0.1]) if has_ended else ([10, 20], [0.1, 0.2])
    assert read_run("w").scalars("val/bleu") == read_run("store").scalars("val/bleu") == expected


def test_a_reference_to_a_checkpoint_gives_the_default_step():
    with start("w") as run:
        train(run, range(1, 21), 1)
    with attach("store://w:5?store=store") as side:
        side.log({"bleu": 0.3}, mode="val")
    assert read_run("w").scalars("val/bleu") == read_run("store").scalars("val/bleu") == ([5], [0.3])
    with pytest.raises(FileNotFoundError, match="999"):
        attach("store://w:999?store=store")


def test_an_attachment_changes_no_training_point_and_no_checkpoint(caplog):
    with start("w") as run:
        train(run, range(1, 11), 1)
    with attach("w") as side:
        side.log({"loss": 7, "speed": 7}, 3)
        side.log_checkpoint("w/5.pth", 50)
    assert "use log_file" in caplog.text
    assert (curve(read_run("w")), read_run("w").scalars("train/speed"), pulled("w")) == (
        [1] * 10,
        ([3], [7]),
        "1 at 10",
    )


def test_what_names_no_run_is_refused():
    with Run("w", []) as run:
        state = run.state_dict()
    shutil.rmtree("w/runs")
    for target, error in (
        ("w", RunNotFoundError),
        (state, RunNotFoundError),
        (7, ArgumentError),
        ({}, ArgumentError),
    ):
        with pytest.raises(error):
            attach(target)


@pytest.mark.slow
def test_a_courier_delivers_an_attachment(monkeypatch):
    monkeypatch.delenv("HOOKLINE_DELIVERY")
    with Run("w", [StoreBackend(store="store", interval=10)]) as run:
        train(run, range(1, 11), 1)
        with attach(run.state_dict()) as side:
            side.log({"speed": 1}, 3)
            side.log({"speed": 2}, 4)
    assert read_run("store").scalars("train/speed") == ([3, 4], [1, 2])


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID"])
def test_every_rank_can_attach(monkeypatch, variable):
    with start("w") as run:
        train(run, range(1, 6), 1)
    monkeypatch.setenv(variable, "3")
    with attach("w") as side:
        side.log({"bleu": 1}, 5, mode="val")
    assert read_run("store").scalars("val/bleu") == ([5], [1])


def test_the_newest_score_wins_whichever_machine_gave_it():
    with start("w") as run:
        train(run, range(1, 6), 1)
    Path("w").rename("hidden")
    for score in (1, 2):
        with attach("store://w?store=store") as side:
            side.log({"bleu": score}, 5, mode="val")
    Path("hidden").rename("w")
    with attach("w") as side:
        side.log({"bleu": 3}, 5, mode="val")
    assert read_run("store").scalars("val/bleu") == ([5], [3])
    assert Store("store").snapshots(run.id)[0].metrics["val/bleu"] == 3
