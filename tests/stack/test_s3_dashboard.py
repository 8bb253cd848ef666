"""The dashboard on a store in the stack's S3 server."""

import contextlib
import io
import os
import random
import signal
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from playwright.sync_api import expect

from loggers import Run
from loggers.backends.store import StoreBackend
from tests.support.browser import chromium
from tests.support.dashboards import dashboard
from tests.support.pages import go_to, saved, traces, values
from tests.support.stores import StoreRun, write_content
from tests.support.written_runs import training, write_run

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 1280, "height": 768})


@contextlib.contextmanager
def frozen(process):
    """It still accepts connections, and answers none."""
    os.killpg(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGCONT)


def test_runs_media_and_checkpoints_come_from_the_bucket(page, s3_store):
    large = random.Random(0).randbytes(12 << 20)
    for name, peak in (("weaker", 0.7), ("stronger", 0.9)):
        with Run(name, [StoreBackend(store=s3_store, checkpoints="all")], name=name) as run:
            for step, score in enumerate((0.1, peak, 1 - peak), 1):
                run.log({"loss": peak / step}, step)
                run.log({"acc": score}, step, mode="val")
            for width in (5, 6):
                run.log_image("samples", np.zeros((4, width)), 3)
            run.log_checkpoint(write_content(Path(name, "best.pth"), large), 2, best=True, last=False)
            run.log_checkpoint(write_content(Path(name, "last"), {"shards/0": name.encode()}), 3)
    with dashboard(s3_store) as url:
        page.goto(f"{url}/?tab=runs&runs={run.id}&sort=-best:val/acc&column=val/acc")
        expect(page.locator("#runs tbody tr")).to_contain_text(["stronger0.10.9", "weaker0.30.7"])
        page.get_by_role("button", name="Charts").click()
        assert traces(page, "train/loss", 1)[0]["y"] == [0.9, 0.45, 0.3]
        go_to(page, 2)
        expect(values(page, "val/acc")).to_have_text("0.9")
        page.get_by_role("button", name="Media").click()
        for image, width in enumerate((5, 6)):
            expect(page.locator("#media img").nth(image)).to_have_js_property("naturalWidth", width)
        page.get_by_role("button", name="Snapshots").click()
        assert saved(page, page.get_by_role("link", name="best.pth")) == large
        folder = zipfile.ZipFile(io.BytesIO(saved(page, page.get_by_role("link", name="last"))))
        assert folder.read("shards/0") == b"stronger"


def test_a_damaged_blob_is_never_a_finished_download(page, s3_store):
    sha256 = StoreRun(s3_store).checkpoint(1, b"weights").sha256
    fsspec.filesystem("s3", skip_instance_cache=True).pipe_file(
        f"{s3_store}/blobs/{sha256[:2]}/{sha256}", b"weighty"
    )
    with dashboard(s3_store) as url:
        page.goto(f"{url}/?tab=snapshots")
        with page.expect_download() as download:
            page.get_by_role("link", name="iter_1.pth").click()
        assert download.value.failure()
        expect(page.locator("#snapshots")).to_contain_text("does not match its checksum")


def test_a_bucket_that_refuses_is_named_beside_the_other_runs(page, s3_store, monkeypatch):
    StoreRun(s3_store).losses([1])
    write_run("work", "local", training())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
    with dashboard(s3_store, "work") as url:
        page.goto(url)
        expect(page.get_by_role("alert")).to_contain_text(f"Cannot list {s3_store}")
        expect(page.get_by_role("alert")).to_contain_text("PermissionError")
        traces(page, "train/loss", 1)
        assert "not-the-key" not in page.content()


def test_a_bucket_that_hangs_holds_up_nothing_else_and_is_caught_up_with(page, stack, s3_store):
    stored = StoreRun(s3_store)
    stored.losses([1, 2])
    stored.checkpoint(2, b"weights")
    write_run("work", "local", training())
    with dashboard(s3_store, "work") as url:
        page.goto(f"{url}/?runs=run-a,local")
        traces(page, "train/loss", 2)
        with frozen(stack.processes["seaweedfs"]):
            page.get_by_role("button", name="Snapshots").click()
            expect(page.get_by_role("alert")).to_contain_text("slow to answer")
            expect(page.locator("#message")).to_contain_text("slow to answer")
            page.get_by_role("button", name="Charts").click()
            go_to(page, 2)
            expect(values(page, "train/loss").first).to_have_text("2")
            with dashboard(s3_store, "work") as second:
                page.goto(second)
                traces(page, "train/loss", 1)
        stored.losses([3])
        page.goto(f"{url}/?runs=run-a&at=3")
        expect(values(page, "train/loss")).to_have_text("3")
        expect(page.get_by_role("alert")).to_have_text("")
        page.get_by_role("button", name="Snapshots").click()
        assert saved(page, page.get_by_role("link", name="iter_2.pth")) == b"weights"
