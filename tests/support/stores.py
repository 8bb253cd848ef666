"""Fills a snapshot store through its backend, and the trials that a folder and a bucket must both pass."""

import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loggers._util.digest import digest_path
from loggers.backends.base import Context
from loggers.backends.store import StoreBackend
from loggers.events import Checkpoint, Scalars
from loggers.store import Store, blobs
from loggers.store.gc import Retention, collect
from loggers.store.verify import verify

ROOT = Path(__file__).parents[2]
_clock = itertools.count(1_700_000_000)


class StoreRun:
    """One attempt, fed as the courier would feed it."""

    def __init__(self, url, run_id="run-a", name="alpha", attempt=1, tags=None):
        self.url = str(url)
        nowhere = Path("no-such-run")
        self.context = Context(run_id, name, next(_clock), attempt, nowhere, nowhere, tags or {})
        self.seq = itertools.count(1)
        self.reopen()

    def reopen(self):
        self.backend = StoreBackend(store=self.url)
        self.backend.open(self.context)

    def number(self, *events):
        for event in events:
            event.seq, event.time = next(self.seq), next(_clock)
        return list(events)

    def write(self, *events):
        self.backend.write(self.number(*events))

    def losses(self, steps, value=float):
        self.write(*(Scalars(mode="train", step=step, values={"loss": value(step)}) for step in steps))

    def checkpoint(self, step, content, tags=("last",), name=None, **fields):
        """`content` is bytes for a file, or a dict of them for a folder."""
        with tempfile.TemporaryDirectory() as folder:
            path = write_content(Path(folder, "staged"), content)
            event = Checkpoint(
                name=name or f"iter_{step}.pth",
                step=step,
                file=str(path),
                path="elsewhere",
                size=0,
                tags=list(tags),
                sha256=digest_path(path),
                **fields,
            )
            self.write(event)
        return event


def write_content(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        for name, data in content.items():
            write_content(path / name, data)
    else:
        path.write_bytes(content)
    return path


def read_content(path):
    if path.is_file():
        return path.read_bytes()
    return {
        file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()
    }


def blob_file(root, sha256):
    return Path(root, "blobs", sha256[:2], sha256)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _spawn(function, *arguments):
    code = f"from tests.support.stores import {function.__name__} as main; main(*{arguments!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **pipes)


def _write_and_read_back(url, index, count):
    run, store = StoreRun(url, f"run-{index}", f"writer {index}"), Store(url)
    choices = random.Random(index)
    print("ready", flush=True)
    sys.stdin.readline()
    for step in range(1, count + 1):
        # Few contents, so that one writer's new checkpoint is often the very blob that gc is about to remove.
        content = bytes([choices.randrange(16)]) * 20_000
        run.losses([step])
        with store.open_blob(run.checkpoint(step, content).sha256) as blob:
            assert blob.read() == content
    run.backend.close("finished")


def eight_writers_beside_gc(url, cache, count):
    writers = [_spawn(_write_and_read_back, str(url), index, count) for index in range(8)]
    try:
        for writer in writers:
            assert writer.stdout.readline() == "ready\n"
        for writer in writers:
            writer.stdin.close()
        store, removed = Store(url), 0
        while any(writer.poll() is None for writer in writers):
            removed += len(collect(store, Retention(last=1)).blobs)
            assert verify(store).problems == []
    finally:
        for writer in writers:
            writer.kill()
    assert [writer.wait() for writer in writers] == [0] * 8
    assert removed + len(collect(store, Retention(last=1)).blobs) > 0
    assert verify(store).problems == []
    assert [(run.status, run.last_step) for run in store.runs()] == [("finished", count)] * 8
    for run in store.runs():
        assert [snapshot.step for snapshot in store.snapshots(run.id)] == [count]
        journal = (store.mirror(run.id, cache) / "attempt-001.jsonl").read_text()
        assert journal.count('"event":"scalars"') == count


def _stall_mid_upload(url, size):
    run = StoreRun(url)
    run.checkpoint(1, b"whole")
    chunks = blobs.chunks

    def stalling(file, on_chunk):
        for chunk in chunks(file, on_chunk):
            if file.tell() > size * 0.9:
                print("stalled", flush=True)
                time.sleep(300)
            yield chunk

    blobs.chunks = stalling
    run.checkpoint(2, bytes(size))


def kill_mid_upload(url, size):
    writer = _spawn(_stall_mid_upload, str(url), size)
    try:
        assert writer.stdout.readline() == "stalled\n"
    finally:
        writer.kill()
    assert writer.wait() == -signal.SIGKILL
    store = Store(url)
    assert verify(store).problems == []
    assert [(snapshot.step, snapshot.tags) for snapshot in store.snapshots("run-a")] == [(1, ["last"])]
    assert len(store.files.list("blobs")) == 1
