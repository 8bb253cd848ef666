import time

from loggers import Backend
from loggers.events import Scalars


class SlowBackend(Backend, kw_only=True):
    """Takes longer over a write than a step takes, and notes how many rows each one held."""

    file: str

    def write(self, events):
        time.sleep(0.02)
        with open(self.file, "a") as file:
            print(sum(isinstance(event, Scalars) for event in events), file=file)
