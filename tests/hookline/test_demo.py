import shlex
from pathlib import Path

from mlflow import MlflowClient

from loggers import read_run
from tests.support.readback import mlflow_runs, tensorboard_points, wandb_points
from tests.support.trainer import hookline


def test_the_demo_learns_the_digits_fills_every_tracker_and_prints_commands_that_work():
    result = hookline("demo")
    assert result.returncode == 0, result.stderr
    in_mlflow = {
        run.info.run_name: run for run in mlflow_runs(MlflowClient("sqlite:///hookline-demo/mlflow.db"))
    }
    assert in_mlflow.keys() == {"cyclic", "warmup-cosine", "one-cycle"}
    for name, run in in_mlflow.items():
        folder = Path("hookline-demo", name)
        assert read_run(folder).scalars("val/accuracy")[1][-1] == run.data.metrics["val/accuracy"] >= 0.95
        for points in (tensorboard_points(folder), wandb_points(folder)):
            assert min(len({value for _, value in points[tag]}) for tag in ("learning_rate", "momentum")) > 20
    commands = [
        shlex.split(line)[2:]
        for line in result.stdout.splitlines()
        if line.startswith(("Store", "Checkpoint"))
    ]
    assert [hookline(*command).returncode for command in commands] == [0, 0]
    assert Path("last.pth").read_bytes() == Path("hookline-demo/one-cycle/epoch_20.pth").read_bytes()
    assert Path("hookline-demo/schedules.png").read_bytes().startswith(b"\x89PNG")
