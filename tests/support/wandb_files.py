"""What W&B's offline files hold."""

import json
from pathlib import Path

from loggers.pull.wandb import read_records


def wandb_records(folder, kind):
    """The records of one kind (`history`, `exit`, `artifact`...) in every file below `folder`."""
    files = sorted(Path(folder).rglob("*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [getattr(each, kind) for file in files for each in read_records(file) if each.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_rows(folder):
    return [as_dict(history.item) for history in wandb_records(folder, "history")]


def wandb_config(folder):
    return {
        key: value for each in wandb_records(folder, "config") for key, value in as_dict(each.update).items()
    }


def wandb_artifacts(folder, kind="model"):
    """[(aliases, {name: bytes})]."""
    return [
        (
            sorted(each.aliases),
            {entry.path: Path(entry.local_path).read_bytes() for entry in each.manifest.contents},
        )
        for each in wandb_records(folder, "artifact")
        if each.type == kind
    ]
