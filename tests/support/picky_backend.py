import json

from loggers import Backend, RejectedError
from loggers.events import Scalars


class PickyBackend(Backend, kw_only=True):
    """Refuses a whole batch for one bad name, as MLflow does."""

    file: str

    def write(self, events):
        points = [
            [event.step, name] for event in events if isinstance(event, Scalars) for name in event.values
        ]
        if any(name == "poison" for _, name in points):
            raise RejectedError("no poison")
        with open(self.file, "a") as file:
            file.writelines(json.dumps(point) + "\n" for point in points)
