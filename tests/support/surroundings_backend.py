import json
import os
import sys
import time
from pathlib import Path

from loggers import Backend
from loggers.events import Scalars


class SurroundingsBackend(Backend, kw_only=True):
    """Notes the process that it ran in, and the steps that it was given."""

    file: str
    hangs: bool = False

    def open(self, context):
        self.state = context.state

    def write(self, events):
        time.sleep(300 * self.hangs)
        self.state["steps"] = self.state.get("steps", []) + [
            it.step for it in events if isinstance(it, Scalars)
        ]

    def close(self, status):
        variables = {name: os.environ.get(name) for name in ("PROJECT", "MY_SEED")}
        seen = {"pid": os.getpid(), "cwd": os.getcwd(), "path": sys.path, "status": status, **variables}
        Path(self.file).write_text(json.dumps(seen | self.state))
