import time

from loggers import Run
from tests.support.loopback import wait_until
from tests.support.slow_backend import SlowBackend


def test_a_live_run_is_delivered_about_once_a_second_and_not_row_by_row(tmp_path):
    writes = tmp_path / "writes"
    with Run("w", [SlowBackend(file=str(writes))], config={"lr": 0.1}) as run:
        wait_until(writes.exists, "the first write")
        started = time.monotonic()
        for step in range(1, 1001):
            run.log({"loss": 1.0}, step)
            time.sleep(0.003)
        seconds = time.monotonic() - started
    sizes = list(map(int, writes.read_text().split()))
    assert sum(sizes) == 1000
    assert len(sizes) <= seconds + 5
