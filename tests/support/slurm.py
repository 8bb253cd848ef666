"""A SLURM cluster of one node, as two plain processes on loopback, with all its files in one folder."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.native_stack import ROOT, free_ports
from tests.support.torchrun import LOOPBACK

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=normal Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, folder):
        self.folder, self.daemons = folder, []
        host = socket.gethostname().partition(".")[0]
        assert socket.gethostbyname(host).startswith("127."), (
            f"SLURM would listen on the address of {host}, without a login. Map it to 127.0.0.1 in /etc/hosts."
        )
        config = folder / "slurm.conf"
        config.write_text(
            CONFIG.format(host=host, ports=free_ports(2), user=getpass.getuser(), folder=folder)
        )
        self.settings = {
            "SLURM_CONF": str(config),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]),
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": LOOPBACK,
        }

    @property
    def environment(self):
        """Without the variables of a real cluster that the tests may be running on."""
        own = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_")
        return {name: value for name, value in os.environ.items() if not name.startswith(own)} | self.settings

    def start(self):
        for name in ("state", "spool"):
            (self.folder / name).mkdir()
        for daemon in ("slurmctld", "slurmd"):
            program = shutil.which(daemon, path=self.settings["PATH"])
            assert program, "SLURM is not installed. On Debian: apt-get install slurmctld slurmd slurm-client"
            with (self.folder / f"{daemon}.log").open("ab") as log:
                options = {"env": self.environment, "cwd": self.folder, "stdin": subprocess.DEVNULL}
                self.daemons.append(subprocess.Popen([program, "-D"], stdout=log, stderr=log, **options))
        self.wait_for(lambda: self.run("sinfo", "-h", "-o", "%t", check=False) == "idle", "an idle node")

    def stop(self):
        try:
            if len(self.daemons) == 2 and all(daemon.poll() is None for daemon in self.daemons):
                self.cancel_all()
        finally:
            for daemon in self.daemons:
                daemon.terminate()
            for daemon in self.daemons:
                daemon.wait()

    def cancel_all(self):
        if jobs := self.run("squeue", "-h", "-o", "%F").split():
            self.run("scancel", *jobs, check=False)
            self.wait_for(lambda: not self.run("squeue", "-h"), "an empty queue")

    def run(self, *command, check=True):
        done = subprocess.run([*map(str, command)], env=self.environment, capture_output=True, text=True)
        assert not (check and done.returncode), f"{command}: {done.stderr}"
        return done.stdout.strip()

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", *arguments)

    def states(self, job):
        """One for each task of an array."""
        return set(self.run("squeue", "-h", "--states=all", "-j", job, "-o", "%T").split())

    def restarts(self, job):
        return int(self.run("squeue", "-h", "--states=all", "-j", job, "-O", "RestartCnt"))

    def wait_for_requeue(self, job, restarts):
        self.wait_for(lambda: (self.restarts(job), self.states(job)) == (restarts, {"PENDING"}), "a requeue")

    def start_again(self, job):
        """Skips the two minutes that a requeued job waits. A start in the second of its end would be refused."""
        self.run("scontrol", "update", "job", job, "StartTime=now+2")

    def finish(self, job):
        self.wait_for(
            lambda: not self.states(job) & {"PENDING", "RUNNING", "COMPLETING"}, f"the end of {job}"
        )
        assert self.states(job) == {"COMPLETED"}, self._logs()

    def wait_for(self, condition, what):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}\n{self._logs()}"
            time.sleep(0.2)

    def _logs(self):
        logs = [*self.folder.glob("*.log"), *Path.cwd().glob("slurm-*.out")]
        return "\n".join(f"--- {log.name}\n{log.read_text()[-3000:]}" for log in logs)
