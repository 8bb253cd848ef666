"""Branches from a checkpoint, through each adapter. Every training has a checkpoint at each fourth step."""

import contextlib
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from loggers import ArgumentError, StoreBackend, read_run
from loggers._util.digest import digest_path
from loggers.adapters import lightning, transformers
from loggers.adapters.accelerate import HooklineTracker
from loggers.journal.folder import find_runs
from loggers.store import fetch_reference
from tests.support import accelerate_loop, lightning_models, transformers_models
from tests.support.transformers_models import Witness, fail

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def with_lightning(folder, steps, start=(None, 0), fails_at=None, **options):
    model, saver = lightning_models.Model(), ModelCheckpoint(folder, "{step}", save_top_k=-1)
    model.mishaps[fails_at] = fail
    callback = lightning.HooklineCallback(folder, **options)
    with pytest.raises(RuntimeError) if fails_at else contextlib.nullcontext():
        lightning_models.trainer(callback, saver, max_epochs=steps // 4).fit(model, ckpt_path=start[0])
    return lambda step: (f"{folder}/step={step}.ckpt", step)


def with_transformers(folder, steps, start=(None, 0), fails_at=None, **options):
    callbacks = transformers.HooklineCallback(**options), Witness({fails_at: fail})
    trainer = transformers_models.trainer(*callbacks, output_dir=folder, num_train_epochs=steps // 4)
    with pytest.raises(RuntimeError) if fails_at else contextlib.nullcontext():
        trainer.train(start[0])
    return lambda step: (f"{folder}/checkpoint-{step}", step)


def with_accelerate(folder, steps, start=(None, 0), fails_at=None, **options):
    def log(accelerator, step, loss):
        if step == fails_at:
            tracker.run.close("failed")  # as the end of the process would
            fail()
        accelerate_loop.every_step(accelerator, step, loss)

    tracker = HooklineTracker(folder, **{"name": folder} | options)
    with pytest.raises(RuntimeError) if fails_at else contextlib.nullcontext():
        accelerate_loop.train(tracker, steps=steps, folder=folder, resume=start, log=log)
    return lambda step: (f"{folder}/step_{step}", step)


every_adapter = pytest.mark.parametrize("train", [with_lightning, with_transformers, with_accelerate])


@pytest.mark.slow
@every_adapter
@pytest.mark.parametrize("way", ["fork", "fork from the store", "resume under another name"])
def test_a_branch_is_a_new_run_and_costs_its_parent_nothing(train, way):
    stored = {"backends": [StoreBackend(store="store", checkpoints="all")], "delivery": "inline"}
    checkpoint = train("stable", 12, **stored)
    before = read_run("stable")
    start = ("store://stable:4?store=store", 4) if "store" in way else checkpoint(4)
    train("cool", 8, start, name="cooldown", fork="fork" in way, **stored)

    parent, branch = read_run("stable"), read_run("cool")
    assert (parent.name, parent.status, parent.last_step) == ("stable", "finished", 12)
    assert parent.scalars("train/loss") == before.scalars("train/loss")
    assert (branch.name, branch.parent) == ("cooldown", (parent.id, 4))
    steps, rates = branch.scalars("learning_rate")
    assert (steps, rates[:4]) == (list(range(1, 9)), parent.scalars("learning_rate")[1][:4])
    assert digest_path(fetch_reference("store://stable?store=store")) == digest_path(Path(checkpoint(12)[0]))


@pytest.mark.slow
@every_adapter
def test_the_script_that_made_a_fork_resumes_it_and_another_name_forks_it_again(train):
    stable = train("stable", 4)
    cool = train("cool", 12, stable(4), fails_at=10, fork=True)
    first = read_run("cool")
    train("cool", 12, cool(8), fork=True)

    again = read_run("cool")
    assert (len(find_runs("cool")), again.id, again.parent) == (1, first.id, (read_run("stable").id, 4))
    assert (again.status, again.scalars("learning_rate")[0]) == ("finished", list(range(1, 13)))

    train("cooler", 12, cool(8), fork=True)
    assert read_run("cooler").parent == (first.id, 8)


@every_adapter
def test_a_fork_without_a_checkpoint_is_refused_before_training(train):
    with pytest.raises(ArgumentError, match="needs a checkpoint"):
        train("cool", 4, fork=True)
    assert not Path("cool/runs").exists()


def test_a_finished_fork_is_forked_again_from_an_earlier_checkpoint():
    cool = with_lightning("cool", 12, with_lightning("stable", 4)(4), fork=True)
    first = read_run("cool")
    with_lightning("cool", 12, cool(8), fork=True)
    assert (read_run("cool").parent, read_run(first.path).resumes) == ((first.id, 8), [])


def test_a_requeued_job_that_starts_at_the_parent_again_is_told(monkeypatch, caplog):
    stable = with_lightning("stable", 4)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with_lightning("cool", 8, stable(4), fork=True)
    assert "so it is a new fork" in caplog.text


def test_evaluations_around_a_fork_belong_to_the_fork():
    path, _ = with_lightning("stable", 8)(4)
    model, callback = lightning_models.Model(), lightning.HooklineCallback("cool", fork=True)
    trainer = lightning_models.trainer(callback, max_epochs=2)
    trainer.test(model, ckpt_path=path, verbose=False)
    trainer.fit(model, ckpt_path=path)
    trainer.test(model, verbose=False)

    assert (len(find_runs("cool")), read_run("cool").scalars("test/acc")[0]) == (1, [4, 8])
    assert "test/acc" not in read_run("stable").keys()


def test_the_checkpoint_is_given_to_the_trainer_and_not_to_fork():
    with pytest.raises(ArgumentError, match="give the checkpoint to the trainer"):
        lightning.HooklineCallback(fork="store://stable:4")
