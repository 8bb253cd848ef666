"""Every logging call and the optimizer hook, given generated values, names, steps and configs."""

import collections
import decimal
import enum
import fractions
import inspect
import itertools
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loggers import Run, read_run


def refuse(*_):
    raise RuntimeError("refused")


class Hostile:
    __repr__ = __str__ = __bool__ = __eq__ = __float__ = __index__ = __iter__ = __len__ = __getattr__ = refuse
    __hash__ = object.__hash__


class UnprintableError(Exception):
    __str__ = refuse


class Lazy(collections.UserDict):
    def __getitem__(self, key):
        raise UnprintableError


def holding_itself():
    row = {"x": 1.0}
    row["a"] = row["b"] = row
    return row


ODD = [
    Hostile,
    lambda: Lazy(a=1),
    holding_itself,
    lambda: 10**5000,
    lambda: "caf\udce9\x1b[2J\0",
    lambda: "n" * 5000,
    lambda: np.ma.masked,
    lambda: np.str_("train"),
    lambda: np.array([1, 2]),
    lambda: np.array([object()]),
    lambda: np.zeros((4, 4, 3)),
    lambda: torch.ones(2, requires_grad=True),
    lambda: torch.tensor(1j),
    lambda: torch.tensor(3),
    lambda: torch.ones((), device="meta"),
    lambda: torch.ones(1).to_sparse(),
    lambda: decimal.Decimal("sNaN"),
    lambda: fractions.Fraction(1, 3),
    lambda: enum.Enum("Stage", "FIT").FIT,
    lambda: types.SimpleNamespace(lr=0.1),
    lambda: iter([1]),
    lambda: Path("file"),
]
WORDS = ["loss", "train/loss", "val/acc", "learning_rate", "train", "val", "system", "password", "file", ""]
# Without "/" and ".", so that no generated path leads out of the test's folder.
names = st.sampled_from(WORDS) | st.text(st.characters(exclude_characters="/."), max_size=4)
leaves = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), names, st.sampled_from(ODD).map(lambda make: make())
)
keys = names | st.integers() | st.none() | st.builds(Hostile)
anything = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=4
)
SENSIBLE = {
    "values": st.dictionaries(keys, anything, max_size=4),
    "config": st.dictionaries(keys, anything, max_size=4),
    "names": st.lists(names, max_size=2),
    "name": names,
    "path": st.just("file"),
}
CALLS = [name for name in dir(Run) if name.startswith("log")]


def arguments_of(call):
    parameters = list(inspect.signature(getattr(Run, call)).parameters.values())[1:]
    strategies = {each: SENSIBLE.get(each.name, leaves) | anything for each in parameters}
    return st.fixed_dictionaries(
        {each.name: strategy for each, strategy in strategies.items() if each.default is each.empty},
        optional={
            each.name: strategy for each, strategy in strategies.items() if each.default is not each.empty
        },
    )


calls = st.sampled_from(CALLS).flatmap(lambda call: st.tuples(st.just(call), arguments_of(call)))
GROUP_KEYS = ["lr", "momentum", "betas", "name", "d", "k", "scheduled_lr", "relative_step", "initial_lr"]
groups = st.lists(st.dictionaries(st.sampled_from(GROUP_KEYS), anything, max_size=4), max_size=2)


class Optimizer:
    def __init__(self):
        self.param_groups = []

    def step(self):
        pass


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60)
@given(st.lists(st.tuples(calls, groups), min_size=4, max_size=8))
def test_no_call_raises_and_the_run_stays_whole(steps):
    Path("file").touch()
    optimizer = Optimizer()
    with Run(tempfile.mkdtemp(dir="."), ["text"], provenance=False) as run:
        run.watch(optimizer)
        for number, ((call, arguments), optimizer.param_groups) in enumerate(steps):
            run.log({"witness": 1.0}, 2 * number)
            optimizer.step()
            getattr(run, call)(**arguments)
            run.log({"witness": 1.0}, 2 * number + 1)
    record = read_run(run.path)
    assert (record.status, record.problems) == ("finished", [])
    assert record.scalars("train/witness")[0] == list(range(2 * len(steps)))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.dictionaries(
                st.sampled_from(["a", "b", "train/a", "val/a"]), st.sampled_from([float, int, Hostile])
            ),
            st.integers(0, 6),
        ),
        max_size=12,
    )
)
def test_every_value_is_either_kept_or_counted(rows):
    serial = itertools.count()  # all values differ, since the same one again would lose nothing
    with Run(tempfile.mkdtemp(dir="."), [], provenance=False) as run:
        for kinds, step in rows:
            run.log(
                {name: kind() if kind is Hostile else kind(next(serial)) for name, kind in kinds.items()},
                step,
            )
    record = read_run(run.path)
    kept = sum(len(record.points(tag)[0]) for tag in record.keys())
    assert kept + sum(each.count for each in record.dropped) == sum(len(kinds) for kinds, _ in rows)
