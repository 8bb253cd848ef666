"""Random kills, outages and resumes, then a count of every point: `python -m tests.chaos --rounds 100`.

The seed fixes what happens and when; how far the processes have come by then is up to the machine.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from loggers import RunRecord, read_run
from loggers._util.offline import OFFLINE_ENVIRONMENT
from loggers.journal.folder import RunFolder
from loggers.store import Store
from tests.support.loopback import wait_until
from tests.support.mlflow_server import FaultyProxy, MlflowServer
from tests.support.readback import (
    mlflow_points,
    mlflow_runs,
    points_of_wandb_rows,
    tensorboard_view,
    wandb_points,
)
from tests.support.trainer import Trainer, hookline, is_gone, kill
from tests.support.trainer_script import WIDE_NAMES
from tests.support.wandb_server import WandbStandIn

ENDINGS = ["kill trainer", "kill both", "sigterm", "exception"]
FAULTS = ["kill courier", "kill courier", "outage", "lost reply", "recovery"]
STATUS = {"finish": "FINISHED", "exception": "FAILED"}
WIDE_EVERY = 7
"""At such steps the row is wide, with the loss under 70 more names."""


class Round:
    def __init__(self, seed, folder, server, proxy, wandb):
        self.random = random.Random(seed)
        self.work_dir, self.server, self.proxy, self.wandb = folder / "work", server, proxy, wandb
        self.is_online = self.random.random() < 0.5
        self.env = wandb.environment if self.is_online else {}
        self.backends = {
            "tensorboard": {},
            "mlflow": {"tracking_uri": proxy.url},
            "wandb": {"checkpoints": None} if self.is_online else {},
            "store": {"store": str(folder / "store")},
        }
        self.expected = {}
        self.tally = Counter()

    def play(self, stack):
        resume, attempts, trainers = None, self.random.randint(1, 3), []
        for attempt in range(1, attempts + 1):
            trainer = Trainer(
                self.work_dir,
                self.backends,
                self.env,
                resume=resume,
                seconds=0.02,
                timeout=5,
                wide_every=WIDE_EVERY,
            )
            trainers.append(stack.enter_context(trainer))
            first = resume["step"] if resume else 0
            trainer.reach(first + 10)
            for _ in range(self.random.randint(1, 3)):
                time.sleep(self.random.uniform(0.2, 3.0))
                self.strike(trainer, self.random.choice(FAULTS))
            self.ending = self.random.choice(ENDINGS + ["finish"] * 4 * (attempt == attempts))
            self.end(trainer)
            self.expected = {step: value for step, value in self.expected.items() if step <= first}
            self.expected |= {step: 100 * step + attempt for step in trainer.steps}
            step = self.random.choice([step for step in trainer.steps if step % 10 == 0])
            resume = {"run": trainer.folder.path.name, "attempt": attempt, "step": step}
        self.tally["resumes"] += attempts - 1
        self.proxy.fault = self.wandb.fault = None
        self.proxy.lose_reply_to.clear()
        result = hookline("sync", self.work_dir, env=self.env)
        assert result.returncode == 0, result.stdout + result.stderr
        wait_until(
            lambda: all(is_gone(each) for t in trainers for each in t.family()), "every process to leave"
        )

    def strike(self, trainer, fault):
        self.tally[fault] += 1
        if fault == "kill courier":
            kill([trainer.courier()])
        elif fault == "outage":
            self.proxy.fault = self.random.choice(["down", "slow", 429, 500, 503])
            self.wandb.fault = self.random.choice([None, 503])
        elif fault == "lost reply":
            self.proxy.lose_reply_to += ["runs/create", "log-batch", "log-batch"]
        else:
            self.proxy.fault = self.wandb.fault = None

    def end(self, trainer):
        self.tally[self.ending] += 1
        courier = trainer.courier()
        if self.ending in ("finish", "exception"):
            trainer.order("finish" if self.ending == "finish" else "raise")
        else:
            trainer.signal(signal.SIGTERM if self.ending == "sigterm" else signal.SIGKILL)
        if self.ending == "kill both":
            kill([courier])
        trainer.wait()

    def check(self):
        record, client = read_run(self.work_dir), self.server.client()
        journal = list(zip(*record.scalars("train/loss"), strict=True))
        # A kill can fall between the journal's write and the trainer's report of it.
        assert journal[: len(self.expected)] == sorted(self.expected.items())
        assert len(journal) - len(self.expected) <= 1
        wide = [point for point in journal if point[0] % WIDE_EVERY == 0]
        wanted = {"train/loss": journal} | {f"train/{name}": wide for name in WIDE_NAMES}
        in_tensorboard = tensorboard_view(self.work_dir / "tf_logs")
        assert {tag: in_tensorboard[tag] for tag in wanted} == wanted
        mirror = Store(self.backends["store"]["store"]).mirror(record.id, self.work_dir.parent / "mirror")
        for read in (record, RunRecord(RunFolder(mirror))):
            assert {tag: list(zip(*read.scalars(tag), strict=True)) for tag in wanted} == wanted
        (mlflow_run,) = mlflow_runs(client, record.id)
        assert mlflow_run.info.status == STATUS.get(self.ending, "KILLED")
        entry = json.loads(mlflow_run.data.tags["hookline.checkpoint.last"])
        uploaded = Path(
            client.download_artifacts(mlflow_run.info.run_id, entry["path"], self.work_dir.parent)
        )
        assert json.loads(uploaded.read_text())["step"] == entry["step"] == record.checkpoints[-1].step
        in_wandb = (
            points_of_wandb_rows(self.wandb.rows(record.id))
            if self.is_online
            else wandb_points(self.work_dir)
        )
        for name, points in {
            "mlflow": mlflow_points(client, mlflow_run.info.run_id),
            "wandb": in_wandb,
        }.items():
            for tag, logged in wanted.items():
                counts = Counter(points[tag])  # these two keep abandoned tails as well
                assert not [point for point in logged if point not in counts], f"{name} lost points of {tag}"
                assert max(counts.values()) == 1, f"{name} has doubles of {tag}"
        self.tally["steps checked"] += len(journal)


def run_round(seed, folder, server):
    with FaultyProxy(server) as proxy, WandbStandIn() as wandb, ExitStack() as stack:
        chaos = Round(seed, folder, server, proxy, wandb)
        chaos.play(stack)
        chaos.check()
    return chaos.tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    arguments = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="hookline-chaos-"))
    os.environ.update(OFFLINE_ENVIRONMENT, XDG_CONFIG_HOME=str(root), WANDB_DATA_DIR=str(root))
    total = Counter()
    with MlflowServer(root) as server:
        for seed in range(arguments.seed, arguments.seed + arguments.rounds):
            print(f"round {seed} in {root / str(seed)}", flush=True)
            total += run_round(seed, root / str(seed), server)
    print(f"{arguments.rounds} rounds, no point lost or doubled: {dict(total)}")


if __name__ == "__main__":
    main()
