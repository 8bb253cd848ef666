import io
import json
import math
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pandas as pd
import pytest
from typer.testing import CliRunner

from hookline.cli import app
from loggers.errors import HooklineError
from loggers.record import read_run
from tests.support.stores import StoreRun
from tests.support.written_runs import row, training, write_run

SAMPLES = Path(__file__).parents[1] / "samples" / "old-logs"
WITHOUT = "import sys; sys.modules.update(dict.fromkeys({!r})); from hookline.cli import main; main()"


def hookline(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def test_csv_is_the_tidy_data_at_full_precision():
    write_run("work", "a", [*training(), row(201, loss=math.nan), row(202, loss=-math.inf)], name="first")
    exported = pd.read_csv(io.StringIO(hookline("export", "work")), float_precision="round_trip")
    pd.testing.assert_frame_equal(exported, pd.DataFrame(read_run("work").tidy()), check_exact=True)


def test_json_lines_by_suffix_and_tags_by_pattern():
    write_run("work", "a", [row(1, loss=1), row(1, "val", epoch=3, acc=math.nan)])
    hookline("export", "work", "-o", "deep/out.jsonl", "--tag", "val/*")
    [line] = map(json.loads, Path("deep/out.jsonl").read_text().splitlines())
    assert (line["tag"], line["step"], line["epoch"], line["value"]) == ("val/acc", 1, 3, "NaN")
    with pytest.raises(HooklineError, match="Did you mean 'val/acc'"):
        hookline("export", "work", "--tag", "val/ac")
    with pytest.raises(HooklineError, match="cannot export as 'xlsx'"):
        hookline("export", "work", "-o", "out.xlsx")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", '=a,"b"\nc'])
def test_a_name_is_no_formula_in_csv(name):
    write_run("work", "a", [row(1, mode="=mode", loss=-1)], name=name)
    [line] = pd.read_csv(io.StringIO(hookline("export", "work")), dtype={"name": str}).to_dict("records")
    assert (line["name"], line["tag"], line["value"]) == ("'" + name, "'=mode/loss", -1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist"),
        ([SAMPLES / "by_epoch.log.json"], "is a file, .* `hookline import`"),
        (["memory://a/b"], "^there is no store at memory://a/b"),
        (["work", "-o", "new/"], "such as new/runs.csv"),
        (["work", "-o", "store/hookline-store.json/x.csv"], "hookline-store.json is not a folder"),
    ],
)
def test_the_wrong_kind_of_path_is_explained(arguments, message):
    write_run("work", "a", [row(1, loss=1)])
    StoreRun("store")
    with pytest.raises(HooklineError, match=message):
        hookline("export", *arguments)


def test_an_export_goes_through_a_link():
    write_run("work", "a", [row(1, loss=1)])
    Path("real.csv").write_text("old")
    Path("link.csv").symlink_to("real.csv")
    hookline("export", "work", "-o", "link.csv")
    assert Path("link.csv").is_symlink()
    assert Path("real.csv").read_text() == hookline("export", "work")


@pytest.mark.slow
def test_old_logs_are_imported_once_and_plotted():
    assert hookline("import", SAMPLES / "appended_runs.log.json", "--out", "old").count("Imported") == 2
    assert hookline("import", SAMPLES, "--out", "old").count("Already imported") == 2
    assert (
        hookline("plot", "old", "-o", "p.svg", "--axis", "Epoch", "--log", "learning_rate") == "Wrote p.svg\n"
    )
    assert "appended_runs #2" in Path("p.svg").read_text()


@pytest.mark.slow
def test_importing_and_exporting_need_only_the_core_packages():
    absent = ["torch", "pandas", "starlette", "uvicorn", "matplotlib", "plotly", "tensorboard"]

    def run(*arguments):
        command = [sys.executable, "-c", WITHOUT.format(absent), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("import", SAMPLES / "by_epoch.log.json", "--out", "old").returncode == 0
    assert run("export", "old").stdout.count("train/loss") == 4
    assert "pip install matplotlib" in run("plot", "old").stderr
    assert "pip install starlette" in run("ui", "old").stderr


@pytest.mark.slow
def test_the_dashboard_serves_loopback_without_torch_until_ctrl_c():
    write_run("work", "a", training())
    arguments = ["ui", "work", "--port", "0", "--allow-host", "team.example"]
    command = [sys.executable, "-c", WITHOUT.format(["torch", "pandas", "matplotlib"]), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            assert httpx.get(url + "health", headers={"host": "team.example:80"}, timeout=60).text == "ok"
            assert httpx.get(url + "api/view?run=a", timeout=60).json()["end"] == 200
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.wait(60), server.stderr.read()) == (0, "")


def test_a_busy_port_and_a_missing_folder_are_explained():
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(HooklineError, match="--port 0"):
        hookline("ui", ".", "--port", busy.getsockname()[1])
    with pytest.raises(HooklineError, match="absent is not a folder"):
        hookline("ui", "absent", "--port", 0)
