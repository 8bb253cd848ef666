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
