import json
import logging
import math
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import DataLoader

from loggers import TextLoggerHook, read_run
from loggers.errors import ArgumentError
from runner import (
    CheckInvalidLossHook,
    EmptyCacheHook,
    EvalHook,
    InvalidLossError,
    IterTimerHook,
    ParamSchedulerHook,
    PreciseBNHook,
    ProfilerHook,
    SimSiamHook,
    build_optimizer,
)
from tests.support.training import Net, Points, make_loader, make_runner, probe, train


@pytest.mark.parametrize("schedule", ["torch", "by iteration"])
def test_simsiam_holds_the_predictors_lr(schedule):
    model = Net()
    paramwise = {"custom_keys": {"predictor": {"fix_lr": True}}}
    optimizer = build_optimizer(model, {"type": "SGD", "lr": 0.05, "paramwise_cfg": paramwise})
    runner = make_runner(max_epochs=2, model=model, optimizer=optimizer)
    runner.register_custom_hooks([SimSiamHook(True, 0.05), TextLoggerHook(), {"type": "OptimizerHook"}])
    if schedule == "torch":
        runner.register_hook(ParamSchedulerHook(MultiStepLR(optimizer, milestones=[1])))
    else:
        runner.register_lr_hook({"policy": "step", "step": [4], "by_epoch": False})
    train(runner)

    assert runner.current_lr() == pytest.approx([0.005, 0.005, 0.05, 0.05])
    record = read_run("work")
    tags = [tag for tag in record.keys() if tag.startswith("learning_rate")]
    assert {round(record.scalars(tag)[1][-1], 9) for tag in tags} == {0.005, 0.05}


def test_schedulers_by_config_nest_and_serve_each_optimizer():
    model = Net()
    optimizers = {name: torch.optim.SGD(part.parameters(), 1) for name, part in model.named_children()}
    parts = [
        {"type": "ConstantLR", "factor": 0.25, "total_iters": 1},
        {"type": "ExponentialLR", "gamma": 0.5},
    ]
    runner = make_runner(max_iters=3, model=model, optimizer=optimizers)
    runner.register_optimizer_hook({})
    runner.register_hook(ParamSchedulerHook("SequentialLR", schedulers=parts, milestones=[1]))
    lrs = probe(runner, "before_train_iter", lambda r: r.current_lr())
    train(runner)
    assert lrs == [{"body": [lr], "predictor": [lr]} for lr in (0.25, 1, 0.5)]


def test_an_unknown_scheduler_is_named():
    with pytest.raises(ArgumentError, match="Did you mean 'MultiStepLR'"):
        ParamSchedulerHook("MultiStep", milestones=[1])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, 0), lambda x: {"x": x, "label": 0}])
@pytest.mark.parametrize("length", [{"max_epochs": 1}, {"max_iters": 1}])
def test_precise_bn_reaches_the_checkpoint_and_the_evaluation(length, wrap):
    inputs = Points(12).x
    runner = make_runner(model=lambda: Net(batch_norm=True), **length)
    norm = runner.model.body[1]
    runner.register_checkpoint_hook({"interval": 1})
    runner.register_hook(
        EvalHook(DataLoader([0]), test_fn=lambda model, _: {"mean": norm.running_mean[0].item()})
    )
    runner.register_hook(PreciseBNHook(DataLoader([wrap(x) for x in inputs], batch_size=4), num_iters=3))
    runner.register_hook_from_cfg({"type": "OptimizerHook"})
    train(runner)

    features = runner.model.body[0](inputs).detach().view(3, 4, 8)
    saved = torch.load("work/latest.pth")["state_dict"]
    torch.testing.assert_close(saved["body.1.running_mean"], features.mean((0, 1)))
    torch.testing.assert_close(saved["body.1.running_var"], features.var(1).mean(0))
    assert runner.recorder.latest["val/mean"] == saved["body.1.running_mean"][0]
    assert (norm.momentum, norm.num_batches_tracked, norm.training) == (0.1, runner.iter, True)


def test_an_invalid_loss_ends_the_run_before_the_update():
    x, y = next(iter(make_loader()))
    runner = make_runner(max_epochs=1)
    runner.register_training_hooks(None, {}, custom_hooks_config=CheckInvalidLossHook(1))
    with pytest.raises(InvalidLossError, match="at iteration 2"):
        train(runner, [(x, y), (x * math.inf, y)])
    assert all(parameter.isfinite().all() for parameter in runner.model.parameters())


def test_the_timer_splits_waiting_from_the_whole_step(mocker):
    now = [0.0]

    def advance(seconds):
        now[0] += seconds
        return {}

    def slow_batches():
        for batch in make_loader():
            advance(2)
            yield batch

    mocker.patch("runner.hooks.misc.time", perf_counter=lambda: now[0])
    runner = make_runner(max_iters=3)
    runner.register_timer_hook(IterTimerHook())
    runner.register_hook(EvalHook(DataLoader([0]), test_fn=lambda *_: advance(100)))
    probe(runner, "after_train_iter", lambda r: advance(3), "HIGH")
    train(runner, slow_batches())
    history = runner.log_buffer.val_history
    assert (history["data_time"], history["time"]) == ([2] * 3, [5] * 3)


def test_the_cache_is_emptied_where_asked(mocker):
    empty = mocker.patch("torch.cuda.empty_cache")
    runner = make_runner(max_epochs=1)
    runner.register_hook(EmptyCacheHook(after_iter=True))
    train(runner)
    assert empty.call_count == 4 + 1


@pytest.mark.parametrize(("length", "steps"), [({"max_epochs": 2}, 4), ({"max_iters": 3}, 1)])
def test_the_profiler_covers_its_first_unit(length, steps, caplog):
    caplog.set_level(logging.INFO)
    runner = make_runner(**length)
    runner.register_profiler_hook(
        {"json_trace_path": "out/trace.json", "on_trace_ready": {"type": "log_trace"}}
    )
    train(runner)
    events = json.loads(Path("out/trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::mse_loss" for event in events) == steps
    assert "aten::mse_loss" in caplog.text


def test_a_profile_longer_than_the_run_is_still_written():
    runner = make_runner(max_iters=1)
    runner.register_hook(ProfilerHook(profile_iters=9, on_trace_ready={"type": "tb_trace"}))
    train(runner)
    assert len(list(Path("work/tf_logs").glob("*.pt.trace.json"))) == 1


def test_a_scheduler_beside_an_lr_policy_warns(caplog):
    runner = make_runner(max_epochs=1)
    runner.register_lr_hook({"policy": "fixed"})
    runner.register_hook(ParamSchedulerHook("ReduceLROnPlateau"))
    train(runner)
    assert "FixedLrUpdaterHook overwrites the LR" in caplog.text
