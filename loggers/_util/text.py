"""Reading the text files that people hand us."""

import io
import json
import re

UNDECODED = re.compile("[\udc80-\udcff]")
"""Finds the bytes that `decode` could not read, so that a reader can name their line."""


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark, and with any line ending."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()


def json_mistake(text: str, position: int) -> str | None:
    """The usual cause, if any, of a syntax error at `position`."""
    before, after = text[:position].rstrip(), text[position:].lstrip()
    if not text.strip():
        return "the file is empty."
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one, or use YAML."
    if re.match(r",\s*[\]}]", after) or (before.endswith(",") and after.startswith(("]", "}"))):
        return "JSON allows no comma after the last item."
    if after.startswith(("'", "True", "False", "None")):
        return "this is Python. JSON has double quotes, true, false and null."
    return None
