"""Errors as the page shows them, where the data would have been."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from loggers._util import notices
from loggers._util.jsonable import clean
from loggers.errors import ArgumentError, HooklineError


def explained(error: Exception) -> str:
    return clean(str(error) if isinstance(error, HooklineError) else notices.describe(error))


def error_response(request: Request, error: Exception) -> Response:
    status = 404 if isinstance(error, FileNotFoundError) else 400 if isinstance(error, ArgumentError) else 500
    return JSONResponse({"error": explained(error)}, status)
