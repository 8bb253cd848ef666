import numpy as np
import pytest

from loggers._util.jsonable import flatten, merge_configs, to_plain
from loggers._util.limits import MAX_DEPTH, MAX_TEXT, MAX_VALUES


def test_configs_merge_at_every_depth_and_stay_unchanged():
    first, second = (
        {"optim": {"lr": 0.1, "sub": {"a": 1}}, "gpus": [0]},
        {"optim": {"sub": {"b": 2}}, "gpus": 1},
    )
    assert merge_configs(first, second) == {"optim": {"lr": 0.1, "sub": {"a": 1, "b": 2}}, "gpus": 1}
    assert first["optim"]["sub"] == {"a": 1}


def test_sections_that_refer_to_each_other_are_each_written_once():
    config = {name: {"size": size} for size, name in enumerate("abcdefghijkl")}
    for section in config.values():
        section["peers"] = dict(config)
    problems = []
    plain = to_plain(config, problems)
    assert [section["size"] for section in plain.values()] == list(range(12))
    assert len(flatten(plain)) == 12 * 13
    assert problems[0] == ("a.peers.a", "<nested too deeply>")


def test_a_section_that_is_used_twice_is_written_out_twice():
    pipeline, problems = [{"type": "Flip"}], []
    config = {"pipeline": pipeline, "data": {"train": pipeline, "val": pipeline}}
    assert (to_plain(config, problems), problems) == (config, [])


def nested(levels, width):
    value = 1
    for _ in range(levels):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: nested(5000, 1), "nested too deeply"),
        (lambda: nested(MAX_DEPTH - 2, 2), "past the limit"),
        (lambda: range(MAX_VALUES + 1), "past the limit"),
        (lambda: "x" * (MAX_TEXT + 1), "longer than"),
        (lambda: np.zeros((200, 200)), "shape (200, 200)"),
    ],
)
def test_what_is_past_a_limit_is_named_and_its_neighbours_stay(make, note):
    problems = []
    plain = to_plain({"big": make(), "lr": 0.1}, problems)
    assert plain["lr"] == 0.1
    assert len(str(plain)) < 10 * MAX_VALUES
    assert problems[0][0].startswith("big")
    assert note in problems[0][1]


def test_keys_that_spell_alike_are_both_kept():
    assert to_plain({1: "number", "1": "text"}) == {"1": "number", "1_": "text"}
