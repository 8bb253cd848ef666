"""The example plugin, installed from a copy outside the checkout, beside a package of broken ones."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from loggers import Run, read_run
from tests.support.programs import run_program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
BROKEN = {
    "broken_plugins-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: broken-plugins\nVersion: 1.0\n",
    "broken_plugins-1.0.dist-info/entry_points.txt": (
        "[hookline.backends]\nunloadable = unloadable:Backend\nimpostor = json:loads\nfailing = failing:Failing\n"
    ),
    "unloadable.py": "import a_missing_sdk\n",
    "failing.py": (
        "from loggers import Backend\n"
        "class Failing(Backend):\n"
        "    def write(self, events):\n"
        "        raise ZeroDivisionError('a bug in the plugin')\n"
    ),
}
LOOP = """
import sys
from loggers import Run
with Run("work", sys.argv[1:], timeout=1) as run:
    for step in (1, 2, 3):
        run.log({"loss": 1 / step}, step)
"""
RUNNER = """
from tests.support.training import make_runner, train
runner = make_runner(max_epochs=1)
runner.register_logger_hooks(dict(interval=2, hooks=[
    dict(type="BackendLoggerHook", backend="sqlite", database="long.db"),
    dict(type="sqlite", database="short.db"),
]))
train(runner)
"""
LOSSES = [(1, 1.0), (2, 1 / 2), (3, 1 / 3)]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples/plugin", folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    run_program(sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source)
    for name, text in BROKEN.items():
        (folder / "site" / name).parent.mkdir(exist_ok=True)
        (folder / "site" / name).write_text(text)
    return folder


@pytest.fixture
def python(installed):
    return lambda *arguments, **options: run_program(
        sys.executable, *arguments, PYTHONPATH=f"{installed / 'site'}:{ROOT}", **options
    )


def query(database, sql):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(sql).fetchall()


def losses(database):
    return query(database, "SELECT step, value FROM points WHERE tag = 'train/loss' ORDER BY step")


def test_run_takes_it_by_name(python):
    python("-c", LOOP, "sqlite")
    assert losses("points.db") == LOSSES
    assert query("points.db", "SELECT run, status FROM runs") == [(read_run("work").id, "finished")]


def test_log_config_takes_it_in_both_spellings(python):
    python("-c", RUNNER)
    _, values = read_run("work").scalars("train/loss")
    means = [(2, pytest.approx(sum(values[:2]) / 2)), (4, pytest.approx(sum(values[2:]) / 2))]
    assert losses("long.db") == losses("short.db") == means


def test_sync_replays_an_old_run_into_it(python):
    with Run("work", ()) as run:
        for step, loss in LOSSES:
            run.log({"loss": loss}, step)
    python("-m", "hookline", "sync", run.path, "--to", "sqlite", "--set", "sqlite.database=replayed.db")
    assert losses("replayed.db") == LOSSES


def test_its_own_tests_pass(python, installed):
    result = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests", cwd=installed / "source")
    assert " passed" in result.stdout
    assert " skipped" not in result.stdout


@pytest.mark.parametrize(
    ("name", "cause"), [("unloadable", "a_missing_sdk"), ("impostor", "not a subclass of loggers.Backend")]
)
def test_a_plugin_that_cannot_load_is_named_before_training(python, name, cause):
    message = python("-c", LOOP, "sqlite", name, status=1).stderr.splitlines()[-1]
    assert all(part in message for part in (repr(name), "broken-plugins", cause))
    assert not Path("work").exists()


def test_a_plugin_that_fails_to_write_is_named_and_harms_no_other(python):
    messages = python("-c", LOOP, "failing", "sqlite").stderr
    assert "failing is failing (ZeroDivisionError: a bug in the plugin)" in messages
    assert "not delivered yet: failing" in messages
    assert (losses("points.db"), read_run("work").status) == (LOSSES, "finished")
