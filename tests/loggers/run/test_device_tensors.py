import pytest
import torch

from loggers import Run, read_run
from runner import IterBasedRunner
from tests.support import fake_device
from tests.support.fake_device import on_device
from tests.support.loopback import wait_until


def test_the_stand_in_notices_a_wait(mocker):
    stream = fake_device.install(mocker)
    float(on_device(1.0)), on_device(1.0).item(), on_device(1.0).to("cpu")
    assert stream.waits == ["__float__", "item", "to"]


@pytest.mark.slow
def test_run_log_never_waits_and_the_rows_follow_in_order(mocker):
    stream = fake_device.install(mocker)
    loss = on_device(0.0)
    with Run("w") as run:
        for step in range(1, 21):
            run.log({"loss": loss.add_(1), "count": on_device(step), "plain": 0.5}, step)
        assert (stream.waits, read_run("w").keys()) == ([], [])
        stream.is_idle = True
        wait_until(lambda: read_run("w").keys(), "the timer to write the rows")
    steps = list(range(1, 21))
    assert read_run("w").scalars("train/loss") == read_run("w").scalars("train/count") == (steps, steps)


@pytest.mark.slow
def test_a_runner_with_loggers_never_waits_within_a_step(mocker):
    stream, waits_at_last_step = fake_device.install(mocker), []

    class Model(torch.nn.Module):
        def train_step(self, batch, optimizer):
            waits_at_last_step[:] = stream.waits
            return {"loss": on_device(float(batch)), "log_vars": {"acc": on_device(0.5)}, "num_samples": 1}

    runner = IterBasedRunner(Model(), work_dir="w", max_iters=20)
    runner.register_logger_hooks(
        {"interval": 2, "hooks": [{"type": "TextLoggerHook"}, {"type": "TensorboardLoggerHook"}]}
    )
    runner.run([torch.utils.data.DataLoader(range(100))], [("train", 1)])
    assert waits_at_last_step == []
    assert read_run("w").scalars("train/loss")[1] == list(range(20))
