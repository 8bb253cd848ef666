"""The courier process. It outlives a killed trainer, and leaves once it is done or has stopped advancing."""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from loggers._util.jsonable import clean
from loggers._util.notices import describe
from loggers._util.secrets import redact_text
from loggers.courier.protocol import JOB_SIGNALS, Done, Job, Notice, Progress, Report, Reporter
from loggers.courier.system import sample_forever
from loggers.courier.worker import Worker
from loggers.delivery.cleanup import StagingCleaner
from loggers.journal.folder import RunFolder
from loggers.journal.reader import is_live

_SWEEP_SECONDS = 1.0


class _Log(io.TextIOWrapper):
    """Standard error, which is `courier.log`, for what SDKs print: without secrets, and never failing."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):  # a full disk is reported by the trainer
            os.write(2, redact_text(text).encode(errors="replace"))
        return len(text)


def main(report_fd: int) -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)  # the supervisor started us with them blocked
    job = msgspec.convert(json.loads(sys.stdin.buffer.readline()), Job)
    sys.path += [path for path in job.import_paths if path not in sys.path]
    sys.stdout = sys.stderr = _Log(sys.stderr.buffer)
    os.set_inheritable(report_fd, False)
    os.set_blocking(report_fd, False)
    folder = RunFolder(Path(job.folder))
    if is_live(folder, job.attempt):
        _yield_to_training()

    def report(message: Report) -> None:
        if isinstance(message, Notice):
            message.text = redact_text(clean(message.text))[:900]  # short enough for one atomic write
            print(time.strftime("%F %T"), message.text)
        with contextlib.suppress(OSError):  # the trainer is gone, and the log has the notice
            os.write(report_fd, msgspec.json.encode(message) + b"\n")

    try:
        _serve(job, folder, report)
    except Exception as error:
        report(Notice(f"the courier failed: {describe(error)}"))
    else:
        report(Done())
    # Ends us and the SDKs' helper processes, without waiting for threads that are stuck in a request.
    os.killpg(os.getpid(), signal.SIGKILL)


def _yield_to_training() -> None:
    """Not by `nice`, which cannot be undone: on a busy machine it starves the courier while `close` waits."""
    os.environ.setdefault("GOMAXPROCS", "1")  # W&B's helper would spread over the trainer's cores
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # some sandboxes forbid it, and it is only a hint
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # waking never preempts


def _serve(job: Job, folder: RunFolder, report: Reporter) -> None:
    ended = threading.Event()
    workers = [Worker(folder, assignment, ended, report) for assignment in job.assignments]
    for worker in workers:
        worker.start()
    if job.system_interval:
        arguments = (job.system_interval, ended, report)
        threading.Thread(target=sample_forever, args=arguments, daemon=True).start()
    cleaner = StagingCleaner(folder, lambda message: report(Notice(message)))

    def sweep_until_the_end() -> None:
        while not ended.wait(_SWEEP_SECONDS):
            cleaner.sweep()

    sweeper = threading.Thread(target=sweep_until_the_end, daemon=True)
    sweeper.start()
    while is_live(folder, job.attempt):
        time.sleep(0.1)
    ended.set()
    ended_at = time.monotonic()

    def beat() -> None:
        report(Progress({worker.name: worker.position for worker in workers if worker.is_alive()}))
        time.sleep(0.05)

    while any(worker.is_alive() and worker.stalled_for(ended_at) < job.timeout for worker in workers):
        beat()
    last_sweep = threading.Thread(target=cleaner.sweep, daemon=True)
    last_sweep.start()
    last_sweep.join(0.05)
    while last_sweep.is_alive():
        beat()
