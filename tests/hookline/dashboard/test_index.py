import math
import os
import shutil
import time

import pandas as pd
import pytest

from hookline.dashboard import scanners
from hookline.dashboard.cache import Cache
from hookline.dashboard.index import Index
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


def new_index(tmp_path):
    return Index(Cache(tmp_path / "cache"))


def assert_same(record, folder):
    fresh = read_run(folder.path)
    pd.testing.assert_frame_equal(pd.DataFrame(record.tidy()), pd.DataFrame(fresh.tidy()), check_exact=True)
    assert (record.config, record.plan, record.status) == (fresh.config, fresh.plan, fresh.status)


def test_a_new_server_parses_only_what_was_added_since_the_last(tmp_path, decoded):
    writer = open_run(tmp_path, "r")
    for event in training(last=2000, total=2000):
        writer.append(event)
    assert new_index(tmp_path).summary(writer.folder, math.inf).status == "running"
    writer.append(row(2001, loss=math.nan))
    writer.close(End(status="failed"))
    decoded.clear()
    index = new_index(tmp_path)
    summary = index.summary(writer.folder, math.inf)
    assert sum(decoded) == 2
    assert (summary.status, summary.step, summary.best["val/accuracy"]) == ("failed", 2001, 0.9)
    assert math.isnan(summary.last["train/loss"]) and summary.best["train/loss"] < 0.2
    assert_same(index.record(writer.folder), writer.folder)


def test_the_table_of_a_finished_run_needs_no_parsing(tmp_path, decoded):
    folder = write_run(tmp_path, "r", training())
    first = new_index(tmp_path).summary(folder, math.inf)
    decoded.clear()
    assert new_index(tmp_path).summary(folder, deadline=0) == first
    assert decoded == []


def test_a_run_is_listed_before_it_has_been_read(tmp_path):
    folder, index = write_run(tmp_path, "r", training(), name="slow"), new_index(tmp_path)
    early = index.summary(folder, deadline=0)
    assert (early.name, early.status, early.indexed, early.step) == ("slow", "finished", False, None)
    assert index.summary(folder, math.inf).step == 200


@pytest.mark.parametrize(
    "harm", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]]
)
def test_a_damaged_cache_is_rebuilt(tmp_path, harm):
    folder = write_run(tmp_path, "r", training(last=2000, total=2000))
    summary = new_index(tmp_path).summary(folder, math.inf)
    files = list((tmp_path / "cache").glob("*/*"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(harm(file.read_bytes()))
    assert new_index(tmp_path).summary(folder, math.inf) == summary
    assert_same(new_index(tmp_path).record(folder), folder)


def test_another_journal_at_the_same_path_is_read_afresh(tmp_path):
    folder, index = write_run(tmp_path, "r", training(last=2000, total=2000)), new_index(tmp_path)
    index.record(folder)
    shutil.rmtree(folder.path)
    write_run(tmp_path, "r", training(last=2500, total=2500, base=0.3))
    assert_same(index.record(folder), folder)


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "cache").touch()
    folder = write_run(tmp_path, "r", training(last=2000, total=2000))
    assert new_index(tmp_path).summary(folder, math.inf).step == 2000
    assert caplog.text.count("XDG_CACHE_HOME") == 1


def test_files_unused_for_a_month_are_pruned(tmp_path):
    cache = Cache(tmp_path)
    cache.folder.mkdir()
    for name, days in (("old", 31), ("recent", 29)):
        (cache.folder / name).touch()
        os.utime(cache.folder / name, (time.time() - days * 86_400,) * 2)
    cache.prune()
    assert os.listdir(cache.folder) == ["recent"]


@pytest.fixture
def spare_cores(monkeypatch):
    monkeypatch.setattr(scanners, "_WORTH_A_PROCESS_BYTES", 1)
    monkeypatch.setattr(scanners, "_cores", lambda: 3)


def test_spare_cores_parse_the_runs_that_a_request_reaches_later(tmp_path, decoded, spare_cores):
    first, *later = [write_run(tmp_path, name, training(last=40 + len(name))) for name in ("a", "bb", "ccc")]
    cache = Cache(tmp_path / "cache")
    index = Index(cache)
    with index.reading([first, *later]):
        wait_until(lambda: all(cache.has_scan(folder.journal(1)) for folder in later), "the scans")
        records = [index.record(folder) for folder in later]
    assert sum(decoded) == 0 and not cache.has_scan(first.journal(1))
    for record, folder in zip(records, later, strict=True):
        assert_same(record, folder)


def test_no_scanner_outlives_its_request_and_short_runs_get_none(tmp_path, request):
    journals = [write_run(tmp_path, name, training()).journal(1) for name in "abc"]
    with scanners.scanning_ahead(Cache(tmp_path / "cache"), journals) as processes:
        assert processes == []
    request.getfixturevalue("spare_cores")
    with scanners.scanning_ahead(Cache(tmp_path / "cache"), journals) as processes:
        assert len(processes) == 2
    assert None not in [process.returncode for process in processes]
