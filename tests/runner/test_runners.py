import logging
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from loggers import TextLoggerHook, read_run
from loggers.errors import ArgumentError
from runner import (
    ClosureHook,
    DistSamplerSeedHook,
    EpochBasedRunner,
    Hook,
    IterBasedRunner,
    IterLoader,
    Priority,
    build_runner,
    get_logger,
    get_priority,
    obj_from_dict,
)
from tests.support.training import Net, Points, make_loader, make_runner, probe, train


class Diary(Hook):
    def __init__(self):
        self.entries = []
        for stage in Hook.stages:
            setattr(self, stage, lambda runner, stage=stage: self.entries.append(stage))

    def teardown(self, runner, status):
        self.entries.append(status)


def test_the_epoch_runners_stages():
    runner, diary = make_runner(max_epochs=1), Diary()
    runner.register_hook(diary)
    runner.run([make_loader(4), make_loader(4)], [("train", 1), ("val", 1)])
    assert diary.entries == [*Hook.stages, "finished"]


@pytest.mark.parametrize(
    ("length", "expected"), [({"max_epochs": 3}, "ttttvvttvv"), ({"max_iters": 5}, "ttvttvtv")]
)
def test_workflows_repeat_and_end_with_their_val_phase(length, expected):
    runner = make_runner(**length)
    steps = probe(runner, "after_iter", lambda r: (r.mode, r.model.training, r.outputs["loss"].requires_grad))
    runner.run([make_loader(8), make_loader(8)], [("train", 2), ("val", 1)])
    assert steps == [("train", True, True) if letter == "t" else ("val", False, False) for letter in expected]


@pytest.mark.parametrize("kind", [EpochBasedRunner, IterBasedRunner])
def test_a_workflow_without_training_runs_once(kind):
    runner = kind(Net())
    results = probe(runner, "after_evaluate", lambda r: r.recorder.latest["val/loss"])
    runner.run([make_loader()], [("val", 1)])
    assert len(results) == 1


def test_val_step_may_or_may_not_take_the_optimizer_on_the_iteration_runner():
    class Needs(Net):
        def val_step(self, batch, optimizer):
            return {"log_vars": {"lr": optimizer.param_groups[0]["lr"]}}

    class Refuses(Net):
        def val_step(self, batch):
            return {"log_vars": {"lr": 0.1}}

    for model in (Needs, Refuses):
        runner = make_runner(max_iters=1, model=model)
        runner.run([make_loader(), make_loader()], [("train", 1), ("val", 1)])
        assert runner.recorder.latest["val/lr"] == 0.1


def test_priorities_and_ties():
    class Late(Hook):
        priority = "low"

    runner = make_runner(max_epochs=1)
    hooks = [Late(), Hook(), Hook(), Late(), Hook()]
    for hook, priority in zip(hooks, [None, None, 50, Priority.HIGHEST, "very_low"], strict=True):
        runner.register_hook(hook, priority)
    assert [hooks.index(hook) for hook in runner.hooks] == [3, 1, 2, 0, 4]
    assert [hook.priority for hook in runner.hooks] == [0, 50, 50, 70, 90]


def test_the_training_hooks_default_order_is_shown():
    runner = make_runner(max_epochs=1)
    log_config = {"interval": 3, "hooks": [{"type": "TextLoggerHook"}]}
    runner.register_training_hooks({"policy": "fixed"}, {}, {}, log_config, {"policy": "cyclic"})
    assert [hook.priority for hook in runner.hooks] == [10, 30, 40, 50, 70, 90]
    assert runner.hooks[-1].interval == 3
    assert "before_train_iter:\n  (VERY_HIGH   ) FixedLrUpdaterHook" in runner.get_hook_info()


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, "failed"), (KeyboardInterrupt, "interrupted")])
def test_teardown_runs_on_every_exit_with_the_true_status(error, status):
    def fail(runner):
        raise error

    def fail_again(runner, status):
        raise OSError

    runner, diary = make_runner(max_epochs=1), Diary()
    runner.register_custom_hooks(
        [ClosureHook("teardown", fail_again), diary, ClosureHook("after_train_iter", fail)]
    )
    runner.register_hook(TextLoggerHook())
    with pytest.raises(error):
        train(runner)
    assert diary.entries[-2:] == ["after_train_iter", status]
    assert read_run("work").status == status


def test_a_failing_teardown_fails_a_good_run():
    runner = make_runner(max_epochs=1)
    runner.register_custom_hooks([ClosureHook("teardown", lambda r, status: 1 / 0), TextLoggerHook()])
    with pytest.raises(ZeroDivisionError):
        train(runner)
    assert read_run("work").status == "failed"


def test_a_subclass_with_its_own_loop_is_logged_and_checkpointed():
    class Own(EpochBasedRunner):
        def train(self, data_loader):
            self.mode, self.data_loader = "train", data_loader
            for self._inner_iter, batch in enumerate(data_loader):
                self.call_hook("before_train_iter")
                self.outputs = self.model.train_step(batch)
                self.call_hook("after_train_iter")
                self._iter += 1
            self.call_hook("after_train_epoch")
            self._epoch += 1

        def save_checkpoint(self, out_dir, filename_tmpl, **options):
            Path(out_dir, filename_tmpl.format(self.epoch + 1)).write_text("own format")

    runner = Own(Net(), work_dir="work", max_epochs=2)
    runner.register_training_hooks(
        None, None, {"interval": 1, "max_keep_ckpts": 1}, {"hooks": [TextLoggerHook()]}
    )
    train(runner)
    assert len(read_run("work").scalars("train/loss")[0]) == 8
    assert [path.name for path in Path("work").glob("*.pth")] == ["epoch_2.pth"]


def test_a_batch_processor_and_run_keywords():
    calls = []

    def process(model, batch, train_mode, **kwargs):
        calls.append((train_mode, kwargs))
        return {}

    runner = build_runner({"type": "EpochBasedRunner"}, {"model": nn.Identity(), "batch_processor": process})
    runner.run([[0], [0]], [("train", 1), ("val", 1)], 1, scale=2)
    assert calls == [(True, {"scale": 2}), (False, {"scale": 2})]


def test_a_runner_can_run_further_and_off_the_main_thread():
    runner = train(make_runner(max_epochs=1))
    thread = threading.Thread(target=runner.run, args=([make_loader()], [("train", 1)], 3))
    thread.start()
    thread.join()
    assert (runner.epoch, runner.iter) == (3, 12)


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_iters": 6}])
def test_samplers_are_told_each_epoch(length):
    sampler = DistributedSampler(Points(8), num_replicas=1, rank=0)
    runner = make_runner(**length)
    runner.register_hook(DistSamplerSeedHook())
    epochs = probe(runner, "after_train_iter", lambda r: (r.epoch, r.inner_iter, sampler.epoch))
    train(runner, DataLoader(Points(8), batch_size=4, sampler=sampler))
    assert epochs == [(epoch, index, epoch) for epoch in range(3) for index in range(2)]


def test_iter_loader_cycles():
    stream = IterLoader([1, 2])
    assert [(next(stream), stream.epoch) for _ in range(3)] == [(1, 0), (2, 0), (1, 1)]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: build_runner({"type": "EpochRunner"}), "Did you mean 'EpochBasedRunner'"),
        (lambda: build_runner({"type": "EpochBasedRunner", "model": Net(), "max_epoch": 1}), "'max_epochs'"),
        (lambda: make_runner().register_hook_from_cfg({"type": "CheckpointHok"}), "'CheckpointHook'"),
        (lambda: make_runner().register_checkpoint_hook({"max_keep": 2}), "'max_keep_ckpts'"),
        (lambda: make_runner().register_optimizer_hook({"gradclip": None}), "'grad_clip'"),
        (lambda: make_runner().register_logger_hooks({"intervall": 1, "hooks": []}), "'interval'"),
        (lambda: make_runner().register_hook({"type": "EMAHook"}), "register_hook_from_cfg"),
        (lambda: get_priority("LOWER"), "Did you mean"),
        (lambda: get_priority(101), "from 0 to 100"),
        (lambda: ClosureHook("after_epochs", print), "'after_epoch'"),
        (lambda: EpochBasedRunner(nn.Identity()), "train_step"),
        (lambda: EpochBasedRunner(Net(), optimizer={"type": "SGD"}), "build_optimizer"),
        (lambda: EpochBasedRunner(Net(), max_epochs=1, max_iters=1), "not both"),
        (lambda: EpochBasedRunner(Net(), work_dir="file/work"), "Cannot create work_dir"),
        (lambda: train(make_runner()), "needs max_epochs"),
        (lambda: train(make_runner(max_iters=1), []), "no batches"),
        (lambda: train(make_runner(max_iters=9), iter(make_loader())), "more than once"),
        (lambda: make_runner(max_epochs=1).run([[1]], [("trian", 1)]), "Did you mean 'train'"),
        (lambda: make_runner(max_epochs=1).run([[1]], [("train", 0)]), "count must be"),
        (lambda: make_runner(max_epochs=1).run([[1]], [("train", 1), ("val", 1)]), "2 phases for 1"),
    ],
)
def test_bad_input_names_the_mend(action, message):
    Path("file").touch()
    with pytest.raises(ArgumentError, match=message):
        action()


def test_obj_from_dict():
    optimizer = obj_from_dict({"type": "SGD", "lr": 0.5}, torch.optim, {"params": Net().parameters()})
    assert optimizer.defaults["lr"] == 0.5


def test_get_logger_writes_each_line_once(capsys):
    get_logger("once")
    logger = get_logger("once", Path("logs/run.log"))
    get_logger("once.child").info("hello")
    assert capsys.readouterr().err.count("hello") == Path("logs/run.log").read_text().count("hello") == 1
    assert logger.level == logging.INFO
