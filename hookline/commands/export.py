"""`hookline export`"""

import sys
from pathlib import Path
from typing import Annotated

import typer


def export(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Runs, work dirs or stores.")],
    out: Annotated[
        str,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            show_default=False,
            help="A .csv or .jsonl file. By default, standard output.",
        ),
    ] = "-",
    file_format: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="FORMAT", help="csv or jsonl. By default, as the file's name ends, or csv."
        ),
    ] = None,
    tag: Annotated[
        list[str] | None,
        typer.Option(
            "--tag", metavar="TAG", help="Only this tag, or a pattern such as 'val/*'. May be repeated."
        ),
    ] = None,
    attempt: Annotated[
        int | None,
        typer.Option(metavar="N", help="As the run stood after attempt N, with what a resume superseded."),
    ] = None,
) -> None:
    """Write runs' numbers as CSV or JSON Lines. There is one row for each run, tag and step."""
    from loggers.errors import ArgumentError
    from loggers.record import read_runs
    from loggers.record.export import FORMATS, select
    from loggers.record.output import output_file

    target = Path(out)
    if out.endswith("/") or target.is_dir():
        raise ArgumentError(f"--out needs a file's name, such as {target / 'runs.csv'}, and not a folder")
    chosen = (file_format or target.suffix[1:] or "csv").lower()
    if chosen not in FORMATS:
        raise ArgumentError(
            f"cannot export as {chosen!r}: use a .csv or .jsonl file, or --format csv or jsonl"
        )
    chunks = FORMATS[chosen](select(read_runs(runs, attempt=attempt), tag or ()))
    if out == "-":
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
        return
    with output_file(target) as file:
        file.writelines(chunks)
    if target.is_file():  # a pipe may be our own output
        typer.echo(f"Wrote {target}")
