"""Starts the courier, passes on what it says, restarts it if it dies, and waits for it at the end."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from loggers._util import notices
from loggers.backends.base import Backend
from loggers.backends.registry import import_path, options_of
from loggers.courier.protocol import (
    JOB_SIGNALS,
    Assignment,
    Done,
    Job,
    Notice,
    Progress,
    Report,
    SystemSample,
)
from loggers.journal.folder import RunFolder

DEFAULT_TIMEOUT = 30.0
_BOOT = Path(__file__).with_name("boot.py")
_SILENCE_SECONDS = 60.0
"""Beyond the timeout. A courier that says nothing for so long is frozen."""
_MAX_RESTARTS_AFTER_END = 3
_BAR_DELAY_SECONDS = 1.0
_APPEND_TO_FILE = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW

# A DataLoader worker forked during a spawn would keep its pipes open, and the spawn would wait for that worker.
_spawning = threading.RLock()
os.register_at_fork(
    before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_spawning.release
)


def assignment_for(name: str, backend: Backend, through: int) -> Assignment:
    return Assignment(name, import_path(backend), options_of(backend), through)


class Supervisor:
    def __init__(
        self,
        folder: RunFolder,
        assignments: list[Assignment],
        attempt: int,
        timeout: float,
        system_interval: float | None = None,
        on_sample: Callable[[dict[str, float]], None] = lambda values: None,
    ) -> None:
        paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
        self._job = Job(str(folder.path), assignments, timeout, attempt, paths, system_interval)
        self._folder = folder
        self._on_sample = on_sample
        self._positions: dict[str, int] = {}
        self._heard_at = time.monotonic()
        self._ending = threading.Event()
        self._finished = threading.Event()
        self._stopped = False
        self._once = notices.Once()
        self._process: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._keep_running, name="hookline-supervisor", daemon=True).start()

    def _keep_running(self) -> None:
        # The courier inherits this thread's mask, which protects it until it has handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        restarts = restarts_after_end = 0
        while restarts_after_end <= _MAX_RESTARTS_AFTER_END:
            try:
                if self._run_once() or self._stopped:
                    break
                cause = f"see {self._folder.path / 'courier.log'}"
            except OSError as error:
                cause = notices.describe(error)
            self._once.warn("died", f"the courier stopped ({cause}). It is being restarted; nothing is lost.")
            restarts += 1
            restarts_after_end += self._ending.is_set()
            self._ending.wait(min(0.05 * 2 ** min(restarts, 10), 30.0))
        self._finished.set()

    def _run_once(self) -> bool:
        """True if the courier left on purpose."""
        with _spawning:
            if self._stopped:
                return True
            read_fd, write_fd = os.pipe()
            try:
                self._process = process = self._spawn(write_fd)
            except OSError:
                os.close(read_fd)
                raise
            finally:
                os.close(write_fd)
        try:
            with open(read_fd, "rb") as reports:
                return any(self._hear(msgspec.json.decode(line, type=Report)) for line in reports)
        finally:
            self._kill()
            process.wait()

    def _spawn(self, write_fd: int) -> subprocess.Popen[bytes]:
        # msgspec's JSON holds neither an infinite option nor a path that is not UTF-8.
        job = json.dumps(msgspec.to_builtins(self._job)).encode()
        log_fd = os.open(self._folder.path / "courier.log", _APPEND_TO_FILE, 0o666)
        with open(log_fd, "wb") as log:
            # A group of its own keeps the terminal's Ctrl-C away from it.
            process = subprocess.Popen(
                [sys.executable, "-P", str(_BOOT), str(write_fd)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[write_fd],
                process_group=0,
            )
        if process.stdin:
            with contextlib.suppress(BrokenPipeError), process.stdin:  # its death is seen on the other pipe
                process.stdin.write(job + b"\n")
        return process

    def _hear(self, report: Report) -> bool:
        self._heard_at = time.monotonic()
        match report:
            case Notice():
                (notices.warn if report.is_warning else notices.inform)(report.text)
            case Progress():
                self._positions = report.positions
            case SystemSample():
                self._on_sample(report.values)
        return isinstance(report, Done)

    def _kill(self) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it is already gone
                os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self, last_seq: int) -> bool:
        """Wait until the courier has left. False if the user would not wait; delivery then stops."""
        self._ending.set()
        self._heard_at = time.monotonic()
        try:
            if not self._finished.wait(_BAR_DELAY_SECONDS):
                with _progress_bars(last_seq) as show:
                    while not self._finished.wait(0.1) and not self._is_frozen():
                        show(self._positions)
        except KeyboardInterrupt:
            return False
        finally:
            with _spawning:
                self._stopped = True
                self._kill()
            self._finished.wait(5.0)
        return True

    def _is_frozen(self) -> bool:
        return time.monotonic() - self._heard_at > self._job.timeout + _SILENCE_SECONDS


@contextlib.contextmanager
def _progress_bars(total: int) -> Iterator[Callable[[Mapping[str, int]], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bars

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    is_visible = console.is_terminal or console.is_jupyter
    tasks: dict[str, TaskID] = {}
    # No refresh thread: this may run at exit, when Python 3.12 starts none.
    with Bars(*columns, console=console, auto_refresh=False, transient=True, disable=not is_visible) as bars:

        def show(positions: Mapping[str, int]) -> None:
            if positions and not tasks and not is_visible:
                notices.inform(f"delivering to {', '.join(positions)}")
            for name in positions.keys() - tasks.keys():
                tasks[name] = bars.add_task(f"delivering to {name}", total=total)
            for name, task in tasks.items():
                bars.update(task, completed=positions.get(name, total))
            bars.refresh()

        yield show
