import functools
import http.server
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from loggers.errors import ArgumentError
from runner import (
    CheckpointError,
    CheckpointHook,
    CheckpointLoader,
    OptimizerHook,
    _load_checkpoint_with_prefix,
    find_latest_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from tests.support.training import Net, make_runner, probe, same_weights, train

ROOT = Path(__file__).parents[2]


class History:
    def __repr__(self):
        return "History()"


def saving(work_dir="work", max_epochs=7, **options):
    runner = make_runner(work_dir, max_epochs=max_epochs)
    runner.register_training_hooks(None, {}, {"interval": 1, **options})
    return runner


def names(folder="work"):
    return sorted(path.name for path in Path(folder).iterdir() if path.name != "latest.pth")


@pytest.mark.parametrize("async_save", [False, True])
def test_the_newest_files_are_kept(async_save):
    runner = saving(interval=2, max_keep_ckpts=2, async_save=async_save)
    announced = probe(runner, "after_save_checkpoint", lambda r: Path(r.meta["hook_msgs"]["last_ckpt"]).name)
    train(runner)
    assert names() == ["epoch_6.pth", "epoch_7.pth"]
    assert announced == [f"epoch_{epoch}.pth" for epoch in (2, 4, 6, 7)]
    assert os.readlink("work/latest.pth") == "epoch_7.pth"
    meta = torch.load("work/epoch_6.pth")["meta"]
    assert (meta["epoch"], meta["iter"], Path(meta["hook_msgs"]["last_ckpt"]).name) == (6, 24, "epoch_6.pth")


def test_pruning_goes_on_after_a_resume_and_spares_other_runs():
    train(saving(max_epochs=3, max_keep_ckpts=2))
    elsewhere = saving("other", max_epochs=6, max_keep_ckpts=2)
    elsewhere.resume("work/latest.pth")
    Path("other/epoch_2.pth").write_text("someone else's")
    train(elsewhere)
    assert names() == ["epoch_2.pth", "epoch_3.pth"]
    assert names("other") == ["epoch_2.pth", "epoch_5.pth", "epoch_6.pth"]

    Path("work/epoch_2.pth").unlink()
    in_place = saving(max_epochs=5, max_keep_ckpts=2)
    in_place.auto_resume()
    train(in_place)
    assert names() == ["epoch_4.pth", "epoch_5.pth"]


def test_out_dir_template_and_options():
    options = {
        "out_dir": "out",
        "filename_tmpl": "e{:02d}.pt",
        "save_optimizer": False,
        "create_symlink": False,
    }
    train(saving(max_epochs=3, interval=2, save_last=False, meta={"note": 1}, **options))
    assert os.listdir("out/work") == ["e02.pt"]
    checkpoint = torch.load("out/work/e02.pt")
    assert "optimizer" not in checkpoint
    assert checkpoint["meta"]["note"] == 1
    assert saving(**options).auto_resume().name == "e02.pt"


def test_by_iteration_on_the_epoch_runner():
    train(saving(max_epochs=2, interval=3, by_epoch=False))
    assert names() == ["iter_3.pth", "iter_6.pth", "iter_8.pth"]
    assert torch.load("work/iter_3.pth")["meta"]["iter"] == 3


@pytest.mark.parametrize("missing", [["symlink"], ["symlink", "link"]])
def test_file_systems_without_links(missing, mocker):
    for name in missing:
        mocker.patch(f"os.{name}", side_effect=PermissionError)
    train(saving(max_epochs=2))
    assert Path("work/latest.pth").read_bytes() == Path("work/epoch_2.pth").read_bytes()
    assert names() == ["epoch_1.pth", "epoch_2.pth"]


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("max_epochs", [2, 7])
def test_a_failed_write_is_raised_and_costs_no_earlier_file(async_save, max_epochs, mocker):
    real_save = torch.save

    def fill_the_disk(checkpoint, path):
        if checkpoint["meta"]["epoch"] == 2:
            Path(path).write_bytes(b"half")
            raise OSError("No space left on device")
        real_save(checkpoint, path)

    mocker.patch("torch.save", fill_the_disk)
    with pytest.raises(CheckpointError, match=r"epoch_2\.pth: No space left"):
        train(saving(max_epochs=max_epochs, max_keep_ckpts=1, async_save=async_save))
    assert names() == ["epoch_1.pth"]
    assert torch.load("work/latest.pth")["meta"]["epoch"] == 1


@pytest.mark.slow
def test_a_kill_during_a_write_leaves_the_last_good_checkpoint():
    script = """if True:
        import os, signal, torch
        from tests.support.training import make_runner, train
        real_save = torch.save
        def die_halfway(checkpoint, path):
            real_save(checkpoint, path)
            if checkpoint["meta"]["iter"] == 3:
                os.truncate(path, 500)
                os.kill(os.getpid(), signal.SIGKILL)
        torch.save = die_halfway
        runner = make_runner(max_iters=5)
        runner.register_checkpoint_hook({"interval": 1, "max_keep_ckpts": 1})
        train(runner)
    """
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == -signal.SIGKILL
    assert find_latest_checkpoint("work").name == "iter_2.pth"


def test_an_async_save_holds_the_bytes_of_its_own_step(mocker):
    trained_on, real_save = threading.Event(), torch.save

    def save_late(checkpoint, path):
        assert trained_on.wait(60)
        real_save(checkpoint, path)

    train(saving("sync", max_epochs=3))
    mocker.patch("torch.save", save_late)
    runner = saving(max_epochs=3, async_save=True)
    probe(runner, "after_train_iter", lambda r: r.iter == 6 and trained_on.set())
    train(runner)
    for name in names():
        early, late = torch.load(f"sync/{name}"), torch.load(f"work/{name}")
        assert same_weights(early["state_dict"], late["state_dict"])
        assert same_weights(early["optimizer"]["state"][0], late["optimizer"]["state"][0])


def test_odd_meta_loads_safely():
    meta = {
        "score": np.float32(0.5),
        "ids": range(2),
        "path": Path("a"),
        "history": History(),
        "row": np.ones(1),
    }
    save_checkpoint(Net(), "plain.pth", meta=meta)
    saved = torch.load("plain.pth", weights_only=True)["meta"]
    assert [saved[key] for key in meta] == [0.5, [0, 1], "a", "History()", [1.0]]


@pytest.mark.parametrize("odd", [np.float64(0.5), Path("a"), range(3)])
def test_unsafe_pickles_need_an_opt_in(odd):
    Path("work").mkdir()
    torch.save(
        {"meta": {"iter": 4, "epoch": 1, "odd": odd}, "state_dict": Net().state_dict()}, "work/epoch_1.pth"
    )
    with pytest.raises(CheckpointError, match="pass weights_only=False"):
        saving().auto_resume()
    runner = saving()
    runner.auto_resume(weights_only=False)
    assert runner.meta["odd"] == odd


def test_missing_and_damaged_files():
    with pytest.raises(FileNotFoundError, match="no checkpoint file"):
        load_checkpoint(Net(), "absent.pth")
    Path("page.pth").write_text("<html>Not found</html>")
    with pytest.raises(CheckpointError, match="damaged or is not a checkpoint"):
        load_checkpoint(Net(), "page.pth")


def test_state_dicts_are_torchs_own_and_names_near_the_ddp_prefix_survive():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.module_a, self.module, self.note = nn.Linear(1, 1), nn.Linear(1, 1), None
            self.register_buffer("scratch", torch.zeros(1), persistent=False)

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    first, second = Model(), Model()
    first.note = "kept"
    save_checkpoint(nn.DataParallel(first), "model.pth")
    assert "scratch" not in load_checkpoint(second, "model.pth", strict=True)["state_dict"]
    assert (second.note, second.module_a.bias) == ("kept", first.module_a.bias)


def test_loose_loading_takes_what_fits_and_reports_the_rest(caplog):
    source, target = Net(), Net()
    source.predictor = nn.Linear(8, 3)
    torch.save({f"module.{name}": value for name, value in source.state_dict().items()}, "weights.pth")
    load_checkpoint(target, "weights.pth")
    assert same_weights(source.body.state_dict(), target.body.state_dict())
    assert "predictor.bias is (3,) in the checkpoint and (1,) in the model" in caplog.text
    assert list(_load_checkpoint_with_prefix("module.predictor", "weights.pth")) == ["weight", "bias"]


def test_urls_and_schemes_of_ones_own(monkeypatch):
    model = Net()
    save_checkpoint(model, "served.pth")
    monkeypatch.setenv("TORCH_HOME", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(CheckpointLoader, "_schemes", dict(CheckpointLoader._schemes))
    CheckpointLoader.register_scheme(
        "mine://", lambda name, map_location: torch.load(name.removeprefix("mine://"))
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        for name in ("mine://served.pth", f"http://127.0.0.1:{server.server_port}/served.pth"):
            assert same_weights(load_checkpoint(Net(), name)["state_dict"], model.state_dict())


@pytest.mark.parametrize(
    ("hooks", "work_dir", "message"),
    [
        ([{"type": "CheckpointHook"}], None, "nowhere to save"),
        ([{"type": "CheckpointHook", "out_dir": "s3://bucket"}], "work", "must be a local folder"),
        ([{"type": "CheckpointHook", "by_epoch": True}], "work", "no epoch stages"),
        ([{"type": "CheckpointHook", "filename_tmpl": "{epoch}.pth"}], "work", "filename_tmpl must be"),
        ([{"type": "CheckpointHook"}, {"type": "OptimizerHook", "priority": "LOWEST"}], "work", "above LOW"),
    ],
)
def test_bad_set_ups_fail_before_training(hooks, work_dir, message):
    runner = make_runner(work_dir, max_iters=1)
    with pytest.raises(ArgumentError, match=message):
        runner.register_custom_hooks(hooks)
        train(runner)
    assert runner.outputs is None


def test_a_checkpoint_holds_the_step_whatever_the_order_of_registration():
    runner = make_runner(max_iters=1)
    runner.register_custom_hooks([CheckpointHook(1), OptimizerHook()])
    assert same_weights(train(runner).model.state_dict(), torch.load("work/iter_1.pth")["state_dict"])
