import math
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from loggers import Run, TensorboardBackend
from loggers.charts.axes import make_axis
from loggers.errors import FormatError
from loggers.events import Scalars
from loggers.importers import import_logs
from loggers.record import read_run


def imported(path):
    return [read_run(run.path) for run in import_logs(path, "out")]


def write_losses(folder, steps, value, **options):
    with SummaryWriter(folder, **options) as writer:
        for step in steps:
            writer.add_scalar("loss", value, step)


def test_a_summary_writers_files(caplog):
    with SummaryWriter("resnet/tf_logs") as writer:
        for step in (1, 2):
            writer.add_scalar("Loss/train", [0.5, math.nan][step - 1], step, walltime=1000 + step)
            writer.add_scalar("lr-SGD/pg1", 2e-7, step, new_style=True, double_precision=True)
            writer.add_scalar("lr-SGD/pg1-momentum", 0.5, step)
        for tag in ("val_acc", "eval/f1", "loss", "train/loss"):
            writer.add_scalar(tag, len(tag), 2)
        writer.add_text("note", "<b>hi</b>", 2)
        writer.add_image("sample", np.zeros((3, 4, 5)), 2)
        writer.add_histogram("weights", np.arange(9), 2)
    [run] = imported("resnet")
    assert run.name == "resnet"
    assert run.scalars("learning_rate/pg1") == ([1, 2], [2e-7, 2e-7])
    assert run.scalars("momentum/pg1") == ([1, 2], [0.5, 0.5])
    assert math.isnan(run.scalars("train/Loss")[1][1])
    assert run.series("train/Loss").times.tolist() == [1001, 1002]
    last = {tag: run.scalars(tag)[1] for tag in ("val/acc", "val/f1", "train/loss", "other/loss")}
    assert last == {"val/acc": [7], "val/f1": [7], "train/loss": [10], "other/loss": [4]}
    text, image = run.media
    assert (text.text, image.width) == ("<b>hi</b>", 5)
    assert (run.path / image.file).read_bytes().startswith(b"\x89PNG")
    assert "Left out: histo: 1" in caplog.text


@pytest.mark.parametrize("options", [{}, {"purge_step": 3}])
def test_a_resume_continues_the_run_and_drops_the_abandoned_tail(options):
    write_losses("tb", range(1, 7), 1)
    write_losses("tb", (3, 4), 2, **options)
    [run] = imported("tb")
    assert run.scalars("train/loss") == ([1, 2, 3, 4], [1, 1, 2, 2])


def test_a_fresh_start_in_the_same_folder_is_another_run():
    write_losses("tb", (1, 2, 3), 1)
    write_losses("tb", (1, 2), 2)
    assert [run.scalars("train/loss")[1] for run in imported("tb")] == [[1, 1, 1], [2, 2]]


def test_a_torn_end_is_a_warning_and_damage_is_an_error(caplog):
    write_losses("tb", (1, 2, 3), 1)
    [path] = Path("tb").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-3])
    assert imported(path)[0].scalars("train/loss")[0] == [1, 2]
    assert "record 4" in caplog.text
    path.write_bytes(whole[:-6] + b"??" + whole[-4:])
    with pytest.raises(FormatError, match="record 4: it is damaged"):
        imported(path)
    path.write_bytes(b"not an event file at all")
    with pytest.raises(FormatError, match="no TensorBoard event file"):
        imported(path)


def test_our_own_files_come_back_with_resume_status_and_config(caplog):
    with Run("work", ["tensorboard"], config={"depth": 18}) as run:
        for step in (1, 2, 3):
            run.log({"loss": 1.0, "learning_rate": 0.5}, step)
            if step == 2:
                run.record(Scalars(mode="val", step=2, values={"acc": 0.25}, between_steps=True))
                state = run.state_dict()
    run = Run("work", ["tensorboard"], resume=state)
    run.log({"loss": 2.0}, 3)
    run.close("failed")
    caplog.clear()
    [record] = imported("work/tf_logs")
    assert record.scalars("train/loss") == ([1, 2, 3], [1, 1, 2])
    assert record.scalars("learning_rate") == ([1, 2], [0.5, 0.5])
    assert record.scalars("val/acc") == ([2], [0.25])
    assert (record.name, record.status, record.config) == ("work", "failed", {"depth": 18})
    assert caplog.text == ""


def test_a_validations_lr_adds_no_step():
    with Run("work", [TensorboardBackend(interval=1)]) as run:
        run.log({"loss": 1.0, "learning_rate": 0.5}, 1)
        rates = {"learning_rate": 0.5}
        run.record(Scalars(mode="val", step=1, values={"acc": 0.25}, schedule=rates, between_steps=True))
    [record] = imported("work/tf_logs")
    assert record.scalars("learning_rate") == ([1], [0.5])


def test_a_given_epoch_length_gives_an_epoch_axis():
    write_losses("tb", (1, 2, 3, 4), 1)
    [run] = import_logs("tb", "out", steps_per_epoch=2)
    assert make_axis(read_run(run.path), "epoch").place([4]).tolist() == [2]


@pytest.mark.parametrize("first", [range(10, 500, 10), range(0, 500, 10), range(10, 100, 10)])
def test_fresh_trainings_that_log_at_other_intervals_are_runs_of_their_own(first):
    trainings = [first, range(100, 400, 100), range(100, 600, 100)]
    for value, steps in enumerate(trainings):
        write_losses("tb", steps, value)
    assert [run.scalars("train/loss")[0] for run in imported("tb")] == [list(steps) for steps in trainings]


@pytest.mark.parametrize(
    "trainings",
    [
        [range(0, 500, 100), range(100, 500, 100)],
        [range(10, 500, 10), range(200, 600, 100)],
        [(503, 521, 560, 571, 640, 655, 699), (530, 551, 580)],
        [range(10, 100, 10), (50,)],
    ],
)
def test_where_a_resume_is_in_doubt_every_point_is_kept(trainings, caplog):
    for value, steps in enumerate(trainings):
        write_losses("tb", steps, value)
    assert [run.scalars("train/loss")[0] for run in imported("tb")] == [list(steps) for steps in trainings]
    assert "every point is kept" in caplog.text


def test_a_chain_of_resumes_is_one_run_and_counts_what_it_supersedes(caplog):
    for value, steps in enumerate([(10,), (20, 30, 40, 50), (40, 50, 60), (70, 80)]):
        write_losses("tb", steps, value)
    [run] = imported("tb")
    assert run.scalars("train/loss") == (list(range(10, 90, 10)), [0, 1, 1, 2, 2, 2, 3, 3])
    assert "The 2 points that it supersedes" in caplog.text


def test_keras_train_and_validation_folders_are_one_run_for_each_fit():
    for fit in (1, 2):
        with SummaryWriter("mnist/train") as train, SummaryWriter("mnist/validation") as validation:
            for epoch in (0, 1):
                train.add_scalar("epoch_loss", fit, epoch)
                train.add_scalar("epoch_learning_rate", 0.5, epoch)
                validation.add_scalar("epoch_loss", 10 * fit, epoch)
    runs = imported("mnist")
    assert [(run.name, run.scalars("val/epoch_loss")[1]) for run in runs] == [
        ("mnist #1", [10, 10]),
        ("mnist #2", [20, 20]),
    ]
    assert set(runs[0].keys()) == {"train/epoch_loss", "val/epoch_loss", "learning_rate"}


def test_the_folders_of_add_scalars_join_their_run():
    with SummaryWriter("tb") as writer:
        writer.add_scalars("Loss", {"train": 1, "val": 2}, 1)
    [run] = imported("tb")
    assert (run.scalars("train/Loss")[1], run.scalars("val/Loss")[1]) == ([1], [2])


def test_several_values_at_a_step_are_counted(caplog):
    with SummaryWriter("tb") as writer:
        for value in range(110):
            writer.add_scalar("loss", value, value // 55)
    assert imported("tb")[0].scalars("train/loss") == ([0, 1], [54, 109])
    assert "108 earlier values were left out" in caplog.text
