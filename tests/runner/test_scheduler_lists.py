"""mmengine's `param_scheduler`. The recorded figures are mmengine's own, for SGD(0.1, 0.9) and epochs of 7."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from loggers.errors import ArgumentError
from runner import ParamSchedulerHook, preview_schedule
from tests.support.training import make_runner, probe, train

RECORDED = Path(__file__).parents[1] / "samples" / "mmengine-0.10.7-schedules.jsonl"
CASES = [json.loads(line) for line in RECORDED.read_text().splitlines()]
LOADER = [0] * 7


class Idle(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def train_step(self, batch, optimizer):
        optimizer.step()
        return {}


def scheduled(schedule, **options):
    runner = make_runner(model=Idle, **options)
    runner.register_training_hooks(schedule)
    return runner, probe(runner, "after_train_iter", lambda r: (r.current_lr(), r.current_momentum()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_training_and_the_preview_give_mmengines_values(case):
    preview = preview_schedule(
        case["param_scheduler"], lr=0.1, momentum=0.9, iters_per_epoch=7, **case["length"]
    )
    runner, seen = scheduled(case["param_scheduler"], **case["length"])
    train(runner, LOADER)
    for index, tag in enumerate(("learning_rate", "momentum")):
        values = preview.values[tag]
        assert [values[step - 1] for step in case["steps"]] == pytest.approx(case[tag], rel=1e-9)
        assert [row[index][0] for row in seen] == values


@pytest.mark.parametrize("case", CASES[1:3], ids=lambda case: case["name"])
def test_a_resume_repeats_the_values_to_the_bit(case):
    runner, whole = scheduled(case["param_scheduler"], max_epochs=12)
    runner.register_checkpoint_hook({"interval": 7})
    train(runner, LOADER)
    runner, rest = scheduled(case["param_scheduler"], max_epochs=12)
    runner.resume("work/epoch_7.pth")
    train(runner, LOADER)
    assert rest == whole[49:]


def test_each_optimizer_can_have_its_own_list():
    lists = {
        "a": {"type": "ExponentialLR", "gamma": 0.5},
        "b": [{"type": "mmdet.QuadraticWarmupLR", "end": 2}],
    }
    preview = preview_schedule(lists, lr={"a": 1, "b": 2}, max_epochs=3, iters_per_epoch=1)
    assert preview.values == {"learning_rate/a": [1, 0.5, 0.25], "learning_rate/b": [0.5, 2, 2]}


def test_a_scheduler_by_epoch_in_a_run_of_iterations_gets_a_warning():
    preview = preview_schedule(
        [{"type": "ExponentialLR", "gamma": 0.5}], lr=1, max_iters=3, iters_per_epoch=1
    )
    assert preview.values["learning_rate"] == [1, 1, 1]
    assert "Set by_epoch=False" in preview.warnings[0]


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        ({"type": "MultiStpLR"}, "Did you mean 'MultiStepLR'"),
        ({"type": "MultiStepLR", "milestone": [1]}, "Did you mean 'milestones'"),
        ({"type": "StepLR"}, "StepLR needs 'step_size'"),
        ({"type": "LinearLR", "begin": 2, "end": 2}, "must be later than begin"),
        ({"type": "LinearLR", "start_factor": 0}, "start_factor must be greater than 0"),
        ({"type": "LinearLR", "by_epoch": False, "convert_to_iter_based": True}, "needs by_epoch=True"),
        ({"type": "ReduceOnPlateauLR"}, "Use ParamSchedulerHook"),
        ({"type": "PolyParamScheduler", "param_name": "weight_decay"}, "Only lr and momentum"),
    ],
)
def test_a_bad_scheduler_is_named(scheduler, message):
    with pytest.raises(ArgumentError, match=message):
        train(scheduled([scheduler], max_epochs=3)[0], LOADER)


@pytest.mark.parametrize(
    ("schedule", "ratio"),
    [
        ({"policy": "Step", "step": [1, 2], "warmup": "linear", "warmup_iters": 5}, 0.5),
        ({"policy": "Poly", "by_epoch": False}, 0.5),
        ({"policy": "OneCycle", "max_lr": [0.1]}, 0.5),
        ({"policy": "OneCycle", "max_lr": 0.1}, 1),
        ([{"type": "LinearLR", "by_epoch": False, "end": 5}, {"type": "CosineAnnealingLR"}], 0.5),
        (lambda: ParamSchedulerHook("LambdaLR", lr_lambda=lambda epoch: 0.5**epoch), 0.5),
        (lambda: ParamSchedulerHook("CosineAnnealingLR", T_max=21, by_epoch=False), 0.5),
        (lambda: ParamSchedulerHook("OneCycleLR", max_lr=0.1, total_steps=22, by_epoch=False), 0.5),
    ],
)
@pytest.mark.parametrize("step", [2, 9])
def test_a_group_that_is_added_mid_run_follows_the_schedule(schedule, ratio, step):
    def unfreeze(runner):
        if runner.iter == step:
            runner.optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))], "lr": 0.05})

    runner, seen = scheduled(None if callable(schedule) else schedule, max_epochs=3)
    if callable(schedule):
        runner.register_hook(schedule())
    else:
        runner.register_momentum_hook({"policy": "OneCycle"})
    probe(runner, "after_train_iter", unfreeze)
    train(runner, LOADER)
    later = seen[step + 1 :]
    assert len({rates[0] for rates, _ in later}) > 1
    assert [rates[1] for rates, _ in later] == pytest.approx([rates[0] * ratio for rates, _ in later])
    assert all(first == added for _, (first, added) in later)
