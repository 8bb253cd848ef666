"""A loopback stand-in for W&B's service. It shows what the real SDK sends, not what the real service keeps."""

import gzip
import json
import re
from collections import defaultdict

from tests.support.loopback import LoopbackServer


class WandbStandIn(LoopbackServer):
    """A GraphQL operation `Name` is answered by the method `on_Name`; `fault` is an HTTP status for everything."""

    def __init__(self):
        super().__init__()
        self.fault = None
        self.history = defaultdict(dict)
        self.summaries = {}
        self.configs = {}
        self.exit_codes = {}
        self.runs = set()

    @property
    def environment(self):
        return {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0123456789" * 4}

    def rows(self, run_id):
        return [json.loads(line) for _, line in sorted(self.history[run_id].items())]

    def answer(self, method, path, headers, body):
        if self.fault:
            return self.fault, {}, b"injected fault"
        if headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        reply = {}
        if path == "/graphql":
            request = json.loads(body)
            name = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
            handler = getattr(self, f"on_{name[1] if name else ''}", lambda variables: {})
            reply = {"data": handler(request.get("variables") or {})}
        elif path.endswith("/file_stream"):
            self._stream(path.split("/")[-2], json.loads(body))
        return 200, {"Content-Type": "application/json"}, json.dumps(reply).encode()

    def _stream(self, run_id, request):
        files = request.get("files") or {}
        if chunk := files.get("wandb-history.jsonl"):
            self.history[run_id].update(enumerate(chunk["content"], chunk["offset"]))
        if chunk := files.get("wandb-summary.json"):
            self.summaries[run_id] = chunk["content"][-1]
        if request.get("complete"):
            self.exit_codes[run_id] = request["exitcode"]

    def on_Viewer(self, variables):
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}}

    def on_UpsertBucket(self, variables):
        name = variables.get("name") or variables["id"]
        self.runs.add(name)
        self.configs[name] = variables.get("config") or self.configs.get(name, "{}")
        project = {
            "id": "1",
            "name": variables.get("project") or "project",
            "entity": {"id": "1", "name": "team"},
        }
        bucket = {"id": name, "name": name, "displayName": variables.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.history[name])}}}

    def on_RunResumeStatus(self, variables):
        name, bucket = variables["name"], None
        if name in self.runs:
            lines = [line for _, line in sorted(self.history[name].items())]
            bucket = {
                "id": name,
                "name": name,
                "config": self.configs[name],
                "summaryMetrics": self.summaries.get(name, "{}"),
                "historyLineCount": len(lines),
                "historyTail": json.dumps(lines[-1:]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
        return {
            "model": {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}, "bucket": bucket}
        }

    def on_CreateRunFiles(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
