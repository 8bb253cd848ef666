"""The routes that the page calls. All are read-only."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route

from hookline.dashboard.background import Background
from hookline.dashboard.comparison import Comparison
from hookline.dashboard.downloads import list_downloads
from hookline.dashboard.library import Library
from hookline.dashboard.media import find_media, list_media
from hookline.dashboard.table import config_diff, run_table
from loggers._util import notices
from loggers._util.jsonable import spell_non_finite
from loggers.charts.curves import Detail
from loggers.errors import ArgumentError, HooklineError, RunNotFoundError
from loggers.record import RunRecord
from loggers.record.export import csv_chunks

MAX_CHOSEN_RUNS = 50
_PATIENCE_SECONDS = 0.2


class Api:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._background = Background(library.index_all)
        self._background.start()

    def routes(self) -> list[Route]:
        names = ("runs", "view", "curves", "csv", "config", "media", "item", "snapshots", "download")
        return [Route(f"/api/{name}", self._background.paused()(getattr(self, name))) for name in names]

    def runs(self, request: Request) -> Response:
        table = run_table(self._library, request.query_params.getlist("column"), _PATIENCE_SECONDS)
        if not all(run["indexed"] for run in table["runs"]):
            self._background.start()
        return _json(table | {"maxChosen": MAX_CHOSEN_RUNS})

    def view(self, request: Request) -> Response:
        return _json(self._comparison(request).overview(request.query_params.get("filter", "")))

    def curves(self, request: Request) -> Response:
        buckets = min(max(_number(request, "buckets", 500), 10), 4000)
        detail = Detail(*_zoom(request), int(buckets), _number(request, "smoothing", 0))
        return _json(self._comparison(request).curves(request.query_params.get("panel", ""), detail))

    def csv(self, request: Request) -> Response:
        parts = self._comparison(request).parts(request.query_params.get("filter", ""), *_zoom(request))
        return _attachment(csv_chunks(parts), "runs.csv", "text/csv")

    def config(self, request: Request) -> Response:
        return _json(config_diff(self._records(request)))

    def media(self, request: Request) -> Response:
        return _json({record.id: list_media(record) for record in self._records(request)})

    def item(self, request: Request) -> Response:
        record = self._library.record(request.query_params.get("run", ""))
        found = find_media(record, int(_number(request, "seq", -1)))
        return FileResponse(found, media_type="image/png") if isinstance(found, Path) else _json(found)

    def snapshots(self, request: Request) -> Response:
        found = {
            run: [item.describe() for item in list_downloads(self._library, run)] for run in _chosen(request)
        }
        return _json(spell_non_finite(found))

    def download(self, request: Request) -> Response:
        run, key = request.query_params.get("run", ""), request.query_params.get("key", "")
        for item in list_downloads(self._library, run):
            if item.key == key:
                name, chunks = item.open()
                return _attachment(chunks, name, "application/octet-stream")
        raise RunNotFoundError(f"the run {run} has no snapshot {key!r}")

    def _comparison(self, request: Request) -> Comparison:
        return Comparison(self._library, _chosen(request), request.query_params.get("axis", "iteration"))

    def _records(self, request: Request) -> list[RunRecord]:
        return [self._library.record(run) for run in _chosen(request)]


def explain(request: Request, error: Exception) -> Response:
    """The page shows this message where the data would have been."""
    status = 404 if isinstance(error, FileNotFoundError) else 400 if isinstance(error, ArgumentError) else 500
    return _json(
        {"error": str(error) if isinstance(error, HooklineError) else notices.describe(error)}, status
    )


def _chosen(request: Request) -> list[str]:
    runs = list(dict.fromkeys(request.query_params.getlist("run")))
    if len(runs) > MAX_CHOSEN_RUNS:
        raise ArgumentError(f"up to {MAX_CHOSEN_RUNS} runs can be compared at once, not {len(runs)}")
    return runs


def _number(request: Request, name: str, default: float) -> float:
    if (text := request.query_params.get(name)) is None:
        return default
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ArgumentError(f"{name} must be a number, not {text!r}")
    return number


def _zoom(request: Request) -> tuple[float, float]:
    return _number(request, "from", -math.inf), _number(request, "to", math.inf)


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _attachment(chunks: Iterator[bytes], name: str, media_type: str) -> Response:
    first = next(chunks, b"")  # while a failure can still be an error page
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return StreamingResponse(
        itertools.chain([first], chunks), media_type=media_type, headers={"content-disposition": disposition}
    )
