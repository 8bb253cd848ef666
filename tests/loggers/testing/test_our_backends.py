"""Every backend that ships passes the suite that plugins are asked to pass."""

import json

import pytest

from loggers import (
    ClearMLBackend,
    DvcliveBackend,
    MlflowBackend,
    StoreBackend,
    TensorboardBackend,
    TextBackend,
    WandbBackend,
    read_run,
)
from loggers.events import Scalars
from loggers.journal.folder import RunFolder
from loggers.journal.reader import read_chunk
from loggers.store import Store
from loggers.testing import BackendConformance, MemoryBackend
from tests.support import clearml_sessions, readback
from tests.support.dvclive_files import dvclive_points
from tests.support.wandb_files import wandb_records


class TestMemory(BackendConformance):
    holds_one_run = True

    @pytest.fixture(autouse=True)
    def memory(self):
        self.backend = MemoryBackend()

    def make_backend(self, folder):
        return self.backend

    def read_points(self, backend, context):
        return backend.points

    def read_status(self, backend, context):
        return backend.status


class TestText(BackendConformance):
    test_the_status_is_the_true_one = None  # mmcv's log format has no place for one

    def make_backend(self, folder):
        return TextBackend(console=False)

    def read_points(self, backend, context):
        points = {}
        for row in map(json.loads, backend.path.read_text().splitlines()):
            for name in row.keys() - {"mode", "epoch", "iter"} if "mode" in row else ():
                tag = "learning_rate" if name == "lr" else f"{row['mode']}/{name}"
                points.setdefault(tag, []).append((row["iter"], row[name]))
        return points


class TestTensorboard(BackendConformance):
    def make_backend(self, folder):
        return TensorboardBackend(log_dir=str(folder / "board"))

    def read_points(self, backend, context):
        return readback.tensorboard_view(self.folder_of(context))

    def read_status(self, backend, context):
        return readback.tensorboard_texts(self.folder_of(context), "hookline/status")[-1]

    def folder_of(self, context):
        (file,) = context.work_dir.parent.glob(f"board/**/*tfevents*{context.run_id}")
        return file.parent


@pytest.mark.slow
class TestMlflow(BackendConformance):
    @pytest.fixture(autouse=True)
    def database(self, mlflow_sqlite):
        from mlflow import MlflowClient

        self.uri, self.client = mlflow_sqlite, MlflowClient(mlflow_sqlite)

    def make_backend(self, folder):
        return MlflowBackend(tracking_uri=self.uri, exp_name="conformance", checkpoints="all")

    def read_points(self, backend, context):
        (run,) = readback.mlflow_runs(self.client, context.run_id)
        return readback.mlflow_points(self.client, run.info.run_id)

    def read_status(self, backend, context):
        (run,) = readback.mlflow_runs(self.client, context.run_id)
        return run.info.status.lower()


@pytest.mark.slow
class TestWandb(BackendConformance):
    @pytest.fixture(autouse=True, scope="class")
    @staticmethod
    def service():
        import wandb

        yield
        wandb.teardown()

    def make_backend(self, folder):
        return WandbBackend(checkpoints="all")

    def read_points(self, backend, context):
        points = {}
        for folder in context.work_dir.glob(f"wandb/offline-run-*{context.run_id}*"):
            for tag, pairs in readback.wandb_points(folder).items():
                points.setdefault(tag, []).extend(pairs)
        return points

    def read_status(self, backend, context):
        (folder,) = context.work_dir.glob(f"wandb/offline-run-*{context.run_id}*")
        (ending,) = wandb_records(folder, "exit")
        return "failed" if ending.exit_code else "finished"


class TestStore(BackendConformance):
    def make_backend(self, folder):
        return StoreBackend(store=str(folder / "store"), checkpoints="all")

    def read_points(self, backend, context):
        """From the mirror's lines, since `read_run` would hide a repeat."""
        folder, points = RunFolder(self.mirror(backend, context)), {}
        for attempt in folder.attempts():
            for event in read_chunk(folder.journal(attempt), 0, 1 << 20).events:
                for tag, value in event.by_tag().items() if isinstance(event, Scalars) else ():
                    points.setdefault(tag, []).append((event.step, value))
        return points

    def read_status(self, backend, context):
        return read_run(self.mirror(backend, context)).status

    def mirror(self, backend, context):
        return Store(backend.store).mirror(context.run_id, "mirrors")


@pytest.mark.slow
class TestDvclive(BackendConformance):
    holds_one_run = True
    test_the_status_is_the_true_one = None  # DVCLive has none

    def make_backend(self, folder):
        return DvcliveBackend()

    def read_points(self, backend, context):
        return dvclive_points(backend.dir)


@pytest.mark.slow
class TestClearML(BackendConformance):
    def make_backend(self, folder):
        return ClearMLBackend()

    def read_points(self, backend, context):
        return clearml_sessions.clearml_points(*clearml_sessions.sessions(context.run_id))

    def read_status(self, backend, context):
        return clearml_sessions.parameters(clearml_sessions.sessions(context.run_id)[-1])["hookline/status"]
