"""Tables in which users' text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def printable(text: str) -> str:
    """With escape sequences and other control characters spelt out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(
        *(Column(Text(printable(header)), overflow="fold") for header in headers),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 400  # a pipe gets one line per row
    console.print(table)
