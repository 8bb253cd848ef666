import copy
import math

import pytest
import torch
from torch import nn

from loggers.errors import ArgumentError
from runner import (
    Fp16OptimizerHook,
    GradientCumulativeOptimizerHook,
    LossScaler,
    OptimizerHook,
    build_optimizer,
    wrap_fp16_model,
)
from tests.support.training import Net, make_loader, make_runner, probe, same_weights, train


def trained(hook, loader=None, **options):
    runner = make_runner(**{"max_epochs": 1, **options})
    runner.register_optimizer_hook(hook)
    return train(runner, loader)


def test_the_hook_equals_a_plain_loop():
    reference = make_runner()
    for batch in make_loader():
        reference.optimizer.zero_grad()
        reference.model.train_step(batch)["loss"].backward()
        nn.utils.clip_grad_norm_(reference.model.parameters(), 0.1)
        reference.optimizer.step()
    runner = trained({"grad_clip": {"max_norm": 0.1}})
    assert same_weights(runner.model.state_dict(), reference.model.state_dict())
    assert runner.recorder.latest["train/grad_norm"] > 0.1


def test_a_dict_of_optimizers_and_no_num_samples():
    class Bare(Net):
        def train_step(self, batch, optimizer):
            return {"loss": super().train_step(batch)["loss"]}

    model = make_runner(model=Bare).model
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.1, 0.9) for name, part in model.named_children()}
    clip = {"grad_clip": {"max_norm": 0.1}}
    assert same_weights(
        trained(clip, model=model, optimizer=optimizers).model.state_dict(), trained(clip).model.state_dict()
    )


def test_accumulation_equals_larger_batches_with_a_short_last_one():
    small = trained(GradientCumulativeOptimizerHook(3), make_loader(16, 2))
    torch.testing.assert_close(small.model.state_dict(), trained({}, make_loader(16, 6)).model.state_dict())


@pytest.mark.parametrize(("dtype", "scale"), [("float16", 512), ("bfloat16", 1)])
def test_mixed_precision(dtype, scale):
    runner, hook = make_runner(max_epochs=1), Fp16OptimizerHook({"max_norm": 99}, dtype=dtype)
    seen = set()
    runner.model.predictor.register_forward_hook(lambda layer, inputs, output: seen.add(output.dtype))
    runner.register_optimizer_hook(hook)
    train(runner)
    exact = trained({"grad_clip": {"max_norm": 99}})
    assert (seen, hook.loss_scaler.get_scale()) == ({getattr(torch, dtype)}, scale)
    assert runner.recorder.latest == pytest.approx(exact.recorder.latest, rel=0.05)
    torch.testing.assert_close(runner.model.state_dict(), exact.model.state_dict(), atol=0.02, rtol=0)


def test_a_dynamic_scale_backs_off_and_skips_the_update():
    hook = Fp16OptimizerHook(loss_scale={"init_scale": 2.0**40})
    assert same_weights(trained(hook).model.state_dict(), make_runner().model.state_dict())
    assert hook.loss_scaler.get_scale() == 2.0**36


def test_non_finite_updates_can_be_skipped(caplog):
    batches = list(make_loader())
    spoilt = [*batches[:2], (batches[0][0] * math.nan, batches[0][1]), *batches[2:]]
    runner = trained(OptimizerHook(skip_nonfinite=True), spoilt)
    assert same_weights(runner.model.state_dict(), trained({}).model.state_dict())
    assert "Iteration 3 made no update" in caplog.text


def test_unused_parameters_are_named(caplog):
    model = Net()
    model.spare = nn.Parameter(torch.zeros(2))
    trained({"detect_anomalous_params": True}, make_loader(4), model=model)
    assert [record.args[0] for record in caplog.records if record.levelname == "ERROR"] == ["spare"]


def test_a_loss_without_a_graph_is_explained():
    runner = make_runner(max_epochs=1)
    probe(runner, "after_train_iter", lambda r: r.outputs.update(loss=0.5), "HIGHEST")
    runner.register_optimizer_hook({})
    with pytest.raises(ArgumentError, match="tensor with a graph"):
        train(runner)


def test_paramwise_options():
    layers = {
        "conv": nn.Conv2d(2, 4, 1),
        "depthwise": nn.Conv2d(2, 2, 1, groups=2),
        "norm": nn.BatchNorm2d(2),
    }
    layers |= {
        "conv_offset": nn.Conv2d(2, 4, 1),
        "head": nn.Linear(1, 1),
        "frozen": nn.Linear(1, 1, bias=False),
    }
    model = nn.ModuleDict({**layers, "tied": layers["conv"]})
    model.frozen.requires_grad_(False)
    paramwise = {"bias_lr_mult": 2, "bias_decay_mult": 0.5, "norm_decay_mult": 0, "dwconv_decay_mult": 0.25}
    paramwise |= {"dcn_offset_lr_mult": 0.1, "bypass_duplicate": True}
    paramwise["custom_keys"] = {"head": {"lr_mult": 10, "fix_lr": True}, "head.bias": {"decay_mult": 0}}
    config = {"type": "SGD", "lr": 1, "weight_decay": 1, "paramwise_cfg": paramwise}
    groups = dict(
        zip(dict(model.named_parameters()), build_optimizer(model, config).param_groups, strict=True)
    )

    assert {name: (group["lr"], group["weight_decay"]) for name, group in groups.items()} == {
        "conv.weight": (1, 1),
        "conv.bias": (2, 0.5),
        "depthwise.weight": (1, 0.25),
        "depthwise.bias": (2, 0.25),
        "norm.weight": (1, 0),
        "norm.bias": (1, 0),
        "conv_offset.weight": (0.1, 1),
        "conv_offset.bias": (0.1, 1),
        "head.weight": (10, 1),
        "head.bias": (1, 0),
        "frozen.weight": (1, 1),
    }
    assert [name for name, group in groups.items() if group.get("fix_lr")] == ["head.weight"]
    assert "paramwise_cfg" in config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "AdamV"}, "Did you mean 'Adam"),
        ({"type": "SGD", "weightdecay": 1}, "Did you mean 'weight_decay'"),
        ({"type": "SGD", "paramwise_cfg": {"norm_decay": 0}}, "Did you mean 'norm_decay_mult'"),
        ({"type": "SGD", "paramwise_cfg": {"norm_decay_mult": 0}}, "needs weight_decay"),
    ],
)
def test_bad_optimizer_configs(config, message):
    with pytest.raises(ArgumentError, match=message):
        build_optimizer(Net(), config)


def test_a_wrapped_model_and_its_copy_run_in_half_precision():
    model = Net()
    wrap_fp16_model(model)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.predictor.weight)
    x = torch.ones(1, 4)
    assert model(x).dtype == twin(x).dtype == torch.float16
    assert model(x) != twin(x)


def test_the_loss_scaler_backs_off_and_recovers():
    weight, scales = nn.Parameter(torch.zeros(1)), []
    scaler = LossScaler(8, scale_window=2)
    for gradient in (math.inf, 1.0, 1.0):
        weight.grad = torch.tensor([gradient])
        scaler.update_scale(scaler.has_overflow([weight]))
        state, scaler = scaler.state_dict(), LossScaler()
        scaler.load_state_dict(state)
        scales.append(scaler.loss_scale)
    assert scales == [4, 4, 8]
