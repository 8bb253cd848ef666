"""The `watch` option of each adapter."""

import pytest

from loggers import read_run


@pytest.mark.slow
def test_lightning_which_computes_gradients_inside_the_step(tmp_path):
    from loggers.adapters.lightning import HooklineCallback
    from tests.support.lightning_models import Model, trainer

    class Witness(Model):
        def on_before_optimizer_step(self, optimizer):
            seen[self.global_step + 1] = self.head.weight.grad.norm().item()

    seen, callback = {}, HooklineCallback(tmp_path, watch={"interval": 1})
    trainer(callback, accumulate_grad_batches=2).fit(Witness())
    steps, values = read_run(callback.run.path).scalars("layers/grad/head.weight")
    assert dict(zip(steps, values, strict=True)) == pytest.approx(seen)


@pytest.mark.slow
def test_the_trainer_and_its_own_gradient_norm(tmp_path):
    from loggers.adapters.transformers import HooklineCallback
    from tests.support.transformers_models import trainer

    callback = HooklineCallback(tmp_path, watch={"interval": 3})
    trainer(callback, max_grad_norm=1e9, save_strategy="no", eval_strategy="no").train()
    record = read_run(callback.run.path)
    steps, values = record.scalars("layers/grad_norm")
    assert steps == [1, 3, 6, 9, 12]
    assert values[1:] == pytest.approx(record.scalars("train/grad_norm")[1], rel=1e-4)


@pytest.mark.slow
def test_accelerate(tmp_path):
    from loggers.adapters.accelerate import HooklineTracker
    from tests.support import accelerate_loop

    accelerate_loop.train(tracker := HooklineTracker(tmp_path, watch=True))
    names, steps, _ = read_run(tracker.run.path).layers()
    assert (names, steps.tolist()) == (["weight", "bias"], [1, 10])
