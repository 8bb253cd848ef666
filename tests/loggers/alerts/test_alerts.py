"""What raises an alert and what does not, and where alerts go."""

import json
import math
import random

import pytest
from typer.testing import CliRunner

from hookline.cli import app
from loggers import ArgumentError, Run, StoreBackend, read_run, read_runs
from loggers.testing import MemoryBackend
from tests.support.loopback import wait_until


def falling(step):
    return 0.5 + 2 * math.exp(-step / 40) + random.Random(step).gauss(0, 0.02)


def alerts_of(tmp_path, values_at, steps=400):
    with Run(tmp_path, [], provenance=False) as run:
        for step in range(1, steps + 1):
            run.log(values_at(step), step)
    return [(alert.kind, alert.step) for alert in read_run(run.path).alerts]


@pytest.mark.parametrize("others", [0, 100], ids=["narrow", "wide"])
def test_a_lasting_break_is_one_alert_however_many_curves_show_it(tmp_path, others):
    def values_at(step):
        value = falling(step) if step < 22 else math.nan
        padding = {f"x{n}": 0.0 for n in range(others)}
        return padding | {"loss_cls": value, "loss_box": value, "grad_norm": value, "val/loss": value}

    assert alerts_of(tmp_path, values_at) == [("non-finite", 22)]


def test_passing_nans_give_one_alert_and_do_not_hide_a_lasting_one(tmp_path):
    def values_at(step):
        return {"loss": math.nan if step in (30, 60, 90) or step >= 200 else falling(step)}

    assert alerts_of(tmp_path, values_at) == [("non-finite", 30), ("non-finite", 200)]


@pytest.mark.parametrize(
    ("overflows", "expected"),
    [
        ([*range(1, 17), 200, 400], []),
        (range(150, 401), [("non-finite", 150)]),
        (range(395, 401), [("non-finite", 395)]),
        ([400], [("non-finite", 400)]),
    ],
    ids=["skipped steps", "for good", "near the end", "at the end"],
)
def test_a_gradient_norm_may_overflow_now_and_then(tmp_path, overflows, expected):
    def values_at(step):
        return {"loss": falling(step), "grad_norm": math.inf if step in overflows else 1.0}

    assert alerts_of(tmp_path, values_at) == expected


def test_a_spike_that_keeps_coming_is_reported_ever_more_seldom(tmp_path):
    found = alerts_of(tmp_path, lambda step: {"loss": falling(step) + 3 * (step % 200 == 0)}, steps=2000)
    assert found == [("spike", 200), ("spike", 400), ("spike", 1000)]


def test_small_spikes_do_not_hide_a_far_worse_one(tmp_path):
    jumps = {200: 1, 400: 1, 600: 100}
    found = alerts_of(tmp_path, lambda step: {"loss": falling(step) + jumps.get(step, 0)}, steps=700)
    assert found == [("spike", step) for step in jumps]


def test_one_hard_sample_is_no_spike_where_most_batches_have_no_loss(tmp_path):
    def values_at(step):
        return {"loss": 1.5 if step == 350 else 2 * 0.9**step + 0.1 * random.Random(step).random() ** 4}

    assert alerts_of(tmp_path, values_at) == []


@pytest.mark.parametrize(("jump", "expected"), [(1.0, []), (20.0, [("spike", 300)])])
def test_a_restart_may_undo_progress_but_not_blow_up(tmp_path, jump, expected):
    def values_at(step):
        return {"loss": falling(step) + jump * (step >= 300), "learning_rate": 1 - step % 300 / 301}

    assert alerts_of(tmp_path, values_at) == expected


def test_other_values_may_be_anything(tmp_path):
    others = {"best_loss": math.inf, "gloss": math.nan, "acc": math.nan}
    assert alerts_of(tmp_path, lambda step: others | {"loss_scale": 1e9 if step == 300 else 1.0}) == []


@pytest.mark.slow
def test_an_alert_comes_while_the_run_is_open(tmp_path):
    with Run(tmp_path, [tracker := MemoryBackend()], provenance=False) as run:
        run.log({"loss": math.nan}, 1)
        run.log({"loss": math.nan}, 2)
        wait_until(
            lambda: any(getattr(event, "kind", "") == "non-finite" for event in tracker.events), "the alert"
        )
        assert [alert.step for alert in read_run(run.path).alerts] == [1]


@pytest.mark.parametrize("place", ["work", "store"])
def test_listings_show_alerts_until_their_steps_are_trained_again(tmp_path, place):
    def attempt(steps, value, **options):
        store = StoreBackend(store=str(tmp_path / "store"))
        with Run(tmp_path / "work", [store], provenance=False, delivery="inline", **options) as run:
            for step in steps:
                run.log({"loss": value if step == 8 else 1.0}, step)
            run.close("interrupted")
        (listed,) = json.loads(CliRunner().invoke(app, ["runs", place, "--json"]).stdout)
        assert [each["step"] for each in listed["alerts"]] == [
            each.step for each in read_runs([place])[0].alerts
        ]
        return run, listed["alerts"]

    run, alerts = attempt(range(1, 11), math.inf)
    assert [(each["kind"], each["step"]) for each in alerts] == [("non-finite", 8)]
    assert "alert: train/loss is inf at step 8" in CliRunner().invoke(app, ["runs", place]).stdout
    assert attempt([10], 1.0, resume=run.state_dict(9))[1] == alerts
    assert attempt(range(6, 11), 1.0, resume=run.state_dict(5))[1] == []


@pytest.mark.parametrize(
    ("alerts", "cause"),
    [
        ({"stal": 1}, "no option 'stal'"),
        ({"stall": "soon"}, "number of seconds"),
        ({"webhook": "chat.invalid/hush"}, "must be an http"),
        ("http://chat.invalid/hush", "True, False or a dict"),
    ],
)
def test_bad_settings_are_refused_without_showing_the_url(tmp_path, alerts, cause):
    with pytest.raises(ArgumentError, match=cause) as caught:
        Run(tmp_path, alerts=alerts)
    assert "hush" not in str(caught.value)
