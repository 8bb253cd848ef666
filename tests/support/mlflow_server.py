"""A real `mlflow server` on loopback, and a proxy in front of it that injects faults."""

import http.client
import os
import signal
import subprocess
import sys
import threading
import time

from tests.support.loopback import LoopbackServer, free_port, wait_until


class MlflowServer:
    def __init__(self, folder, store_uri=None):
        self.folder = folder
        self.store_uri = store_uri or f"sqlite:///{folder}/mlflow.db"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--workers", "1", "--backend-store-uri", self.store_uri]
        command += ["--artifacts-destination", f"{self.folder}/artifacts"]
        with open(f"{self.folder}/server.log", "ab") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
                stdout=log,
                stderr=log,
                process_group=0,
            )
        wait_until(self._is_up, "the MLflow server", timeout=240)
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def _is_up(self):
        assert self.process.poll() is None, f"see {self.folder}/server.log"
        try:
            return self.request("GET", "/health")[0] == 200
        except OSError:
            return False

    def request(self, method, path, headers=(), body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, {"Content-Type": reply.getheader("Content-Type", "text/plain")}, reply.read()
        finally:
            connection.close()

    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.url)


class FaultyProxy(LoopbackServer):
    """`fault` is None, "down", "frozen", "slow" or an HTTP status. Each of `lose_reply_to` is served, unanswered.

    `hold` has, by the end of a path, a function that is called before the next such request is served.
    """

    def __init__(self, server, fault=None):
        super().__init__()
        self.server = server
        self.fault = fault
        self.lose_reply_to = []
        self.hold = {}
        self.faults_served = 0
        self.authorizations = []
        self._closed = threading.Event()

    def answer(self, method, path, headers, body):
        self.authorizations.append(headers.get("Authorization"))
        fault = self.fault
        self.faults_served += fault is not None
        while self.fault == "frozen" and not self._closed.wait(0.05):
            pass
        if fault == "down":
            return None
        if isinstance(fault, int):
            return fault, {}, b"injected fault"
        if fault == "slow":
            time.sleep(0.5)
        if held := next((ending for ending in self.hold if path.endswith(ending)), None):
            self.hold.pop(held)()
        forwarded = {name: value for name, value in headers.items() if name.lower() != "accept-encoding"}
        reply = self.server.request(method, path, forwarded, body)
        if lost := next((ending for ending in self.lose_reply_to if path.endswith(ending)), None):
            self.lose_reply_to.remove(lost)
            return None
        return reply

    def __exit__(self, *_):
        self._closed.set()
        super().__exit__()
