import io
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from loggers.events import Checkpoint
from loggers.testing import MemoryBackend


@pytest.fixture
def script(capturing):
    """Runs `save(model, optimizer)` after each of two steps. Gives each checkpoint's (name, step, tags)."""

    def run(save):
        with capturing(MemoryBackend()) as result:
            model = nn.Sequential(nn.Linear(3, 2))
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(2):
                model(torch.ones(3)).sum().backward()
                optimizer.step()
                save(model, optimizer)
        run.notices = result.notices
        return [(each.name, each.step, each.tags) for each in result.record.checkpoints]

    return run


CONTENTS = {
    "state dict": lambda model, _: model.state_dict(),
    "module": lambda model, _: model,
    "nested copy": lambda model, _: {
        "epoch": 1,
        "net": {k: v.clone() for k, v in model.state_dict().items()},
    },
    "own names": lambda model, _: [{"w": model[0].weight.data, "b": model[0].bias.data}],
}


@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_weights_are_a_checkpoint(script, content):
    found = script(lambda *both: torch.save(content(*both), "a.pt"))
    assert found == [("a.pt", 1, ["last"]), ("a.pt", 2, ["last"])]


def test_data_and_optimizer_state_are_not(script):
    def save(model, optimizer):
        torch.save(
            {"x": torch.ones(9, 3), "weight": torch.ones(9), "sample_weight": torch.ones(9)}, "data.pt"
        )
        torch.save(torch.utils.data.TensorDataset(torch.ones(2, 3)), "set.pt")
        torch.save(optimizer.state_dict(), "optimizer.pt")

    assert script(save) == [] and script.notices == []


def by_rename(state):
    torch.save(state, "a.pt.tmp")
    Path("a.pt.tmp").replace("a.pt")


def by_folder(state):
    os.mkdir("tmp-step")
    torch.save(state, "tmp-step/a.pt")
    shutil.rmtree("step", ignore_errors=True)
    os.rename("tmp-step", "step")


def by_descriptor(state):
    descriptor, name = tempfile.mkstemp(dir=".")
    with os.fdopen(descriptor, "wb") as file:
        torch.save(state, file)
    shutil.move(name, "a.pt")


def by_open_file(state):
    with open("a.pt", "wb") as file:
        torch.save(state, f=file)


def by_safetensors(state):
    from safetensors.torch import save_file

    save_file(state, "a.pt")


@pytest.mark.parametrize("write", [by_rename, by_folder, by_descriptor, by_open_file, by_safetensors])
def test_a_checkpoint_has_its_final_name_however_it_is_written(script, write):
    assert script(lambda model, _: write(model.state_dict())) == [
        ("a.pt", 1, ["last"]),
        ("a.pt", 2, ["last"]),
    ]
    assert script.notices == []


@pytest.mark.parametrize("copy", [shutil.copy, lambda source, target: torch.save(nn.Linear(1, 1), target)])
def test_best_in_a_name_marks_the_best_and_leaves_the_last(script, copy):
    def save(model, _):
        torch.save(model.state_dict(), "last.pt")
        copy("last.pt", "model_best.pt")

    assert script(save)[-2:] == [("last.pt", 2, ["last"]), ("model_best.pt", 2, ["best"])]


def test_the_only_checkpoint_is_also_the_last(script):
    assert script(lambda model, _: torch.save(model, "best.pt"))[-1] == ("best.pt", 2, ["last", "best"])


def test_weights_in_a_buffer_are_one_notice(script):
    assert script(lambda model, _: torch.save(model, io.BytesIO())) == []
    assert len(script.notices) == 1 and "buffer" in script.notices[0]


def test_the_delivered_bytes_survive_an_overwrite(capturing):
    with capturing(memory := MemoryBackend()):
        torch.save(nn.Linear(2, 2).state_dict(), "a.pt")
        saved = Path("a.pt").read_bytes()
        Path("a.pt").write_bytes(b"half of the next")
        (checkpoint,) = (event for event in memory.events if isinstance(event, Checkpoint))
        assert Path(checkpoint.file).read_bytes() == saved
