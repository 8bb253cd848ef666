"""Names the usual causes of a syntax error, which parsers describe by their symptoms."""

from __future__ import annotations

import re
import unicodedata

ODD_SPACES = "\xa0\u2000-\u200b\u202f\u3000"
"""What a web page or a word processor puts where a space was typed, as a character class."""
_ODD_CHARACTER = re.compile(f"[{ODD_SPACES}\u2018\u2019\u201c\u201d\u2212\uff0c\uff1a]")


def odd_character(line: str) -> str | None:
    if found := _ODD_CHARACTER.search(line):
        name = unicodedata.name(found[0]).lower()
        return f"column {found.start() + 1} has a {name} (U+{ord(found[0]):04X}). Type the plain character instead."
    return None
