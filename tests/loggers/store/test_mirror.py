import contextlib
import math
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loggers.events import Config, Histogram, Image, Resume, Scalars, Text
from loggers.record import read_run
from loggers.store import Store, writer
from loggers.store.files import FolderFiles
from tests.support.stores import StoreRun


def mirrored():
    return read_run(Store("store").mirror("run-a", "cache"))


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 300)


def test_a_mirror_reads_like_a_local_run():
    Path("picture.png").write_bytes(b"pixels")
    run = StoreRun("store", tags={"team": "vision"})
    run.write(
        Config(values={"lr": 0.1}),
        Text(name="note", mode="val", step=1, text="hello"),
        Histogram(name="w", mode="train", step=1, edges=[0, 1], counts=[2], sum=1, sum_squares=1),
        Image(name="sample", mode="val", step=1, file="picture.png", width=1, height=1),
    )
    run.losses([1, 2], value=lambda step: [0.1 + 0.2, math.inf][step - 1])
    run.checkpoint(2, b"weights")
    run.backend.close("interrupted")
    record = mirrored()
    assert (record.id, record.name, record.status) == ("run-a", "alpha", "interrupted")
    assert (record.config, record.tags) == ({"lr": 0.1}, {"team": "vision"})
    assert record.scalars("train/loss") == ([1, 2], [0.1 + 0.2, math.inf])
    assert [checkpoint.step for checkpoint in record.checkpoints] == [2]
    text, histogram, image = record.media
    assert (text.text, histogram.counts) == ("hello", [2])
    assert (record.path / image.file).read_bytes() == b"pixels"


def test_only_what_is_new_is_fetched(small_segments, mocker):
    run = StoreRun("store")
    for step in range(1, 31):
        run.losses([step])
    mirrored()
    read = mocker.spy(FolderFiles, "read")

    def segments_read():
        return sum(call.args[1].startswith("records/") for call in read.call_args_list)

    mirrored()
    assert segments_read() == 0
    run.losses([31])
    assert mirrored().scalars("train/loss")[0] == list(range(1, 32))
    assert 1 <= segments_read() <= 2
    assert 5 < len(list(Path("store/records").rglob("*.jsonl"))) < 15


@pytest.mark.slow
def test_events_given_again_in_other_batches_are_stored_once(small_segments):
    @given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 6)), min_size=1, max_size=8))
    def check(batches):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            run, end = StoreRun(f"{folder}/store"), 0
            rows = run.number(*(Scalars(mode="train", step=step, values={"x": step}) for step in range(50)))
            for back, size in batches:
                start = max(0, end - back)
                if back:
                    run.reopen()
                run.backend.write(rows[start : start + size])
                end = max(end, start + size)
                path = Store(run.url).mirror("run-a", folder)
            assert (path / "attempt-001.jsonl").read_text().count('"scalars"') == end
            assert Store(run.url).run("run-a").last_values == {"train/x": end - 1}

    check()


def test_a_write_that_was_stored_though_it_failed_is_not_doubled(mocker):
    run = StoreRun("store")
    rows = run.number(*(Scalars(mode="train", step=step, values={"x": 0}) for step in range(4)))
    write = FolderFiles.write

    def lose_the_reply(*arguments):
        write(*arguments)
        raise TimeoutError

    mocker.patch.object(FolderFiles, "write", lose_the_reply)
    with pytest.raises(TimeoutError):
        run.backend.write(rows[:3])
    mocker.stopall()
    run.backend.write(rows)
    assert (mirrored().path / "attempt-001.jsonl").read_text().count('"scalars"') == 4
    assert Store("store").run("run-a").last_step == 3


@pytest.mark.parametrize("writes", range(3))
def test_a_node_lost_inside_its_first_batch_leaves_no_points_in_the_next_resume(writes, mocker):
    StoreRun("store").losses(range(1, 6), value=lambda step: 1)
    lost, write, budget = StoreRun("store", attempt=2), FolderFiles.write, iter(range(writes))

    def write_until_lost(*arguments):
        if next(budget, None) is None:
            raise SystemExit
        write(*arguments)

    mocker.patch.object(FolderFiles, "write", write_until_lost)
    with contextlib.suppress(SystemExit):
        lost.write(Resume(step=5, parent=1), Scalars(mode="train", step=8, values={"loss": 2}))
    mocker.stopall()
    elsewhere = StoreRun("store", attempt=2)
    elsewhere.write(Resume(step=4, parent=1))
    elsewhere.losses([5, 6], value=lambda step: 3)
    assert mirrored().scalars("train/loss")[1] == [1, 1, 1, 1, 3, 3]


def test_two_machines_that_resume_one_checkpoint_share_an_attempt_number():
    StoreRun("store").losses(range(1, 6), value=lambda step: 1)
    abandoned = StoreRun("store", attempt=2)
    abandoned.write(Resume(step=4, parent=1))
    abandoned.losses(range(5, 10), value=lambda step: 2)
    mirrored()
    elsewhere = StoreRun("store", attempt=2)
    elsewhere.write(Resume(step=4, parent=1))
    elsewhere.losses(range(5, 8), value=lambda step: 3)
    third = StoreRun("store", attempt=3)
    third.write(Resume(step=6, parent=2))
    third.losses([7], value=lambda step: 4)
    assert mirrored().scalars("train/loss") == (list(range(1, 8)), [1, 1, 1, 1, 3, 3, 4])
    assert Store("store").run("run-a").last_values == {"train/loss": 4}


def test_an_early_attempt_that_is_synced_late_takes_its_place():
    early = StoreRun("store")
    shutil.rmtree("store")
    late = StoreRun("store", attempt=2)
    late.write(Resume(step=2, parent=1))
    late.losses([3], value=lambda step: -1)
    late.backend.close("finished")
    assert mirrored().scalars("train/loss") == ([3], [-1])
    early.reopen()
    early.losses([1, 2, 3, 4])
    early.backend.close("killed")
    assert mirrored().scalars("train/loss") == ([1, 2, 3], [1, 2, -1])
    assert Store("store").run("run-a").status == "finished"


def test_an_attempt_delivered_again_from_a_fresh_cursor_shows_once():
    run = StoreRun("store")
    run.losses([1, 2])
    mirrored()
    run.context.state.clear()
    run.seq = iter(range(1, 9))
    run.reopen()
    run.losses([1, 2, 3])
    assert [path.read_text().count('"scalars"') for path in mirrored().path.glob("*.jsonl")] == [3]


def test_an_interrupted_update_is_not_doubled():
    run = StoreRun("store")
    run.losses([1])
    state = mirrored().path / ".mirror.json"
    before = state.read_bytes()
    run.losses([2])
    mirrored()
    state.write_bytes(before)
    assert (mirrored().path / "attempt-001.jsonl").read_text().count('"scalars"') == 2


def test_a_damaged_line_and_an_image_that_leads_elsewhere_are_left_out(caplog):
    StoreRun("store").losses([1])
    (segment,) = Path("store/records").rglob("*.jsonl")
    image = '{"event":"image","name":"x","mode":"val","step":1,"file":"../../x.png","width":1,"height":1}'
    segment.write_text(f"garbage\n{image}\n{segment.read_text()}")
    record = mirrored()
    assert (record.scalars("train/loss"), record.media) == (([1], [1]), [])
    assert "is damaged" in caplog.text
    assert "not the name of a stored image" in caplog.text
