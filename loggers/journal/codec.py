"""Events as JSON lines. JSON has no NaN or Inf, so those are written as strings."""

from __future__ import annotations

import math
from typing import Any

import msgspec

from loggers.events import Event

_encoder = msgspec.json.Encoder()
decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event, strict=False)


def encode(event: Event) -> bytes:
    line = _encoder.encode(event)
    if b"null" in line:  # msgspec writes a non-finite float as null
        line = _encoder.encode(spell_non_finite(msgspec.to_builtins(event)))
    return line + b"\n"


def spell_non_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return value
