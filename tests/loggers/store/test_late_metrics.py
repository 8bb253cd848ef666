"""A checkpoint is usually saved before the validation of its step."""

import pytest

from loggers.events import Scalars
from loggers.record import read_run
from loggers.store import Store
from loggers.store.files import FolderFiles
from loggers.store.gc import Retention, collect
from loggers.store.leases import Lease
from loggers.store.verify import verify
from runner import EvalHook
from tests.support.stores import StoreRun
from tests.support.training import make_runner, scripted, train


def validation(step, acc):
    return Scalars(mode="val", step=step, values={"acc": acc})


def accuracies(run_id="run-a"):
    return [(each.step, each.metrics.get("val/acc")) for each in Store("store").snapshots(run_id)]


@pytest.mark.parametrize(
    ("options", "left"),
    [({"add_ckpt_kwargs": {"active": True}}, [(8, 0.9), (16, 0.6)]), ({"add_last_ckpt": True}, [(16, 0.6)])],
)
def test_a_runners_checkpoints_can_be_ranked_by_validation(options, left):
    runner = make_runner(max_epochs=4)
    runner.register_training_hooks(
        lr_config=None,
        optimizer_config={},
        checkpoint_config={"interval": 1},
        log_config={"interval": 1, "hooks": [{"type": "PaviLoggerHook", "store": "store", **options}]},
    )
    runner.register_hook(EvalHook(**scripted("acc", [0.5, 0.9, 0.7, 0.6])), "LOW")
    train(runner)
    collect(Store("store"), Retention(best=1, by="val/acc"))
    assert accuracies(read_run("work").id) == left


def test_it_survives_a_new_courier_and_a_failed_write(mocker):
    run = StoreRun("store")
    run.checkpoint(1, b"one")
    run.reopen()
    batch = run.number(validation(1, 0.5), validation(2, 0.6))
    mocker.patch.object(Lease, "__enter__", side_effect=OSError("away"))
    with pytest.raises(OSError, match="away"):
        run.backend.write(batch)
    mocker.stopall()
    run.backend.write(batch)
    assert accuracies() == [(1, 0.5)]


def test_abandoned_weights_keep_their_own_metrics():
    for attempt, acc in ((1, 0.5), (2, 0.6)):
        run = StoreRun("store", attempt=attempt)
        run.checkpoint(1, b"attempt %d" % attempt)
        run.write(validation(1, acc))
    assert accuracies() == [(1, 0.5), (1, 0.6)]


def test_a_checkpoint_that_gc_drops_meanwhile_stays_dropped(mocker):
    run = StoreRun("store")
    run.checkpoint(1, b"one", tags=[])
    write = FolderFiles.write

    def collect_meanwhile(files, path, data):
        if path.startswith("leases/write"):
            mocker.stopall()
            assert len(collect(Store("store"), Retention(best=1, by="train/loss", minimize=True)).blobs) == 1
        write(files, path, data)

    StoreRun("store", attempt=2).checkpoint(2, b"two", metrics={"train/loss": 1.0})
    mocker.patch.object(FolderFiles, "write", collect_meanwhile)
    run.write(validation(1, 0.5))
    assert accuracies() == [(2, None)]
    assert verify(Store("store")).problems == []
