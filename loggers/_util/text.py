"""Bytes to text, for the files that people hand us."""

import io
import json
import re

UNDECODED = re.compile("[\udc80-\udcff]")
"""Finds the bytes that `decode` could not read, so that a reader can name their line."""


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark, and with any line ending."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
