"""Puts the page, its scripts and its routes behind one socket."""

from __future__ import annotations

import importlib.util
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import FileResponse, PlainTextResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from hookline.dashboard.api import Api
from hookline.dashboard.failures import error_response
from hookline.dashboard.guard import Guard
from hookline.dashboard.library import Library
from loggers.errors import HooklineError, MissingPackageError

_STATIC = Path(__file__).with_name("static")


def create_app(locations: Sequence[str | os.PathLike[str]], allowed_hosts: Sequence[str] = ()) -> ASGIApp:
    plotly_js = _plotly_js()
    routes = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Route("/health", lambda _: PlainTextResponse("ok")),
        *Api(Library(locations)).routes(),
        Mount("/static", StaticFiles(directory=_STATIC)),
        # As static files, so that a browser that has the 5 MB script is told to keep it.
        Mount("/plotly", StaticFiles(directory=plotly_js.parent)),
    ]
    handlers = dict.fromkeys((HooklineError, OSError, Exception), error_response)
    return Guard(Starlette(routes=routes, exception_handlers=handlers), allowed_hosts)


def _plotly_js() -> Path:
    """Found without importing plotly, which is slow."""
    spec = importlib.util.find_spec("plotly")
    script = Path(spec.origin if spec and spec.origin else "").parent / "package_data" / "plotly.min.js"
    if not script.is_absolute() or not script.is_file():
        raise MissingPackageError("the dashboard needs plotly's JavaScript. Run: pip install 'plotly>=6'")
    return script


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise HooklineError(
            f"cannot listen on {host}, port {port}: {error.strerror or error}. "
            "Choose another --host or --port; --port 0 takes any free one."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
    return listener


def make_server(app: ASGIApp) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2)
    )
