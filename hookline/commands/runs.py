"""`hookline runs`."""

from __future__ import annotations

import datetime
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loggers.errors import HooklineError

if TYPE_CHECKING:
    from loggers.journal.folder import RunFolder


def runs(
    folders: Annotated[
        list[Path] | None, typer.Argument(metavar="DIR", help="Where to look; here by default.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List runs with their status and undelivered or skipped data."""
    from loggers.journal.folder import find_runs

    rows, failed = [], False
    for folder in (found for path in folders or [Path()] for found in find_runs(path)):
        try:
            rows.append(_describe(folder))
        except (HooklineError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            failed = True
    rows.sort(key=lambda row: row["started"])
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
    elif rows:
        _print(rows)
    elif not failed:
        typer.echo("No runs here. `hookline demo` makes some.")
    raise typer.Exit(int(failed))


def _describe(folder: RunFolder) -> dict[str, Any]:
    from loggers.delivery.backlog import backlog
    from loggers.delivery.cursor import read_cursor
    from loggers.journal.reader import last_training_step, read_starts, read_status

    starts, owed = read_starts(folder), backlog(folder)
    cursors = {name: read_cursor(folder, name) for name in owed}
    return {
        "id": starts[-1].run,
        "name": starts[-1].name,
        "path": str(folder.path),
        "status": read_status(folder),
        "started": starts[0].time,
        "attempts": len(starts),
        "step": last_training_step(folder),
        "backlog": owed,
        "skipped": {
            name: {"count": cursor.skipped_count, "first": cursor.skipped}
            for name, cursor in cursors.items()
            if cursor.skipped_count
        },
    }


def _print(rows: list[dict[str, Any]]) -> None:
    from hookline.terminal import print_table, printable

    cells = [
        [
            row["id"],
            row["name"],
            row["status"],
            str(row["step"]),
            datetime.datetime.fromtimestamp(row["started"]).strftime("%F %H:%M"),
            ", ".join(f"{name}: {count}" for name, count in row["backlog"].items() if count) or "-",
        ]
        for row in rows
    ]
    print_table(["Run", "Name", "Status", "Step", "Started", "Undelivered"], cells)
    for row in rows:
        for name, skipped in row["skipped"].items():
            typer.echo(f"\n{row['id']}: {name} skipped {skipped['count']} (--json lists the first 100)")
            for line in skipped["first"][:5]:
                typer.echo(f"  {printable(line)}")
