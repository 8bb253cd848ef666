"""Watching a model and setting up alerts from the runner and `hookline run`."""

import math
import sys
from pathlib import Path

import pytest

from loggers import TextLoggerHook, read_runs
from runner import AlertsHook, GradientCumulativeOptimizerHook, WatchHook
from tests.support.programs import run_program
from tests.support.training import make_runner, train


def run_runner(work_dir, lr, *hooks):
    runner = make_runner(str(work_dir), max_iters=12, lr=lr)
    for hook in (GradientCumulativeOptimizerHook(cumulative_iters=2), TextLoggerHook(by_epoch=False), *hooks):
        runner.register_hook(hook)
    train(runner)
    return read_runs([work_dir])[0]


def test_the_runner(tmp_path):
    assert run_runner(tmp_path / "a", 0.1, WatchHook(interval=2)).layers()[1].tolist() == [2, 4, 8, 12]
    assert [(each.kind, each.step) for each in run_runner(tmp_path / "b", math.inf).alerts] == [
        ("non-finite", 3)
    ]
    assert run_runner(tmp_path / "c", math.inf, AlertsHook(enabled=False)).alerts == []


@pytest.mark.slow
def test_an_unedited_script(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
        "for step in range(1, 9):\n"
        "    if step == 6:\n"
        "        model[0].weight.data[0, 0] = torch.nan\n"
        "    model(torch.ones(2)).square().sum().backward()\n"
        "    optimizer.step()\n"
    )
    command = sys.executable, "-m", "hookline", "run", "--watch-interval", "2", script
    result = run_program(*command, PYTHONPATH=Path(__file__).parents[3])
    (alert,) = read_runs([tmp_path])[0].alerts
    assert (alert.step, alert.layer, alert.learning_rate) == (6, "0.weight", 0.01)
    assert result.stderr.count(alert.message) == 1
