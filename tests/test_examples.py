"""Each example runs as a script, in this process, which has the slow imports already."""

import logging
import runpy
from pathlib import Path

import pytest
import torch

from loggers import Run, read_run
from tests.support.readback import tensorboard_view

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = {
    "plain_pytorch.py": ("work/plain", 200),
    "with_runner.py": ("work/runner", 60),
    "with_lightning.py": ("work/lightning", 60),
    "with_transformers.py": ("work/transformers", 60),
}


def run_example(name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_every_script_is_tested():
    assert {path.name for path in EXAMPLES.glob("*.py")} == SCRIPTS.keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_learns_and_is_recorded(name, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # it would outlast the test
    work_dir, steps = SCRIPTS[name]
    run_example(name)

    record = read_run(work_dir)
    _, losses = record.scalars("train/loss")
    assert losses[-1] < losses[0] / 2
    assert record.scalars("learning_rate")[0] == list(range(1, steps + 1))
    assert (record.status, record.checkpoints[-1].step) == ("finished", steps)
    assert tensorboard_view(f"{work_dir}/tf_logs")["train/loss"][-1][0] == steps


@pytest.mark.slow
def test_the_plain_loop_goes_on_after_ctrl_c(monkeypatch):
    def log_until_ctrl_c(run, values, step, log=Run.log):
        log(run, values, step)
        if step == 150:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "log", log_until_ctrl_c)
        run_example("plain_pytorch.py")
    before = read_run("work/plain")
    run_example("plain_pytorch.py")

    after = read_run("work/plain")
    assert (before.status, after.status, after.id) == ("interrupted", "finished", before.id)
    assert after.scalars("train/loss")[0] == list(range(1, 201))
    assert after.scalars("train/loss")[1][:150] == before.scalars("train/loss")[1]
    assert torch.load("work/plain/last.pth")["run"]["step"] == 200
