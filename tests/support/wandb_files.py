"""Reads W&B's offline `.wandb` files, which are LevelDB logs of protobuf records."""

import io
import json
import zlib
from pathlib import Path

BLOCK_BYTES, HEADER_BYTES = 32 * 1024, 7
ENDS_A_RECORD = {1, 4}


def _fragments(path):
    with open(path, "rb") as file:
        for index, raw in enumerate(iter(lambda: file.read(BLOCK_BYTES), b"")):
            block = io.BytesIO(raw)
            block.seek(0 if index else HEADER_BYTES)
            while len(header := block.read(HEADER_BYTES)) == HEADER_BYTES:
                fragment = block.read(int.from_bytes(header[4:6], "little"))
                if zlib.crc32(header[6:] + fragment) != int.from_bytes(header[:4], "little"):
                    return
                yield header[6], fragment


def wandb_records(folder, kind):
    """The records of one kind (`history`, `config`, `exit`, `artifact`, `run`...) in every file below `folder`."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for path in sorted(Path(folder).rglob("*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        pieces = []
        for fragment_kind, fragment in _fragments(path):
            pieces.append(fragment)
            if fragment_kind in ENDS_A_RECORD:
                record = Record.FromString(b"".join(pieces))
                pieces.clear()
                if record.WhichOneof("record_type") == kind:
                    found.append(getattr(record, kind))
    return found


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
            list(each.aliases),
            {entry.path: Path(entry.local_path).read_bytes() for entry in each.manifest.contents},
        )
        for each in wandb_records(folder, "artifact")
        if each.type == kind
    ]
