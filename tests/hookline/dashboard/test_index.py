import math
import os
import shutil
import time

import pandas as pd
import pytest

from hookline.dashboard.background import Quiet
from hookline.dashboard.cache import Cache
from hookline.dashboard.library import Library
from hookline.dashboard.summaries import Summarizer
from loggers.events import End
from loggers.record import read_run, scan
from tests.support.loopback import wait_until
from tests.support.written_runs import open_run, row, training, write_run


@pytest.fixture
def decoded(monkeypatch):
    """Counts the events that are parsed from journals."""
    counts, read_chunks = [], scan.read_chunks

    def counting(*arguments):
        for chunk in read_chunks(*arguments):
            counts.append(len(chunk.events))
            yield chunk

    monkeypatch.setattr(scan, "read_chunks", counting)
    return counts


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def new_library():
    library = Library(["work"])
    library.refresh()
    return library


def summary_of(library, patience=60):
    summarizer = Summarizer(library, Quiet())
    if patience:
        summarizer.catch_up(patience)
    return summarizer.of(library.find("r"))


def assert_same(record, folder):
    fresh = read_run(folder.path)
    pd.testing.assert_frame_equal(pd.DataFrame(record.tidy()), pd.DataFrame(fresh.tidy()), check_exact=True)
    assert (record.config, record.plan, record.status) == (fresh.config, fresh.plan, fresh.status)


def test_a_new_server_parses_only_what_was_added_since_the_last(decoded):
    writer = open_run("work", "r")
    for event in training(last=2000, total=2000):
        writer.append(event)
    assert summary_of(new_library()).trial.status == "running"
    writer.append(row(2001, loss=math.nan))
    writer.close(End(status="failed"))
    decoded.clear()
    library = new_library()
    trial = summary_of(library).trial
    assert sum(decoded) == 2
    assert (trial.status, trial.step, trial.results["val/accuracy"].highest) == ("failed", 2001, 0.9)
    assert math.isnan(trial.results["train/loss"].last) and trial.results["train/loss"].lowest < 0.2
    assert_same(library.record("r"), writer.folder)


def test_the_table_of_a_finished_run_needs_no_parsing(decoded):
    write_run("work", "r", training())
    first = summary_of(new_library())
    decoded.clear()
    assert summary_of(new_library()) == first and first.trial.results
    assert decoded == []


def test_a_run_is_listed_before_it_has_been_read():
    write_run("work", "r", training(), name="slow")
    early = summary_of(new_library(), patience=0)
    assert (early.trial.name, early.trial.status, early.revision) == ("slow", "finished", "")


@pytest.mark.parametrize(
    "harm", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]]
)
def test_a_damaged_cache_is_rebuilt(tmp_path, harm):
    folder = write_run("work", "r", training(last=2000, total=2000))
    summary = summary_of(new_library())
    files = list((tmp_path / "cache").glob("hookline/*/*"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(harm(file.read_bytes()))
    assert summary_of(new_library()) == summary
    assert_same(new_library().record("r"), folder)


def test_another_journal_at_the_same_path_is_read_afresh():
    folder, library = write_run("work", "r", training(last=2000, total=2000)), new_library()
    library.record("r")
    shutil.rmtree(folder.path)
    write_run("work", "r", training(last=2500, total=2500, base=0.3))
    wait_until(lambda: library.refresh() or library.find("r").run.step == 2500, "the new listing")
    assert_same(library.record("r"), folder)


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "cache").touch()
    write_run("work", "r", training(last=2000, total=2000))
    assert summary_of(new_library()).trial.step == 2000
    assert caplog.text.count("XDG_CACHE_HOME") == 1


def test_files_unused_for_a_month_are_pruned(tmp_path):
    cache = Cache(tmp_path)
    cache.folder.mkdir()
    for name, days in (("old", 31), ("recent", 29)):
        (cache.folder / name).touch()
        os.utime(cache.folder / name, (time.time() - days * 86_400,) * 2)
    cache.prune()
    assert os.listdir(cache.folder) == ["recent"]
