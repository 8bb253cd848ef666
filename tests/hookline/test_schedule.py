import copy
import csv
import json
from pathlib import Path

import pytest
import torch
import typer
import yaml
from typer.testing import CliRunner

from hookline.commands.schedule import schedule
from loggers.errors import HooklineError
from runner import load_config, preview_config, preview_schedule

app = typer.Typer()
app.command()(schedule)

CONFIGS = {
    "a.yaml": """\
optimizer: {type: SGD, lr: 2e-2, momentum: 0.9}
lr_config:
  policy: STEP
  step: !!python/tuple [8, 011]
  warmup: Linear
  warmup_iters: 50
  warmup_ratio: 1e-3
momentum_config: None
total_epochs: 12
""",
    "a.json": """\
{"optimizer": {"type": "SGD", "lr": 0.02, "momentum": 0.9}, "runner": {"max_epochs": 12},
 "lr_config": {"policy": "step", "step": [8, 11], "warmup": "linear", "warmup_iters": 50, "warmup_ratio": "1e-3"}}
""",
    "a.toml": """\
optimizer = {type = "SGD", lr = 0.02, momentum = 0.9}
runner = {type = "EpochBasedRunner", max_epochs = 12, max_iters = 5}
[lr_config]
policy = "Step"
step = [8, 11]
warmup = "linear"
warmup_iters = 50
warmup_ratio = 1e-3
""",
    "a.py": """\
import math
optimizer = dict(type='SGD', lr=0.02, momentum=0.9)
lr_config = dict(policy='step', warmup='linear', warmup_iters=50, warmup_ratio=0.001, step=[8, math.ceil(10.5)])
runner = dict(type='EpochBasedRunner', max_epochs=12)
""",
}


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_format_gives_the_same_schedule_however_it_was_saved(name, encoding):
    Path(name).write_bytes(f"\n{CONFIGS[name]}\n\n".replace("\n", "\r\n").encode(encoding))
    lr_config = {
        "policy": "step",
        "step": [8, 11],
        "warmup": "linear",
        "warmup_iters": 50,
        "warmup_ratio": 1e-3,
    }
    expected = preview_schedule(lr_config, lr=0.02, momentum=0.9, max_epochs=12, iters_per_epoch=20)
    assert preview_config(name, iters_per_epoch=20) == expected


def test_the_summary():
    result = run(write("a.py", CONFIGS["a.py"]), "--iters-per-epoch", "20")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[0] == "a.py: 240 iters (12 epochs); warm-up: 50 iters (2.5 epochs)"
    assert "learning_rate 2e-05 0.02 51 2e-05 0.0002" in lines
    assert "momentum 0.9 0.9 1 0.9 0.9" in lines
    assert result.stderr == ""


def test_the_summary_folds_nothing_in_80_columns():
    config = "{optimizer: {lr: 1.234e-5}, lr_config: {policy: poly}, total_epochs: 300}"
    result = run(write("configs/resnet50_8xb32_in1k.yaml", config), "--iters-per-epoch", "5005")
    assert max(len(line.rstrip()) for line in result.stdout.splitlines()[1:]) <= 78


def test_a_dash_is_no_csv():
    with pytest.raises(HooklineError, match="--csv needs a file"):
        run(write("a.py", CONFIGS["a.py"]), "--csv", "-")


def test_a_folder_is_no_csv():
    with pytest.raises(HooklineError, match="cannot write configs: Is a directory"):
        run(write("configs/a.py", CONFIGS["a.py"]), "--csv", "configs")


def test_warnings():
    config = """\
_base_ = 'a.py'
runner = dict(max_epochs=9)
lr_config = dict(warmup_iters=10, warmup_by_epoch=True)
momentum_config = dict(policy='step', step=[], warmup='linear', warmup_iters=5, warmup_ratio=0.8)
"""
    write("a.py", CONFIGS["a.py"])
    stderr = run(write("b.py", config)).stderr
    for part in (
        "taken to be 1000 iterations",
        "outlasts",
        "[11] are never reached",
        "Momentum reaches 1.125",
    ):
        assert part in stderr


@pytest.mark.slow
def test_configs_overlay_in_a_plot_and_a_csv_of_every_iteration():
    write("a.py", CONFIGS["a.py"])
    write(
        "=b.yaml",
        "{optimizer: {gen: {type: Adam}, disc: {lr: 1}}, lr_config: {policy: poly}, total_iters: 1.2e4}",
    )
    run("a.py", "=b.yaml", "--iters-per-epoch", "20", "--plot", "out.svg", "--log", "--csv", "out/all.csv")
    assert "=b.yaml" in Path("out.svg").read_text()
    rows = list(csv.reader(Path("out/all.csv").read_text().splitlines()))
    assert len(rows) == 1 + 2 * 240 + 3 * 12_000
    assert ["a.py", "learning_rate", "161", "9", "0.002"] in rows
    assert ["./=b.yaml", "learning_rate/gen", "6001", "301", "0.0005"] in rows


def test_inheritance():
    write("base/schedule.py", CONFIGS["a.py"])
    write("base/data.yaml", "data: {size: 4, workers: 2}")
    config = """\
_base_ = ['base/schedule.py', 'base/data.yaml']
optimizer = dict(lr={{ _base_.data.size }} / 100)
lr_config = dict(_delete_=True, policy='poly')
_base_.data.workers = 0
"""
    assert load_config(write("heir.py", config)) == {
        "optimizer": {"type": "SGD", "lr": 0.04, "momentum": 0.9},
        "lr_config": {"policy": "poly"},
        "runner": {"type": "EpochBasedRunner", "max_epochs": 12},
        "data": {"size": 4, "workers": 0},
    }


def test_a_config_has_attributes_and_is_saved_as_a_plain_mapping():
    config = load_config(write("a.py", CONFIGS["a.py"] + "stages = [dict(size=3)]"))
    assert (config.lr_config.policy, config.stages[0].size) == ("step", 3)
    changed = copy.deepcopy(config)
    changed.optimizer.lr = 1
    assert (changed["optimizer"]["lr"], config.optimizer.lr) == (1, 0.02)
    with pytest.raises(AttributeError, match="Did you mean 'lr_config'"):
        _ = config.lr_confg
    torch.save(config, "config.pt")
    saved = [yaml.safe_load(dump(config)) for dump in (yaml.dump, yaml.safe_dump, json.dumps)]
    assert [*saved, torch.load("config.pt", weights_only=True)] == [config] * 4


def test_an_mmengine_config():
    config = """\
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(type='AdamW', lr=0.02), clip_grad=None)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.001, by_epoch=False, begin=0, end=50),
    dict(type='MultiStepLR', milestones=[8, 11, 12]),
    dict(type='CosineAnnealingParamScheduler', param_name='weight_decay'),
]
train_cfg = dict(by_epoch=True, max_epochs=12, max_iters=5)
lr_config = dict(policy='poly')
"""
    result = run(write("a.py", config), "--iters-per-epoch", "20")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[0] == "a.py: 240 iters (12 epochs); warm-up: 50 iters (2.5 epochs)"
    assert {"learning_rate 2e-05 0.02 50 2e-05 0.0002", "momentum 0.9 0.9 1 0.9 0.9"} <= set(lines)
    assert "[12] are never reached" in result.stderr and "weight_decay is not shown" in result.stderr
    assert "both param_scheduler and lr_config" in result.stderr


BOMB = "a0: &a0 [0, 0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.yaml", "a: 1\nb: [1\nc: 2", "x.yaml, line 3"),
        ("x.yaml", "a: 1\na: 2", "line 2: 'a' is given twice"),
        ("x.yaml", "a: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("x.yaml", "- 1", "must map names to values"),
        ("x.yaml", "", "no lr_config"),
        ("x.yaml", "a: &a [*a]", "nested more than 32"),
        ("x.yaml", BOMB, "more than 200,000 values"),
        ("x.yaml", "\n_base_: x.yaml", "line 2: its _base_, x.yaml, leads back"),
        ("x.yaml", "_base_: gone.yaml", "gone.yaml, does not exist"),
        ("x.yaml", "_base_: a.py", "since reading that runs it"),
        ("x.json", '{"a": 1,\n"b": 2,}', "x.json, line 2"),
        ("x.json", '{"a": 1,\n"a": 2}', "line 2: 'a' is given twice"),
        ("x.toml", "a = 1\nb = ?\n", "x.toml, line 2"),
        ("x.py", "a = 1\nb = (", "x.py, line 2"),
        ("x.py", "a = 1\nb = c", "line 2: NameError"),
        ("x.py", "_base_ = ['a.py', './a.py']", "more than one _base_ file sets lr_config"),
        (
            "x.py",
            "_base_ = 'a.py'\nlr_config = dict(\n  policy='stp')",
            "x.py, line 3: .* Did you mean 'Step'",
        ),
        ("x.py", "_base_ = 'a.py'\nlr_config = dict(policy='poly')", "a.py, line 3: .* no argument 'step'"),
        ("x.py", "lr_config = None", "how long the run is"),
        ("x.py", "param_scheduler = []", "Set max_epochs or max_iters in train_cfg"),
        ("x.py", "param_schedular = []", "Is 'param_schedular' meant to be 'param_scheduler'"),
        ("x.py", "with read_base():\n  from .a import *", "line 1: .* read_base"),
        ("x.py", "_base_ = 'mmnothing::a.py'", "mmnothing, which is not installed"),
        (
            "x.py",
            "_base_ = 'a.py'\n\noptimizer = dict(momentun=0.8)",
            "x.py, line 3: .* Did you mean 'momentum'",
        ),
        (
            "x.yaml",
            "{lr_config: {policy: poly}, total_iters: 9, optimizer: {type: SGD, learning_rate: 1}}",
            "be 'lr'",
        ),
        (
            "x.yaml",
            "{lr_config: {policy: poly}, total_iters: 9, optimizer: {LR: 1}}",
            "Is 'LR' meant to be 'lr'",
        ),
        ("x.yaml", "{lr_config: {policy: poly}, total_iters: 9, optimiser: {lr: 1}}", "Is 'optimiser' meant"),
        ("x.yaml", "a: 1\nb:\xa02\nc: 3", "line 2: column 3 has a no-break space"),
        ("x.yaml", "a:\n\xa0\xa0b: 2", "line 2: column 1 has a no-break space"),
        ("x.toml", "a = 1\nb\xa0= 2", "line 2: column 2 has a no-break space"),
        ("x.toml", "a = \u201cstep\u201d", "left double quotation mark"),
        ("x.json", '{"a": 1, // one\n"b": 2}', "line 1: JSON has no comments"),
        ("x.json", '{"a": [1,]}', "no comma after the last item"),
        ("x.json", " ", "the file is empty"),
        ("x.toml", "", "it is empty"),
        ("x.txt", "", "must end in"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_configs_name_the_file_and_the_line(name, text, message):
    write("a.py", CONFIGS["a.py"])
    with pytest.raises(HooklineError, match=message):
        run(write(name, text), "--csv", "out.csv")
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("name", ["x.yaml", "x.json", "x.toml", "x.py"])
def test_size_and_nesting_limits(name):
    start = {"x.yaml": "a: ", "x.json": '{"a": '}.get(name, "a = ")
    with pytest.raises(HooklineError, match="nested"):
        load_config(write(name, start + "[" * 100_000))
    with pytest.raises(HooklineError, match="at most 1 MiB"):
        load_config(write(name, " " * 2**21))
