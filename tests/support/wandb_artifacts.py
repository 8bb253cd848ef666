"""The W&B stand-in with artifacts: it keeps what the real SDK uploads, and serves it back."""

import json

from tests.support.wandb_server import WandbStandIn


class ArtifactStandIn(WandbStandIn):
    def __init__(self):
        super().__init__()
        self.created = []
        self.by_alias = {}
        self.objects = {}

    def answer(self, method, path, headers, body):
        if not path.startswith("/objects/"):
            return super().answer(method, path, headers, body)
        if method == "PUT":
            self.objects[path] = body
        return 200, {}, self.objects[path] if method == "GET" else b""

    def _url(self, artifact_id, name):
        return f"{self.url}/objects/{artifact_id}/{name}"

    def on_GetDefaultEntity(self, variables):
        return self.on_Viewer(variables)

    def on_ArtifactType(self, variables):
        return {"project": {"artifact": None}}

    def on_CreateArtifact(self, variables):
        self.created.append(variables["input"])
        artifact = {"id": str(len(self.created) - 1), "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def on_CreateArtifactManifest(self, variables):
        url = self._url(variables["artifactID"], "manifest")
        manifest = {"id": variables["artifactID"], "file": {"id": "1", "uploadUrl": url, "uploadHeaders": []}}
        return {"createArtifactManifest": {"artifactManifest": manifest}}

    def on_UpdateArtifactManifest(self, variables):
        reply = self.on_CreateArtifactManifest({"artifactID": variables["artifactManifestID"]})
        return {"updateArtifactManifest": reply["createArtifactManifest"]}

    def on_CreateArtifactFiles(self, variables):
        nodes = [
            {
                "uploadUrl": self._url(file["artifactID"], f"files/{file['name']}"),
                "uploadHeaders": [],
                "artifact": {"id": file["artifactID"]},
            }
            for file in variables["input"]["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def on_CommitArtifact(self, variables):
        artifact_id = variables["artifactID"]
        created = self.created[int(artifact_id)]
        for alias in [*(each["alias"] for each in created["aliases"]), f"v{artifact_id}"]:
            self.by_alias[f"{created['artifactCollectionName']}:{alias}"] = artifact_id
        return {"commitArtifact": {"artifact": {"id": artifact_id, "digest": created["digest"]}}}

    def _artifact(self, artifact_id):
        created = self.created[int(artifact_id)]
        project = {"id": "1", "internalId": "1", "name": created["projectName"], "entity": {"name": "team"}}
        sequence = {
            "__typename": "ArtifactSequence",
            "name": created["artifactCollectionName"],
            "project": project,
        }
        unset = ["description", "historyStep", "commitHash", "updatedAt"]
        return dict.fromkeys(unset) | {
            "id": artifact_id,
            "artifactSequence": sequence,
            "versionIndex": int(artifact_id),
            "artifactType": {"name": created["artifactTypeName"]},
            "metadata": created["metadata"],
            "digest": created["digest"],
            "ttlDurationSeconds": -2,
            "ttlIsInherited": False,
            "tags": [],
            "aliases": [],
            "state": "COMMITTED",
            "size": 1,
            "fileCount": 1,
            "createdAt": "2026-01-01T00:00:00",
        }

    def on_ArtifactByID(self, variables):
        return {"artifact": self._artifact(variables["id"])}

    def on_ArtifactMembershipByName(self, variables):
        membership = None
        if (artifact_id := self.by_alias.get(variables["name"])) is not None:
            artifact = self._artifact(artifact_id)
            membership = {name: artifact[name] for name in ("id", "versionIndex", "createdAt", "aliases")}
            membership |= {"artifactCollection": artifact["artifactSequence"], "artifact": artifact}
        return {"project": {"artifactCollectionMembership": membership}}

    def on_FetchArtifactManifest(self, variables):
        return {
            "artifact": {"currentManifest": {"file": {"directUrl": self._url(variables["id"], "manifest")}}}
        }

    def on_GetArtifactMembershipFileUrls(self, variables):
        artifact_id = self.by_alias[f"{variables['collection']}:{variables['alias']}"]
        names = json.loads(self.objects[f"/objects/{artifact_id}/manifest"])["contents"]
        edges = [
            {"node": {"name": name, "directUrl": self._url(artifact_id, f"files/{name}")}} for name in names
        ]
        files = {"pageInfo": {"endCursor": None, "hasNextPage": False}, "edges": edges}
        collection = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
        return {"project": {"artifactCollection": collection}}
