import json
import time
from pathlib import Path

import pytest

from loggers import Run, TextBackend
from loggers.testing.rehearsal import Rehearsal


def attempt(steps, resume=None):
    """Deliver from the journal, where the backend's state outlasts an attempt."""
    with Run("work", (), resume=resume) as run:
        for step in steps:
            run.log({"loss": 1.0}, step)
        state = run.state_dict()
    Rehearsal(run.path, TextBackend(console=False)).deliver()
    return state


def steps_by_file():
    files = sorted(Path("work").glob("*.log.json"))
    return [[json.loads(line)["iter"] for line in file.read_text().splitlines()] for file in files]


def test_a_resume_in_a_later_second_goes_on_in_the_same_file():
    state = attempt([1, 2])
    time.sleep(1)  # the file is named after the second
    attempt([3, 4], state)
    assert steps_by_file() == [[1, 2, 3, 4]]


@pytest.mark.parametrize(("lose", "left"), [(Path.unlink, []), (lambda file: file.write_text(""), [[]])])
def test_a_file_that_is_gone_or_cut_short_is_not_padded(lose, left):
    state = attempt([1, 2])
    lose(next(Path("work").glob("*.log.json")))
    attempt([3, 4], state)
    assert steps_by_file() == [*left, [3, 4]]
