"""The log buffer as mmcv's hooks expect to find it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from loggers.hooks.log_buffer import LogBuffer


class RunnerLogBuffer(LogBuffer):
    """`output` also shows an evaluation's results, until the recorder empties it at the end of the stage."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[str, Any] = {}

    def show(self, results: Mapping[str, Any]) -> None:
        """Put values that are already logged in `output`, for later hooks to read."""
        if results:
            self._shown.update(results)
            self.output.update(results)
            self.ready = True

    @contextmanager
    def keeping_results(self) -> Iterator[None]:
        """For work in the middle of a stage that makes the recorder empty `output`."""
        shown = dict(self._shown)
        yield
        self.show({**shown, **self._shown})

    @contextmanager
    def own_output(self) -> Iterator[None]:
        """An empty `output` for the block. What other hooks have left there is put back afterwards."""
        with self.keeping_results():
            ready, written = self.ready, self.take_output()
            yield
            if ready and written:
                self.output.update(written)
                self.ready = True
            elif written:  # Training values, which must not be taken for results once `ready` is set.
                self.update(written)

    def take_output(self) -> dict[str, Any]:
        shown = self._shown
        return {
            name: value
            for name, value in super().take_output().items()
            if name not in shown or shown[name] is not value
        }

    def clear_output(self) -> None:
        super().clear_output()
        self._shown = {}

    def clear_history(self) -> None:
        """As `clear`, but what a hook has left in `output` is still to be logged."""
        ready, written = self.ready, self.take_output()
        self.clear()
        self.output.update(written)
        self.ready = ready and bool(written)
