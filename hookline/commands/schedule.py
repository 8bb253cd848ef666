"""`hookline schedule`"""

import codecs
import csv
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from runner import SchedulePreview

_MAX_CSV_STEPS = 10_000_000


def schedule(
    configs: Annotated[
        list[Path],
        typer.Argument(metavar="CONFIG", help="YAML, JSON, TOML or Python files. Python files are executed."),
    ],
    iters_per_epoch: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The length of the train loader.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the curves in a .png, .svg or .html file.")
    ] = None,
    log: Annotated[bool, typer.Option("--log", help="Draw the LR on a log scale.")] = False,
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write every iteration's values.")
    ] = None,
) -> None:
    """Show the LR and momentum that a config will train with. Several configs are overlaid."""
    from hookline.terminal import printable
    from loggers.errors import ArgumentError
    from runner import preview_config

    previews = {str(path): preview_config(path, iters_per_epoch=iters_per_epoch) for path in configs}
    if csv_file is not None:
        if str(csv_file) == "-":
            raise ArgumentError("--csv needs a file, as the summary goes to standard output.")
        if any(csv_file.resolve() == path.resolve() for path in configs):
            raise ArgumentError(f"--csv would overwrite the config {csv_file}. Name another file.")
        if max(preview.total_steps for preview in previews.values()) > _MAX_CSV_STEPS:
            raise ArgumentError(f"--csv writes at most {_MAX_CSV_STEPS:,} iterations a config. Use --plot.")

    for label, preview in previews.items():
        _print_summary(label, preview)
    for label, preview in previews.items():
        for warning in preview.warnings:
            typer.echo(printable(f"warning: {label}: {warning}"), err=True)

    if plot is not None:
        from loggers.charts import plot_curves

        curves = {label: preview.curves() for label, preview in previews.items()}
        rates = {tag for by_tag in curves.values() for tag in by_tag if tag.startswith("learning_rate")}
        typer.echo(f"Wrote {plot_curves(curves, plot, log=sorted(rates) if log else ())}")
    if csv_file is not None:
        for label, preview in previews.items():
            if len(preview.steps) < preview.total_steps:
                previews[label] = preview_config(label, iters_per_epoch=iters_per_epoch, points=None)
        _write_csv(previews, csv_file)
        typer.echo(f"Wrote {csv_file}")


def _span(steps: int, steps_per_epoch: int | None) -> str:
    return f"{steps} iters" + (f" ({steps / steps_per_epoch:.4g} epochs)" if steps_per_epoch else "")


def _print_summary(label: str, preview: "SchedulePreview") -> None:
    """The long texts stand above the table, so that no number is folded in a terminal of 80 columns."""
    from hookline.terminal import print_table, printable

    warmup = _span(preview.warmup_steps, preview.steps_per_epoch) if preview.warmup_steps else "none"
    typer.echo(
        printable(f"{label}: {_span(preview.total_steps, preview.steps_per_epoch)}; warm-up: {warmup}")
    )
    rows = []
    for tag, values in preview.values.items():
        start, peak, lowest, end = (
            f"{value:.4g}" for value in (values[0], max(values), min(values), values[-1])
        )
        rows.append([tag, start, peak, str(preview.steps[values.index(max(values))]), lowest, end])
    print_table(["value", "start", "peak", "at iter", "lowest", "end"], rows)


def _write_csv(previews: Mapping[str, "SchedulePreview"], path: Path) -> None:
    from loggers.record.output import output_file

    with output_file(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "replace"), lineterminator="\n")
        writer.writerow(["config", "tag", "step", "epoch", "value"])
        for label, preview in previews.items():
            # As a path it means the same, and a spreadsheet cannot take it for a formula.
            name = label if label[0].isalnum() or label[0] in "./" else f"./{label}"
            epochs = [str(epoch) for epoch in preview.epochs] or [""] * len(preview.steps)
            for tag, values in preview.values.items():
                writer.writerows((name, tag, *row) for row in zip(preview.steps, epochs, values, strict=True))
