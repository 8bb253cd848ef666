"""Processes that fill the cache on the spare cores, from the far end of the journals that a request is reading.

Nothing waits for them or depends on them: the server takes a scan from the cache if it is there, and else makes it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from hookline.dashboard.cache import Cache
from loggers.record.scan import scan_file

_WORTH_A_PROCESS_BYTES = 32 << 20
_MAX_PROCESSES = 7


@contextlib.contextmanager
def scanning_ahead(cache: Cache, journals: Sequence[Path]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """`journals` are in the order in which the caller reads them, so the first is left to it."""
    later, processes = journals[:0:-1], []
    try:
        with contextlib.suppress(OSError):  # the caller reads whatever no process does
            worth = sum(journal.stat().st_size for journal in later) // _WORTH_A_PROCESS_BYTES
            count = min(worth, len(later), _cores() - 1, _MAX_PROCESSES)
            for number in range(count):
                processes.append(_start(cache, later[number::count]))
        yield processes
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _start(cache: Cache, journals: Sequence[Path]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, cache.folder.parent, *journals],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        process_group=0,  # Ctrl-C is for the server
    )


def _scan(home: str, *journals: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a half-written file is removed
    cache = Cache(Path(home))
    for journal in map(Path, journals):
        with contextlib.suppress(OSError):  # the server meets the same error, and reports it
            if not cache.has_scan(journal):
                cache.save_scan(scan_file(journal))


if __name__ == "__main__":
    _scan(*sys.argv[1:])
