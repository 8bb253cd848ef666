import contextlib
import io
import shutil
import time
import zipfile
from pathlib import Path

import httpx
import pytest

from loggers import Run
from loggers.events import Artifact, Checkpoint, Destination, Image, Text
from tests.support.dashboards import dashboard
from tests.support.stores import StoreRun, blob_file, flip_a_byte, write_content
from tests.support.written_runs import row, training, write_run

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(*locations, **options):
            url = stack.enter_context(dashboard(*locations, **options))
            return stack.enter_context(httpx.Client(base_url=url, timeout=60, verify=False))

        yield start


def table(client, until=lambda listing: True):
    deadline = time.monotonic() + 60
    while True:
        listing = client.get("/api/runs").json()
        if all(run["indexed"] for run in listing["runs"]) and until(listing):
            return listing
        assert time.monotonic() < deadline, listing
        time.sleep(0.05)


def download(client, run, key):
    return client.get("/api/download", params={"run": run, "key": key})


def test_only_known_names_and_only_reading_are_answered(serve):
    client = serve(".", allowed_hosts=["Team.Example"])
    names = ["localhost:1", "[::1]:8765", "team.example", "other.example", "localhost.other.example", ""]
    statuses = [client.get("/api/runs", headers={"host": name}).status_code for name in names]
    assert statuses == [200, 200, 200, 403, 403, 403]
    assert "--allow-host" in client.get("/", headers={"host": "other.example"}).text
    assert "default-src 'self'" in client.get("/").headers["content-security-policy"]
    assert client.post("/api/runs").status_code == 405


def test_serving_writes_nothing_into_the_folder(serve, tmp_path):
    write_run("work", "a", training(last=2000, total=2000))
    StoreRun("work/store", "b").losses([1, 2])

    def files():
        return {path: path.stat().st_mtime_ns for path in Path("work").rglob("*")}

    before, client = files(), serve("work")
    assert len(table(client)["runs"]) == 2
    for route in ("view", "curves", "csv", "config", "media", "snapshots"):
        assert client.get(f"/api/{route}?run=a&run=b&panel=train/loss").status_code == 200
    assert files() == before


def test_the_table_has_progress_values_and_backlog(serve):
    owed = [Destination("mlflow", "mlflow")]
    write_run("work", "a", training(last=100), status="failed", destinations=owed)
    listing = table(serve("work"))
    [run] = listing["runs"]
    assert listing["columns"] == [
        {"tag": "train/loss", "best": "min"},
        {"tag": "val/accuracy", "best": "max"},
    ]
    assert (run["status"], run["step"], run["total"], run["best"]["val/accuracy"]) == (
        "failed",
        100,
        200,
        0.45,
    )
    assert run["backlog"]["mlflow"] >= 100


def test_a_run_in_a_work_dir_a_copy_and_a_store_shows_once(serve):
    write_run("work", "a", training())
    write_run("old-copy", "a", training(last=5))
    stored = StoreRun("store", "a")
    stored.losses([1])
    stored.checkpoint(1, b"weights")
    client = serve("store", "old-copy", "work")
    assert [(run["id"], run["step"]) for run in table(client)["runs"]] == [("a", 200)]
    assert download(client, "a", "checkpoint/1/iter_1.pth").content == b"weights"


def test_a_store_is_followed_from_before_it_exists(serve):
    url = f"memory://{Path.cwd().name}/store"
    client = serve(url)
    assert "no store" in table(client)["problems"][0]
    stored = StoreRun(url, "a")
    for steps in ([1, 2], [3]):
        stored.losses(steps)
        table(client, lambda listing, last=steps[-1]: [run["step"] for run in listing["runs"]] == [last])
        [curve] = client.get("/api/curves?run=a&panel=train/loss").json()["runs"]["a"]
        assert curve["line"]["y"] == list(range(1, steps[-1] + 1))
    [run] = table(client, lambda listing: listing["runs"][0]["best"])["runs"]
    assert (run["status"], run["best"]) == ("running", {"train/loss": 1})


def test_a_stored_folder_is_a_zip_and_a_damaged_file_is_refused(serve):
    stored = StoreRun("store", "a")
    stored.checkpoint(1, {"model.bin": b"m" * 3_000_000, "state/rng": b"r"}, name="checkpoint-1")
    flip_a_byte(blob_file("store", stored.checkpoint(2, b"small").sha256))
    flip_a_byte(blob_file("store", stored.checkpoint(3, b"l" * 3_000_000).sha256))
    client = serve("store")
    response = download(client, "a", "checkpoint/1/checkpoint-1")
    assert response.headers["content-disposition"].endswith("checkpoint-1.zip")
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        assert {name: len(archive.read(name)) for name in archive.namelist()} == {
            "model.bin": 3e6,
            "state/rng": 1,
        }
    assert "checksum" in download(client, "a", "checkpoint/2/iter_2.pth").json()["error"]
    with pytest.raises(httpx.RemoteProtocolError):
        download(client, "a", "checkpoint/3/iter_3.pth")


def test_an_overwritten_checkpoint_is_never_served_as_the_old_one(serve):
    with Run("work", ["store"]) as run:
        run.log({"loss": 1.0}, 1)
        run.log_checkpoint(write_content(Path("work/last.pth"), b"step 1"), 1)
    client = serve("work")
    assert download(client, run.id, "checkpoint/1/last.pth").content == b"step 1"
    Path("work/last.pth").write_bytes(b"step 2")
    assert "overwritten" in download(client, run.id, "checkpoint/1/last.pth").json()["error"]


def test_nothing_outside_the_given_folder_is_served(serve, tmp_path):
    private = write_content(tmp_path / "private.png", PNG + b"private")
    ways = [str(private), "../../../private.png", "link"]
    events = [
        Image(name="i", mode="val", step=step, file=way, width=1, height=1) for step, way in enumerate(ways)
    ]
    events += [Artifact(name="f", step=step, file=way) for step, way in enumerate(ways)]
    events += [Checkpoint(name="c", step=step, file=way, path=way, size=1) for step, way in enumerate(ways)]
    folder = write_run("work", "a", events)
    (folder.path / "link").symlink_to(private)
    elsewhere = write_run("elsewhere", "b", [row(1, private=1)])
    Path("work/linked-folder").symlink_to(elsewhere.path)
    Path("work/linked-file").mkdir()
    Path("work/linked-file/attempt-001.jsonl").symlink_to(elsewhere.journal(1))

    client = serve("work")
    listing = table(client)
    assert [run["id"] for run in listing["runs"]] == ["a"] and "is a link" in listing["problems"][0]
    listed = client.get("/api/snapshots?run=a").json()["a"]
    assert [item["places"] for item in listed] == [[]] * 6
    responses = [download(client, "a", item["key"]) for item in listed]
    [images] = client.get("/api/media?run=a").json()["a"]
    responses += [client.get(f"/api/item?run=a&seq={seq}") for seq in images["seqs"]]
    responses += [client.get(path) for path in ("/static/%2e%2e/server.py", "/api/config?run=../elsewhere")]
    assert len(responses) == 11
    assert all(response.is_error and PNG not in response.content for response in responses)


def test_a_checkpoint_shows_the_validation_that_followed_it(serve):
    saved = [Checkpoint(name=f"{step}.pth", step=step, file="", path="gone", size=1) for step in (1, 2)]
    write_run("work", "a", [row(1, loss=3), saved[0], row(1, "val", acc=0.5), row(2, loss=2), saved[1]])
    listed = serve("work").get("/api/snapshots?run=a").json()["a"]
    assert [each["metrics"] for each in listed] == [{"train/loss": 2}, {"val/acc": 0.5, "train/loss": 3}]


def test_superseded_media_is_left_out(serve):
    write_run("work", "a", [Text(name="t", mode="val", step=step, text="old") for step in (1, 9)])
    write_run("work", "a", [*training(6, 7), Text(name="t", mode="val", step=7, text="new")])
    client = serve("work")
    [texts] = client.get("/api/media?run=a").json()["a"]
    assert texts["steps"] == [1, 7]
    assert [client.get(f"/api/item?run=a&seq={seq}").json() for seq in texts["seqs"]] == ["old", "new"]


def test_one_bad_run_does_not_hide_the_others(serve):
    damaged = write_run("work", "a", training()).journal(1)
    damaged.write_bytes(damaged.read_bytes().replace(b'"step":7,', b'"step":?,'))
    newer = write_run("work", "b", []).journal(1)
    newer.write_bytes(newer.read_bytes().replace(b'"format":2', b'"format":99'))
    gone = write_run("work", "c", training())
    client = serve("work")
    listing = table(client)
    assert "Upgrade hookline" in listing["problems"][0]
    assert {run["id"]: len(run["problems"]) for run in listing["runs"]} == {"a": 1, "c": 0}
    shutil.rmtree(gone.path)
    view = client.get("/api/view?run=a&run=c").json()
    assert (list(view["marks"]), list(view["leftOut"])) == (["a"], ["c"])


@pytest.mark.parametrize("query", ["axis=step", "from=x", "from=5&to=1", "smoothing=99", "buckets=nan"])
def test_a_bad_parameter_is_named(serve, query):
    response = serve(".").get(f"/api/curves?{query}")
    assert response.status_code == 400
    assert query.rpartition("=")[2] in response.json()["error"]
