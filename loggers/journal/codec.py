"""Events as JSON lines. JSON has no NaN or Inf, so those are written as strings."""

from __future__ import annotations

import msgspec

from loggers._util.jsonable import spell_non_finite
from loggers.events import Event

_encoder = msgspec.json.Encoder()
decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event, strict=False)


def encode(event: Event) -> bytes:
    line = _encoder.encode(event)
    if b"null" in line:  # msgspec writes a non-finite float as null
        line = _encoder.encode(spell_non_finite(msgspec.to_builtins(event)))
    return line + b"\n"
