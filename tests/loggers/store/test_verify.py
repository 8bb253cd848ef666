from pathlib import Path

import pytest

from loggers.events import Image
from loggers.store import Store, writer
from loggers.store.verify import verify
from tests.support.stores import StoreRun, flip_a_byte


@pytest.fixture(autouse=True)
def filled_store(private_folder_and_environment, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1)
    Path("picture.png").write_bytes(b"pixels")
    run = StoreRun("store")
    run.losses([1])
    run.write(Image(name="sample", mode="val", step=1, file="picture.png", width=1, height=1))
    run.checkpoint(1, b"weights")
    run.checkpoint(2, {"weights": b"weights"}, name="folder")


def truncate(path):
    path.write_bytes(path.read_bytes()[:-5])


def rename_a_member(path):
    path.write_text(path.read_text().replace('"weights"', '"weighty"'))


def test_a_sound_store():
    verdict = verify(Store("store"))
    assert (verdict.runs, verdict.snapshots, verdict.blobs, verdict.size, verdict.problems) == (
        1,
        2,
        1,
        7,
        [],
    )


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("blobs/*/*", flip_a_byte, "checksum; it belongs to 'iter_1.pth' (run run-a, step 1), 'folder'"),
        ("blobs/*/*", Path.unlink, "is missing; it belongs to 'iter_1.pth'"),
        ("media/*/*", flip_a_byte, "png does not match its checksum"),
        ("snapshots/*/*1-*", truncate, "is damaged"),
        ("snapshots/*/*2-*", rename_a_member, "is damaged"),
        ("attempts/*/*", truncate, "is damaged"),
        ("records/*/*/*0.jsonl", truncate, "00000000.jsonl is damaged"),
        ("records/*/*/*0.jsonl", Path.unlink, "00000000.jsonl is missing"),
        ("records/*/*/*3.jsonl", Path.unlink, "ends at record 3, and 4 were written"),
    ],
)
def test_damage_is_named(pattern, damage, message):
    (path,) = Path("store").glob(pattern)
    damage(path)
    (problem,) = verify(Store("store")).problems
    assert message in problem
