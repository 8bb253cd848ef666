"""What made a run: its command line, commit, uncommitted changes, versions and cluster job."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from loggers._util import notices
from loggers._util.jsonable import clean
from loggers._util.secrets import redact, redact_text
from loggers.events import Provenance

MAX_DIFF_BYTES = 1 << 20
_GIT_SECONDS = 5.0
_PACKAGES = ("hookline", "torch", "numpy", "lightning", "pytorch-lightning", "transformers", "accelerate")
_VARIABLES = {
    "slurm.job_id": "SLURM_JOB_ID",
    "slurm.array_job_id": "SLURM_ARRAY_JOB_ID",
    "slurm.array_task_id": "SLURM_ARRAY_TASK_ID",
}


def is_wanted(given: bool | None) -> bool:
    setting = os.environ.get("HOOKLINE_PROVENANCE", "").lower()
    return setting not in ("0", "false", "no", "off") if given is None else bool(given)


class Collector:
    """Asks git in a thread, since a large checkout takes it seconds."""

    def __init__(self, record: Callable[[Provenance], None]) -> None:
        self._record = record
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        # Read now: a script may change its arguments and its folder at once.
        self._values = {
            "command": shlex.join(redact([*sys.orig_argv[: -len(sys.argv) or None], *sys.argv])),
            "script": script and os.path.abspath(script),
            "cwd": os.path.abspath("."),
            **{key: os.environ.get(variable, "") for key, variable in _VARIABLES.items()},
        }
        self._collected = threading.Event()
        self._thread = threading.Thread(target=self._collect, name="hookline-provenance", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._collected.wait(4 * _GIT_SECONDS)
        self._thread.join(
            1.0
        )  # not for ever: a signal handler may be closing the run while it holds its lock

    def _collect(self) -> None:
        values, diff = self._values | _versions(), ""
        script = Path(values["script"])
        is_own = script.is_absolute() and not script.is_relative_to(sys.prefix)
        try:
            git, diff = _ask_git(str(script.parent) if is_own else values["cwd"])
            values |= git
        except (OSError, subprocess.SubprocessError) as error:
            notices.warn(f"the git commit was not recorded: {notices.describe(error)}")
        values = {key: redact_text(clean(value)) for key, value in values.items() if value}
        self._collected.set()
        self._record(Provenance(values=values, diff=diff))


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "platform": sys.platform}
    for package in _PACKAGES:
        for found in metadata.distributions(name=package):
            versions.setdefault(f"packages.{package}", found.version)
    return versions


def _ask_git(folder: str) -> tuple[dict[str, str], str]:
    if (git := shutil.which("git")) is None:
        return {}, ""
    ask = functools.partial(_output_of, git, "--no-optional-locks", "-C", folder)
    commit, _, branch = (
        ask("rev-parse", "HEAD", "--abbrev-ref", "HEAD").decode(errors="replace").partition("\n")
    )
    if not branch:  # no checkout, or no commit yet
        return {}, ""
    changes = ask("diff", "HEAD", "--no-color", "--no-ext-diff", "--no-textconv")
    values = {
        "git.commit": commit,
        "git.branch": branch.strip(),
        "git.remote": ask("config", "remote.origin.url").decode(errors="replace").strip(),
        "git.dirty": str(bool(changes)).lower(),
    }
    if len(changes) > MAX_DIFF_BYTES:
        notices.warn(f"the uncommitted changes are over {MAX_DIFF_BYTES >> 20} MB, so they were not recorded")
        changes = b""
    return values, redact_text(changes.decode(errors="replace"))


def _output_of(*command: str) -> bytes:
    # A file and `close_fds=False` avoid pipes, which a DataLoader worker that forks meanwhile would keep open.
    with tempfile.TemporaryFile() as output:
        null = subprocess.DEVNULL
        done = subprocess.run(
            command, stdin=null, stdout=output, stderr=null, close_fds=False, timeout=_GIT_SECONDS
        )
        output.seek(0)
        return b"" if done.returncode else output.read(MAX_DIFF_BYTES + 1)
