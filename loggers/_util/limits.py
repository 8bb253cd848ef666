"""How much one call may log. Below these limits the time is linear in the size."""

MAX_TEXT = 10_000_000
"""Characters in a text, or in a string of a config."""
MAX_VALUES = 200_000
"""Values in a row or a config."""
MAX_DEPTH = 32
"""Levels of nesting in a row or a config."""
MAX_NAME = 1_000
"""Characters in a name."""
MAX_ARRAY = 10_000
"""Elements of an array in a config, and bins of a histogram."""
