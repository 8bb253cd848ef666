import threading

from loggers import Run
from loggers.courier.supervisor import assignment_for
from loggers.courier.worker import Worker
from loggers.journal.folder import RunFolder
from tests.support.slow_backend import SlowBackend


def test_a_live_run_gets_one_write_per_poll_and_not_one_per_row(tmp_path):
    writes, run = tmp_path / "writes", Run("w", [], provenance=False)

    class Polls(threading.Event):
        """Each of the worker's waits stands for a second, in which the trainer logs 100 rows."""

        def wait(self, timeout=None):
            if run.step == 1000:
                run.close()
            else:
                for _ in range(100):
                    run.log({"loss": 1.0})
            return run.closed

    assignment = assignment_for("slow", SlowBackend(file=str(writes)), 1)
    Worker(RunFolder(run.path), assignment, Polls(), print).run()
    # A row is sent once the next shows that its step is over.
    assert list(map(int, writes.read_text().split())) == [99, *[100] * 9, 1]
