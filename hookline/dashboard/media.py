"""A run's images, texts and histograms, by tag and step."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from loggers.errors import FormatError, RunNotFoundError
from loggers.events import Histogram, Image, Text
from loggers.journal.folder import resolve_inside
from loggers.record import RunRecord

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def list_media(record: RunRecord) -> list[dict[str, object]]:
    """For each tag, its steps and the `seq` that fetches each. The last item logged at a step stands."""
    by_tag: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for item in record.media:
        by_tag[item.tag, type(item).__name__.lower()][item.step] = item.seq
    return [
        {"tag": tag, "kind": kind, "steps": sorted(items), "seqs": [items[step] for step in sorted(items)]}
        for (tag, kind), items in sorted(by_tag.items())
    ]


def find_media(record: RunRecord, seq: int) -> str | Histogram | Path:
    """A text, a histogram, or the path of an image."""
    match next((item for item in record.media if item.seq == seq), None):
        case Text(text=text):
            return text
        case Histogram() as histogram:
            return histogram
        case Image(file=name):
            path = resolve_inside(record.path, name)
            if not path.is_file():
                raise RunNotFoundError(f"the image {name!r} is no longer in the run's folder")
            with path.open("rb") as file:
                if file.read(len(_PNG_SIGNATURE)) != _PNG_SIGNATURE:
                    raise FormatError(f"{name!r} is not a PNG")
            return path
    raise RunNotFoundError(f"the run {record.id} has no image, text or histogram numbered {seq}")
