"""The snapshot store in the stack's S3 server."""

import random
import shutil
from pathlib import Path

import fsspec
import pytest

from loggers import Run, attach, read_run
from loggers.backends.store import StoreBackend
from loggers.errors import FormatError, HooklineError, RejectedError
from loggers.events import Checkpoint
from loggers.pull import pull_checkpoint
from loggers.record import read_runs
from loggers.store import Store, is_store
from loggers.store.gc import Retention, collect
from loggers.store.verify import verify
from tests.support.histories import curve, pulled, train
from tests.support.stores import (
    StoreRun,
    eight_writers_beside_gc,
    kill_mid_upload,
    read_content,
    write_content,
)

pytestmark = pytest.mark.stack
SEVERAL_PARTS = 40 << 20


@pytest.fixture
def s3(s3_store):
    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


def test_a_run_and_its_checkpoints_come_back(s3_store):
    large, folder = random.Random(0).randbytes(SEVERAL_PARTS), {"config.json": b"{}", "shards/empty": b""}
    assert not is_store(s3_store)
    with Run("work", [StoreBackend(store=s3_store, checkpoints="all")], name="in-s3") as run:
        for step in (1, 2):
            run.log({"loss": 1 / step}, step)
        run.log_checkpoint(write_content(Path("large.pth"), large), 1, best=True)
        run.log_checkpoint(write_content(Path("checkpoint-2"), folder), 2)
    store = Store(s3_store)
    assert [(each.name, each.status) for each in store.runs()] == [("in-s3", "finished")]
    assert read_run(store.mirror(run.id, "cache")).scalars("train/loss") == ([1, 2], [1, 0.5])
    assert read_content(pull_checkpoint("in-s3", "best.pth", which="best", store=s3_store).path) == large
    assert read_content(pull_checkpoint("work", "last").path) == folder
    assert verify(store).problems == []


def test_a_fork_and_an_attachment_need_nothing_but_the_bucket(s3_store):
    backends = [StoreBackend(store=s3_store, checkpoints="all")]
    with Run("stable", backends) as parent:
        train(parent, range(1, 11), 1)
    shutil.rmtree("stable")
    with Run("cool", backends, fork=f"store://stable:5?store={s3_store}") as fork:
        train(fork, range(6, 11), 2)
    shutil.rmtree("cool")
    with attach(f"store://stable?store={s3_store}") as side:
        side.log({"bleu": 0.3}, 5, mode="val")

    stable, cool = read_runs(s3_store)
    assert (curve(stable), curve(cool), cool.parent) == ([1] * 10, [1] * 5 + [2] * 5, (parent.id, 5))
    assert stable.scalars("val/bleu") == cool.scalars("val/bleu") == ([5], [0.3])
    weights = [pulled(f"store://{name}?store={s3_store}") for name in ("stable", "cool")]
    assert weights == ["1 at 10", "2 at 10"]
    assert verify(Store(s3_store)).problems == []


def test_damage_is_found_and_never_pulled(s3_store, s3):
    run = StoreRun(s3_store)
    lost, flipped = (run.checkpoint(step, b"weights %d" % step).sha256 for step in (1, 2))
    s3.rm_file(f"{s3_store}/blobs/{lost[:2]}/{lost}")
    s3.pipe_file(f"{s3_store}/blobs/{flipped[:2]}/{flipped}", b"weights 3")
    missing, damaged = verify(Store(s3_store)).problems
    assert ("is missing" in missing, "checksum" in damaged) == (True, True)
    with pytest.raises(FormatError, match="download is damaged"):
        pull_checkpoint("alpha", "out.pth", store=s3_store)
    assert not Path("out.pth").exists()


def test_an_upload_that_fails_publishes_nothing(s3_store, s3):
    Path("a.pth").write_bytes(bytes(SEVERAL_PARTS))
    with pytest.raises(RejectedError):
        StoreRun(s3_store).write(
            Checkpoint(name="a", step=1, file="a.pth", path="a", size=1, sha256="0" * 64)
        )
    assert s3.find(f"{s3_store}/blobs") == []


def test_a_kill_mid_upload_leaves_a_store_that_verifies(s3_store):
    kill_mid_upload(s3_store, SEVERAL_PARTS)


def test_eight_writers_beside_gc_lose_nothing(s3_store, tmp_path):
    eight_writers_beside_gc(s3_store, tmp_path, count=12)


def test_a_store_survives_a_restart_of_its_server(stack, s3_store):
    StoreRun(s3_store).checkpoint(1, b"weights")
    stack.stop("seaweedfs")
    stack.up("seaweedfs")
    stack.up("buckets")
    assert collect(Store(s3_store), Retention()).blobs == []
    assert read_content(pull_checkpoint("alpha", "out.pth", store=s3_store).path) == b"weights"


def test_a_wrong_key_is_refused_in_plain_words(s3_store, monkeypatch):
    StoreRun(s3_store)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
    with pytest.raises(HooklineError, match=r"cannot reach the store .* PermissionError"):
        Store(s3_store)
