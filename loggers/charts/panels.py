"""Which tags share a panel, in what order, and in what colour."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

# Mid tones, so that a run has one colour on white, on the dark theme and in a saved plot.
PALETTE = (
    "#3b82f6", "#f2790f", "#12a874", "#e0409a", "#9466f0",
    "#c9a100", "#10aec8", "#e5484d", "#7aab1e", "#8590a2",
    "#7db3ff", "#b5651d", "#4fcf9f", "#f08bc3", "#6257d9",
    "#8f8a3c", "#2f8199", "#ff8f7a", "#3d8b3d", "#b56fc4",
)  # fmt: skip

SCHEDULES = {"learning_rate": "Learning rate", "momentum": "Momentum"}
_LOGGED_BY_HAND = {
    "train/lr": "learning_rate",
    "train/learning_rate": "learning_rate",
    "train/momentum": "momentum",
}
_HEADLINE = re.compile(r"acc|top.?1|mAP|iou|f1|auc|bleu|psnr|dice|score", re.IGNORECASE)
_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|time|(?<![a-z])(err|ppl|r?mse|mae|[wce]er|fid|nll|nme|epe|lpips)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Panel:
    key: str
    """A metric's tag, or a schedule's name."""
    title: str
    tags: tuple[str, ...]
    stacked: bool
    """One of the few that a comparison opens on."""
    schedule: bool


def schedule_of(tag: str) -> str | None:
    """`learning_rate` or `momentum`, if the tag is one of their curves."""
    name = tag.partition("/")[0]
    return name if name in SCHEDULES else _LOGGED_BY_HAND.get(tag)


def lower_is_better(tag: str) -> bool:
    return _LOWER_IS_BETTER.search(tag) is not None


def arrange(tags: Iterable[str], wanted: str = "") -> list[Panel]:
    """LR, momentum, loss and validation; then a panel for each other tag that has a word of `wanted`."""
    known = sorted(set(tags))
    panels = [
        Panel(key, title, members, stacked=True, schedule=True)
        for key, title in SCHEDULES.items()
        if (members := tuple(tag for tag in known if schedule_of(tag) == key))
    ]
    metrics = [tag for tag in known if schedule_of(tag) is None]
    leading = headline_tags(metrics)
    words = wanted.lower().split() or [""]
    others = [tag for tag in metrics if tag not in leading and any(word in tag.lower() for word in words)]
    others.sort(key=lambda tag: {"val": 0, "train": 1, "system": 3}.get(tag.partition("/")[0], 2))
    return panels + [Panel(tag, tag, (tag,), tag in leading, schedule=False) for tag in leading + others]


def headline_tags(tags: Iterable[str]) -> list[str]:
    """The training loss and the validation metric that tell most about a run."""
    tags = sorted(tags, key=lambda tag: (len(tag), tag))
    losses = [tag for tag in tags if tag.startswith("train/") and "loss" in tag.lower()]
    scores = [tag for tag in tags if tag.startswith("val/") and not tag.endswith(("/time", "_time"))]
    scores.sort(key=lambda tag: (lower_is_better(tag), not _HEADLINE.search(tag), "loss" not in tag))
    return losses[:1] + scores[:1]
