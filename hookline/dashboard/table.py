"""The run table and the config diff, as the page wants them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hookline.dashboard.library import Entry, Library
from loggers._util import notices
from loggers._util.direction import is_lower_better
from loggers._util.jsonable import flatten, spell_non_finite
from loggers.charts.panels import PALETTE, headline_tags, schedule_of
from loggers.errors import HooklineError
from loggers.record import RunRecord
from loggers.record.choose import distinct_labels

Json = dict[str, Any]


def run_table(library: Library, columns: Sequence[str], patience: float) -> Json:
    entries, problems = library.refresh(patience)
    labels = distinct_labels({entry.summary.id: entry.summary.name for entry in entries})
    columns = columns or _usual_columns(entries)
    return {
        "sources": [str(source) for source in library.sources],
        "problems": problems,
        "palette": PALETTE,
        "tags": sorted({tag for entry in entries for tag in entry.summary.last}),
        "columns": [{"tag": tag, "best": _best_is(tag)} for tag in columns if tag],
        "runs": [_row(library, entry, labels[entry.summary.id], columns) for entry in entries],
    }


def _usual_columns(entries: Sequence[Entry]) -> list[str]:
    runs_by_tags = Counter(tuple(entry.summary.last) for entry in entries)
    votes: Counter[str] = Counter()
    for tags, count in runs_by_tags.items():
        votes.update(dict.fromkeys(headline_tags(tags), count))
    return sorted(tag for tag, _ in votes.most_common(2))


def _best_is(tag: str) -> str | None:
    return None if schedule_of(tag) else "min" if is_lower_better(tag) else "max"


def _row(library: Library, entry: Entry, label: str, columns: Sequence[str]) -> Json:
    summary, problems = entry.summary, entry.summary.problems
    try:
        waiting = library.backlog(entry)
    except (HooklineError, OSError) as error:
        waiting, problems = {}, [*problems, f"its backlog is unknown: {notices.describe(error)}"]
    return {
        "id": summary.id,
        "label": label,
        "where": entry.where,
        "status": summary.status,
        "started": summary.started,
        "tags": summary.tags,
        "revision": summary.revision,
        "indexed": summary.indexed,
        "step": summary.step,
        "total": summary.total_steps,
        "last": {tag: spell_non_finite(summary.last[tag]) for tag in columns if tag in summary.last},
        "best": {tag: summary.best[tag] for tag in columns if tag in summary.best},
        "backlog": waiting,
        "problems": problems,
    }


def config_diff(records: Sequence[RunRecord]) -> list[Json]:
    """A row for each dotted key, with each run's value as text, or None where the run has none."""
    configs = [flatten(_opened(record.config)) for record in records]
    rows = []
    for key in sorted({key for config in configs for key in config}):
        values = [_as_text(config[key]) if key in config else None for config in configs]
        rows.append({"key": key, "values": values, "differs": len(set(values)) > 1})
    return rows


def _opened(value: Any) -> Any:
    """A list of dicts, such as a pipeline, is compared entry by entry."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {str(number): item for number, item in enumerate(value)}
    return {key: _opened(item) for key, item in value.items()} if isinstance(value, dict) else value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) and "\n" in value else json.dumps(value, ensure_ascii=False)
