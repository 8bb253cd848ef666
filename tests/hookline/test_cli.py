import json
import subprocess
import sys

import pytest

from loggers import Run
from tests.support.trainer import hookline


def test_help_imports_nothing_heavy():
    code = "import sys, hookline.cli; print({'torch', 'numpy', 'runner', 'fsspec', 'msgspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    listed = hookline("--help").stdout
    for command in ("demo", "runs", "sync", "pull", "store", "ui", "plot", "schedule", "import", "export"):
        assert f"\n  {command} " in listed


@pytest.mark.slow
def test_runs_lists_status_and_shows_names_as_text():
    Run("w/a", [], name="[red]a\x1b[2J").close("failed")
    with Run("w/b", []) as run:
        run.log({"loss": 1.0}, 7)
        rows = json.loads(hookline("runs", "w", "--json").stdout)
        table = hookline("runs", "w").stdout
    assert [(row["status"], row["step"], row["backlog"]) for row in rows] == [
        ("failed", 0, {}),
        ("running", 7, {}),
    ]
    assert "[red]a\\x1b[2J" in table
