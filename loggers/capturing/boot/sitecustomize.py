"""Starts the capture in each Python under `hookline run`, then runs the `sitecustomize` that this one hides.

Any interpreter on the machine may load this file, so it asks little of one.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    boot = os.path.dirname(os.path.abspath(__file__))
    package = os.path.dirname(os.path.dirname(boot))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != boot]
    try:
        _load(package)
        importlib.import_module("loggers.capturing.launch").start()
    except Exception as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == "loggers"]:
            del sys.modules[name]
        print(f"hookline: nothing is captured in {sys.executable}: {error}", file=sys.stderr)


def _load(package: str) -> None:
    """Our `loggers`, unless the script would import another under that name."""
    script = sys.argv[0]
    first = os.getcwd() if script in ("", "-", "-c", "-m") else os.path.dirname(os.path.realpath(script))
    other = importlib.machinery.PathFinder.find_spec("loggers", [first, *sys.path])
    if (
        other is not None
        and other.origin
        and not os.path.exists(os.path.join(os.path.dirname(other.origin), "capturing"))
    ):
        raise ImportError(f"{other.origin} has the name of our package, and the script may need it")
    spec = importlib.util.spec_from_file_location("loggers", os.path.join(package, "__init__.py"))
    if spec is None or spec.loader is None:
        raise ImportError(f"there is no package in {package}")
    sys.modules["loggers"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


_start()
del sys.modules[__name__]
importlib.import_module(__name__)  # if there is none, `site` ignores the error as it always does
