import contextlib
import logging

import pytest

import loggers


@pytest.fixture
def capturing(tmp_path, caplog):
    """`with capturing() as result:`, after which `result.record` is the run and `result.notices` what was said."""

    @contextlib.contextmanager
    def start(*backends):
        with (
            caplog.at_level(logging.INFO, "hookline"),
            loggers.capture(tmp_path / "work", backends) as result,
        ):
            yield result
        result.record = result.run and loggers.read_run(result.run.path)
        result.notices = [each.getMessage() for each in caplog.records if each.name == "hookline"]

    return start
