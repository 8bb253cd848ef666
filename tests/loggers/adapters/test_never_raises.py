"""After the start, whatever a framework hands to an adapter, training goes on and so does the record."""

import inspect
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loggers import read_run
from loggers.adapters import lightning, transformers
from loggers.adapters.accelerate import HooklineTracker
from tests.support import accelerate_loop, lightning_models, transformers_models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Hostile:
    def _refuse(self, *_):
        raise RuntimeError("no")

    __getattr__ = __str__ = __float__ = __iter__ = __lt__ = _refuse


ODD = [Hostile(), torch.empty((), device="meta"), torch.ones(3), 10**400, object, {"a": {"b": Hostile()}}]
NAMES = st.sampled_from(["eval_loss", "val/x", "lr", "epoch", "train_runtime", "", 3, None]) | st.text(
    max_size=5
)
VALUES = st.integers(0, len(ODD) - 1).map(ODD.__getitem__) | st.floats() | st.text(max_size=5) | st.none()
ANYTHING = VALUES | st.dictionaries(NAMES, VALUES, max_size=4) | st.lists(VALUES, max_size=2)
# These would begin or end the run, which is their job.
LIFE_CYCLE = {"setup", "on_exception", "finalize", "finish", "on_train_begin", "on_train_end"}


def abuse(data, adapter, real):
    """Calls each method, with each argument either the `real` one or anything at all."""
    for name, method in vars(type(adapter)).items():
        if inspect.isfunction(method) and not name.startswith("_") and name not in LIFE_CYCLE:
            parameters = list(inspect.signature(method).parameters.values())[1:]
            wanted = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
            wanted += ["logs", "model"] if any(each.kind is each.VAR_KEYWORD for each in parameters) else []
            is_real = {key: key in real and data.draw(st.integers(0, 3)) < 3 for key in wanted}
            method(adapter, **{key: real[key] if is_real[key] else data.draw(ANYTHING) for key in wanted})


def train_with_lightning(data, work_dir):
    model, callback = lightning_models.Model(), lightning.HooklineCallback(work_dir)
    trainer = lightning_models.trainer(callback, max_epochs=1, enable_checkpointing=False)
    real = {"trainer": trainer, "pl_module": model}
    model.mishaps[2] = lambda: [abuse(data, each, real) for each in (callback, trainer.logger)]
    trainer.fit(model)


def train_with_transformers(data, work_dir):
    def mishap():
        abuse(data, callback, {"args": trainer.args, "state": trainer.state, "control": trainer.control})

    callback, witness = transformers.HooklineCallback(work_dir), transformers_models.Witness({2: mishap})
    trainer = transformers_models.trainer(callback, witness, max_steps=4, logging_steps=1, save_strategy="no")
    trainer.train()


def train_with_accelerate(data, work_dir):
    def log(accelerator, step, loss):
        accelerate_loop.every_step(accelerator, step, loss)
        if step == 2:
            abuse(data, tracker, {"step": step})

    accelerate_loop.train(tracker := HooklineTracker(work_dir), steps=4, log=log, folder=work_dir)


@pytest.mark.slow
@pytest.mark.parametrize("train", [train_with_lightning, train_with_transformers, train_with_accelerate])
@settings(max_examples=10)
@given(data=st.data())
def test_no_method_raises_into_training(train, data):
    work_dir = tempfile.mkdtemp(dir=".")
    train(data, work_dir)

    record = read_run(work_dir)
    assert (record.status, record.scalars("train/loss")[0]) == ("finished", [1, 2, 3, 4])


def test_a_fault_in_one_part_is_told_and_costs_only_that_part(caplog):
    trained = transformers_models.trainer(transformers.HooklineCallback(), max_steps=3, save_strategy="no")
    trained.args.to_dict = Hostile()._refuse
    trained.train()

    assert read_run("out").scalars("learning_rate")[0] == [1, 2, 3]
    assert caplog.text.count("the framework's config was not logged: RuntimeError: no") == 1
