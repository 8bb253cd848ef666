"""`hookline plot`"""

from pathlib import Path
from typing import Annotated

import typer


def plot(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Runs, or folders that hold runs.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="A .png, .svg or .html file.")
    ] = Path("plot.png"),
    tag: Annotated[
        list[str] | None,
        typer.Option(
            "--tag", metavar="TAG", help="Draw this tag instead of the usual panels. May be repeated."
        ),
    ] = None,
    axis: Annotated[str, typer.Option(help="iteration, epoch, percent or time.")] = "iteration",
    log: Annotated[
        list[str] | None, typer.Option(metavar="TAG", help="Put this tag on a log scale. May be repeated.")
    ] = None,
    smoothing: Annotated[
        float,
        typer.Option(help="A moving mean over this percentage of a metric's points, up to 20; 0 for none."),
    ] = 2.0,
) -> None:
    """Compare runs' LR, momentum, loss and validation in one picture."""
    from loggers.charts import plot_runs

    saved = plot_runs(runs, out, tags=tag or (), axis=axis.lower(), log=log or (), smoothing=smoothing)
    typer.echo(f"Wrote {saved}")
