"""`hookline import`"""

from pathlib import Path
from typing import Annotated

import typer


def import_logs(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE", help="mmcv, mmengine or TensorBoard logs, or folders that hold them."),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The work dir that gets the runs.")],
    name: Annotated[
        str | None, typer.Option(help="The runs' name. By default, the file's or folder's.")
    ] = None,
    steps_per_epoch: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="An epoch's length, which mmcv's logs do not store."),
    ] = None,
) -> None:
    """Turn old logs into runs, which can then be compared and synced."""
    from loggers import importers

    for run in importers.import_logs(files, out, name=name, steps_per_epoch=steps_per_epoch):
        done = "Imported" if run.is_new else "Already imported"
        typer.echo(f"{done} {run.name!r} ({run.points:,} points): {run.path}")
