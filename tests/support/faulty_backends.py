"""A sound backend over a JSON file, and one subclass for each mistake that a plugin might make."""

import json
import math
import re
import uuid
from pathlib import Path

from loggers import Backend, RejectedError
from loggers.events import Config, Scalars


class Sound(Backend, kw_only=True):
    folder: str

    def open(self, context):
        self.state = context.state
        self.path = Path(self.folder, self.state.setdefault("file", self.file_name(context)))
        self.rows = json.loads(self.path.read_text())["rows"] if self.path.exists() else []

    def write(self, events):
        self.forget_unconfirmed()
        for row in (event for event in events if isinstance(event, Scalars)):
            self.rows += [[self.stored_tag(tag), row.step, self.stored(v)] for tag, v in row.by_tag().items()]
        self.state["count"] = len(self.rows)
        self.save("running")

    def close(self, status):
        self.save(status)

    def save(self, status):
        self.path.write_text(json.dumps({"rows": self.rows, "status": status}))

    def forget_unconfirmed(self):
        del self.rows[self.state.get("count", 0) :]

    def file_name(self, context):
        return context.run_id

    def stored_tag(self, tag):
        return tag

    def stored(self, value):
        return value


class AppendsBlindly(Sound):
    def forget_unconfirmed(self):
        pass


class SkipsABatchThatItHasBegun(Sound):
    def write(self, events):
        if getattr(self, "begun", None) != events[0].seq:
            self.begun = events[0].seq
            super().write(events)

    def forget_unconfirmed(self):
        pass


class BuffersUntilClose(Sound):
    """Without saying `durable_on_close`."""

    def save(self, status):
        if status != "running":
            super().save(status)


class RemembersOnlyInMemory(Sound):
    def write(self, events):
        super().write([event for event in events if event.seq > getattr(self, "seq", 0)])
        self.seq = events[-1].seq

    def forget_unconfirmed(self):
        pass


class StartsAnewOnResume(Sound):
    def open(self, context):
        context.state["file"] = f"{context.run_id}-{context.attempt}"
        super().open(context)


class SharesOneFile(Sound):
    def file_name(self, context):
        return "all"


class CannotCloseTwice(Sound):
    def close(self, status):
        super().close(status)
        self.path.with_suffix(".done").touch(exist_ok=False)


class NeedsAPoint(Sound):
    def close(self, status):
        self.last = self.rows[-1]
        super().close(status)


class AlwaysFinishes(Sound):
    def close(self, status):
        super().close("finished")


class Rounds(Sound):
    def stored(self, value):
        return round(value, 5)


class ZeroesNan(Sound):
    def stored(self, value):
        return value if math.isfinite(value) else 0.0


class MergesNames(Sound):
    def stored_tag(self, tag):
        return re.sub(r"[^\w/]", "", tag)


class RejectsTheConfig(Sound):
    def write(self, events):
        if any(isinstance(event, Config) for event in events):
            raise RejectedError("only numbers")
        super().write(events)


class ResolvesDifferentlyEachTime(Sound):
    def resolve(self):
        return type(self)(folder=f"{self.folder}/{uuid.uuid4()}")
