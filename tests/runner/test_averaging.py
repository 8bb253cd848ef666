import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from loggers.errors import ArgumentError
from runner import (
    BaseAveragedModel,
    EMAHook,
    EvalHook,
    ExpMomentumEMA,
    ExponentialMovingAverage,
    MomentumAnnealingEMA,
    StochasticWeightAverage,
    load_checkpoint,
)
from tests.support.training import Net, make_runner, probe, same_weights, train


class Counter(nn.Module):
    """Its weight and its buffer count the steps taken."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.register_buffer("level", torch.zeros((), dtype=torch.float64))
        self.register_buffer("steps", torch.tensor(0))

    def train_step(self, batch=None, optimizer=None):
        self.weight.data += 1
        self.level = self.level + 1
        self.steps += 1
        return {}

    def val_step(self, batch, optimizer=None):
        return {"log_vars": {"weight": self.weight.item()}}


def blended(weights, values, start=0.0):
    for weight, value in zip(weights, values, strict=True):
        start += weight * (value - start)
    return pytest.approx(start)


RULES = [
    (StochasticWeightAverage, {}, [1, 1 / 2, 1 / 3, 1 / 4]),
    (StochasticWeightAverage, {"interval": 2}, [1, 0, 1 / 2, 0]),
    (ExponentialMovingAverage, {"momentum": 0.1}, [1, 0.1, 0.1, 0.1]),
    (MomentumAnnealingEMA, {"momentum": 0.3, "gamma": 1}, [1, 1 / 2, 1 / 3, 0.3]),
    (ExpMomentumEMA, {"momentum": 0.1, "gamma": 2}, [1, *(0.9 * math.exp(-n / 2) + 0.1 for n in (2, 3, 4))]),
]


@pytest.mark.parametrize("update_buffers", [False, True])
@pytest.mark.parametrize(("kind", "options", "weights"), RULES)
def test_averaged_models_alone_and_through_the_hook(kind, options, weights, update_buffers):
    model = Counter()
    averaged = kind(model, update_buffers=update_buffers, **options)
    for _ in range(4):
        model.train_step()
        averaged.update_parameters(model)
        restored = kind(model, update_buffers=update_buffers, **options)
        restored.load_state_dict(copy.deepcopy(averaged).state_dict())
        averaged = restored
    runner = make_runner(max_iters=4, model=Counter)
    runner.register_hook(EMAHook(ema_type=kind.__name__, update_buffers=update_buffers, **options))

    expected = blended(weights, [1, 2, 3, 4])
    for result in (averaged.module, train(runner).model):
        assert result.weight.item() == expected
        assert result.level.item() == (expected if update_buffers else 4)
        assert result.steps == 4


def test_a_rule_of_ones_own():
    class Lowest(BaseAveragedModel):
        def avg_func(self, averaged_param, source_param, steps):
            averaged_param.copy_(torch.minimum(averaged_param, source_param))

    runner = make_runner(max_iters=3, model=Counter)
    runner.register_hook(EMAHook(ema_type=Lowest))
    assert train(runner).model.weight == 1


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"momentum": 0.5, "warm_up": 0}, [0.5] * 4),
        ({"momentum": 0.5, "warm_up": 5}, [1 / 5, 2 / 6, 3 / 7, 0.5]),
        ({"momentum": 0.1, "warm_up": 0, "interval": 2}, [0.19, 0, 0.19, 0]),
        ({"momentum": 0.5, "warm_up": 0, "begin_iter": 2}, [0, 0, 1, 0.5]),
    ],
)
def test_mmcvs_rule(options, weights):
    runner = make_runner(max_iters=4, model=Counter)
    runner.register_hook(EMAHook(**options))
    assert train(runner).model.weight.item() == blended(weights, [1, 2, 3, 4])


@pytest.mark.parametrize("priority", ["ABOVE_NORMAL", "NORMAL", "LOWEST"])
def test_the_epoch_runner_judges_and_saves_averages_at_any_priority(priority):
    runner = make_runner(max_epochs=2, model=Counter)
    runner.register_checkpoint_hook({"interval": 1})
    runner.register_hook(EMAHook(momentum=0.5, warm_up=0), priority)
    runner.register_hook(EvalHook(DataLoader([0]), test_fn=lambda model, _: {"seen": model.weight.item()}))
    runner.run([range(2), range(1)], [("train", 1), ("val", 1)])
    saved = torch.load("work/epoch_2.pth")["state_dict"]
    expected = blended([0.5] * 4, [1, 2, 3, 4])
    assert [runner.recorder.latest["val/seen"], runner.recorder.latest["val/weight"]] == [expected] * 2
    assert (saved["weight"].item(), saved["ema_weight"].item()) == (expected, 4)


def test_the_iteration_runner_judges_and_saves_averages_and_trains_on_raw_weights():
    runner = make_runner(max_iters=4, model=Counter)
    runner.register_checkpoint_hook({"interval": 2})
    runner.register_hook(EMAHook(momentum=0.5, warm_up=0))
    runner.register_hook(
        EvalHook(DataLoader([0]), interval=2, test_fn=lambda model, _: {"seen": model.weight.item()})
    )
    raw = probe(runner, "after_train_iter", lambda r: r.model.weight.item())
    runner.run([range(9), range(9)], [("train", 2), ("val", 1)])
    assert raw == [1, 2, 3, 4]
    assert runner.recorder.latest["val/seen"] == runner.recorder.latest["val/weight"] == 3.0625
    assert torch.load("work/iter_2.pth")["state_dict"]["weight"] == 1.25


def test_resuming_with_ema_added_or_removed(caplog):
    def run(work_dir, with_ema, checkpoint=None):
        runner = make_runner(work_dir, max_iters=4, model=Counter)
        runner.register_checkpoint_hook({"interval": 2})
        if with_ema:
            runner.register_hook(EMAHook(momentum=0.5, warm_up=0, resume_from=checkpoint))
        elif checkpoint:
            runner.resume(checkpoint)
        return train(runner).model.weight.item()

    run("with", True), run("without", False)
    assert run("added", True, "without/iter_2.pth") == blended([0.5, 0.5], [3, 4], start=2)
    assert run("removed", False, "with/iter_2.pth") == 4
    assert "averaged weights are dropped" in caplog.text


def test_averages_export_alone_even_with_tied_weights():
    def build():
        model = Net()
        model.twin = model.predictor
        return model

    runner, hook = make_runner(max_iters=3, model=build), EMAHook(momentum=0.3)
    runner.register_training_hooks(None, {}, {}, custom_hooks_config=hook)
    probe(runner, "after_train_iter", lambda r: hook.export("ema.pth"))
    train(runner)
    exported, loaded = build(), build()
    exported.load_state_dict(torch.load("ema.pth"))
    load_checkpoint(loaded, "work/latest.pth", strict=True)
    assert same_weights(exported.state_dict(), loaded.state_dict())
    assert torch.equal(exported.twin.weight, runner.model.predictor.weight)


def test_clashing_buffer_names_are_refused():
    model = Net()
    model.predictor_bias = nn.Parameter(torch.zeros(1))
    runner = make_runner(max_iters=1, model=model)
    runner.register_hook(EMAHook())
    with pytest.raises(ArgumentError, match="ema_predictor_bias"):
        train(runner)
