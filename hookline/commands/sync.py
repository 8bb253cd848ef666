"""`hookline sync`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from loggers.errors import ArgumentError, HooklineError, RunNotFoundError


def sync(
    paths: Annotated[list[Path], typer.Argument(metavar="RUN", help="Runs, or folders that hold runs.")],
    to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="BACKEND[:NAME]",
            help="Deliver here only, from the start if it is new to the run. May be repeated.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME.OPTION=VALUE",
            help="A backend's option, such as mlflow.tracking_uri=http://host:5000. May be repeated.",
        ),
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Follow the hosts and paths in a run that someone else recorded.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="How long to wait without progress. Default: HOOKLINE_TIMEOUT, else 30."
        ),
    ] = None,
) -> None:
    """Finish a delivery, or replay runs into a new backend. Exits with 1 while anything is undelivered."""
    from loggers._util.secrets import redact_text
    from loggers.courier.sync import Outcome, check_settings, sync_run
    from loggers.journal.folder import find_runs
    from loggers.run.arguments import delivery_timeout

    settings, seconds = parse_settings(assignments or []), delivery_timeout(timeout)
    folders = [each for path in paths for folder in find_runs(path) for each in folder.with_sides()]
    if not folders:
        raise RunNotFoundError(f"there is no run in {', '.join(map(str, paths))}")
    check_settings(settings, to or [], folders)
    is_complete = True
    for folder in folders:
        try:
            outcome = sync_run(folder, to or [], settings, trust, seconds)
        except (HooklineError, OSError) as error:
            outcome = Outcome(errors=[str(error)])
        for message in outcome.errors:
            typer.echo(redact_text(f"error: {folder.path}: {message}"), err=True)
        states = [
            f"{name}: {f'{n} events left' if n else 'delivered'}" for name, n in outcome.backlog.items()
        ]
        if states or not outcome.errors:
            typer.echo(f"{folder.path}  {', '.join(states) or 'has no destination; add one with --to'}")
        is_complete &= outcome.is_complete
        if outcome.was_interrupted:
            raise typer.Exit(130)
    raise typer.Exit(0 if is_complete else 1)


def parse_settings(assignments: list[str]) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {}
    for assignment in assignments:
        target, equals, text = assignment.partition("=")
        name, _, option = target.rpartition(".")
        if not (equals and name and option):
            raise ArgumentError(
                f"--set takes NAME.OPTION=VALUE, such as mlflow.exp_name=demo, not {target!r}"
            )
        try:
            is_json = text == "null" or text.startswith(("{", "["))
            settings.setdefault(name, {})[option] = json.loads(text) if is_json else text
        except ValueError as error:
            raise ArgumentError(f"--set {target}: the value looks like JSON but is not ({error})") from error
    return settings
