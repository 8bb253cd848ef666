"""Ending a run between two steps, on all ranks at once."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from runner.dist import get_dist_info, host_group


class Stop(IntEnum):
    NO = 0
    REQUESTED = 1
    SIGTERM = 2


class StopVote:
    """What this process wishes, and what all ranks have agreed on."""

    def __init__(self) -> None:
        self.wish = Stop.NO
        self.agreed = Stop.NO
        self.urgent = False
        """Set on all ranks when the next `poll` must not lag."""
        self._group: dist.ProcessGroup | None = None
        self._ballot = torch.zeros(1, dtype=torch.int32)
        self._counting: Any = None

    def request(self, stop: Stop) -> None:
        self.wish = max(self.wish, stop)

    def poll(self) -> bool:
        """Whether to stop now. Ranks read the vote of the step before, so that nobody waits for it."""
        if self._group is None:
            self.agreed = self.wish
        elif not self.agreed:
            self._read_vote()
            if not self.agreed:
                self._ballot[0] = int(self.wish)
                self._counting = dist.all_reduce(self._ballot, dist.ReduceOp.MAX, self._group, async_op=True)
                if self.urgent:
                    self._read_vote()
            self.urgent = False
        return self.agreed is not Stop.NO

    def _read_vote(self) -> None:
        if self._counting is not None:
            self._counting.wait()
            self._counting = None
            self.agreed = Stop(int(self._ballot))

    def finish(self) -> None:
        """Collective: leave no vote in flight."""
        if self._group is not None:
            self._read_vote()
            dist.destroy_process_group(self._group)
            self._group = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Turn SIGTERM into a wish to stop. A handler that the user had installed is still called."""
        self.wish = self.agreed = Stop.NO
        self._counting = None
        self._group = host_group() if get_dist_info()[1] > 1 else None
        previous = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or previous in (None, signal.SIG_IGN):
            yield
            return
        owner = os.getpid()

        def on_sigterm(number: int, frame: Any) -> None:
            if os.getpid() != owner:  # A forked child, such as a pool's worker, inherited this handler.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            self.request(Stop.SIGTERM)
            if callable(previous):
                previous(number, frame)

        signal.signal(signal.SIGTERM, on_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)


def _obey_parent_only() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


@dataclass(frozen=True)
class _ShieldedWorkerInit:
    users_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_obey_parent_only, daemon=True).start()
        if self.users_init is not None:
            self.users_init(worker_id)


@contextmanager
def shielded_workers(loader: object) -> Iterator[None]:
    """Workers started inside take SIGTERM from the trainer alone.

    torchrun and Slurm signal every process of a job, and a dead worker would end the trainer before it saves.
    """
    if not (isinstance(loader, DataLoader) and loader.num_workers and hasattr(signal, "sigwaitinfo")):
        yield
        return
    users_init = loader.worker_init_fn
    loader.worker_init_fn = _ShieldedWorkerInit(users_init)
    try:
        yield
    finally:
        loader.worker_init_fn = users_init
