"""FSDP2 on gloo ranks. The measure is one plain process that trains on the same global batches."""

import contextlib
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from loggers import Run, pull_checkpoint, read_run
from runner import CheckpointError, find_latest_checkpoint, load_checkpoint
from tests.runner.sharded_ranks import loader, resumed, steady, step_styles, weights
from tests.support.torchrun import run_module, torchrun
from tests.support.training import Net, same_weights, train

SAMPLE = Path(__file__).parents[1] / "samples/checkpoint-v2.pth"
JOBS = "tests.runner.sharded_ranks"


def seen_by(result, folder, job, ranks):
    assert result.returncode == 0, result.stderr
    return [torch.load(folder / f"{job}-{rank}.pt") for rank in range(ranks)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    with contextlib.chdir(folder):
        single = weights(train(steady("one", logged=True), loader()))
    result = torchrun(JOBS, 2, folder)
    ranks = seen_by(result, folder, "two_ranks", 2)
    return SimpleNamespace(folder=folder, single=single, ranks=ranks, stderr=result.stderr)


def loaded(source, **net):
    model = Net(**net)
    load_checkpoint(model, source, strict=True)
    return dict(model.state_dict())


def without_averages(state):
    return {name: value for name, value in state.items() if not name.startswith("ema_")}


@pytest.mark.slow
class TestTwoRanks:
    def test_they_equal_one_process_in_weights_and_in_curves(self, job):
        for rank in job.ranks:
            torch.testing.assert_close(rank["steady"], job.single)
        for tag in ("train/loss", "train/grad_norm", "val/error"):
            (steps, values), (expected_steps, expected) = (
                read_run(job.folder / name).scalars(tag) for name in ("two", "one")
            )
            assert list(steps) == list(expected_steps) != []
            assert list(values) == pytest.approx(list(expected), rel=1e-4)

    def test_a_step_may_bypass_forward_or_make_its_own_updates(self, job):
        torch.testing.assert_close(job.ranks[0]["styles"], step_styles())

    def test_a_stop_and_a_resume_are_exact_with_each_ranks_own_buffers(self, job):
        for rank in job.ranks:
            assert rank["stopped"]["from"] == "iter_7.pth"
            assert same_weights(*rank["stopped"]["buffers"])
            assert same_weights(rank["stopped"]["weights"], rank["noisy"])
        assert not same_weights(*(rank["stopped"]["buffers"][0] for rank in job.ranks))

    def test_old_folders_are_pruned(self, job):
        assert sorted(os.listdir(job.folder / "stopped")) == ["iter_10.pth", "iter_12.pth", "latest.pth"]
        assert sorted(os.listdir(job.folder / "direct")) == ["last.pth", "latest.pth"]

    def test_a_background_save_holds_the_weights_of_its_own_step(self, job):
        assert same_weights(loaded(job.folder / "slow/iter_5.pth"), job.ranks[0]["at step 5"])

    def test_one_ranks_failed_write_fails_all_and_leaves_the_earlier_checkpoint(self, job):
        assert all("No space left" in rank["full disk"] for rank in job.ranks)
        assert sorted(os.listdir(job.folder / "full")) == ["iter_2.pth", "latest.pth"]

    def test_a_folder_comes_back_from_the_store_into_a_plain_model(self, job):
        expected, store = without_averages(job.ranks[0]["steady"]), job.folder / "store"
        run = read_run(job.folder / "two").id
        assert same_weights(loaded(pull_checkpoint(run, store=store).path), expected)
        assert same_weights(loaded(f"store://{run}?store={store}"), expected)
        assert same_weights(loaded(job.folder / "averaged.pth"), expected)

    @pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
    def test_torch_reads_the_weights_by_itself(self, job):
        model = Net()
        dcp.load(
            {"state_dict": model.state_dict()}, checkpoint_id=job.folder / "slow/iter_5.pth", no_dist=True
        )
        assert same_weights(model.state_dict(), job.ranks[0]["at step 5"])

    def test_a_file_resumes_on_shards_and_a_folder_in_one_process(self, job):
        torch.testing.assert_close(job.ranks[1]["from a file"], job.single)
        torch.testing.assert_close(resumed(steady("work"), job.folder / "two/iter_5.pth"), job.single)

    def test_what_needs_the_whole_model_is_refused_before_the_first_step(self, job):
        for rank in job.ranks:
            for fix, (message, steps) in rank["refusals"].items():
                assert (fix in message, steps) == (True, 0), message

    def test_a_save_on_rank_zero_alone_is_an_error(self, job):
        assert "all must call save_checkpoint" in job.ranks[0]["alone"]
        assert not (job.folder / "alone").exists()

    def test_without_a_gloo_group_the_job_still_stops_and_saves(self, job):
        assert [rank["without gloo"] for rank in job.ranks] == [4, 4]
        assert find_latest_checkpoint(job.folder / "no-gloo").name == "epoch_1.pth"
        assert "GLOO_SOCKET_IFNAME" in job.stderr

    def test_a_plain_loop_logs_dtensors_stops_on_both_ranks_and_announces_its_folder(self, job):
        record = read_run(job.folder / "plain")
        assert (record.status, list(record.scalars("train/grad_norm")[0])) == ("interrupted", [1, 2])
        assert [rank["plain"][0] for rank in job.ranks] == [2, 2]
        assert same_weights(
            loaded(pull_checkpoint(record.id, store=job.folder / "store").path), job.ranks[0]["plain"][1]
        )

    def test_four_ranks_go_on_from_them(self, job):
        for rank in seen_by(run_module(JOBS, job.folder), job.folder, "four_ranks", 4):
            torch.testing.assert_close(rank["from two"], job.single)
            torch.testing.assert_close(rank["hybrid"], job.single)
            assert same_weights(rank["again"], rank["from two"])
            assert same_weights(rank["loaded"], without_averages(job.ranks[0]["steady"]))
            assert rank["read"] == (2, 4), "a rank reads its own quarter of the 8 rows"


def test_the_second_format_still_resumes():
    torch.testing.assert_close(resumed(steady("work"), SAMPLE), weights(train(steady("one"), loader())))


def flip_a_weight(folder):
    data = (folder / "__1_0.distcp").read_bytes()
    weight = loaded(folder)["body.0.weight"][-1].numpy().tobytes()
    (folder / "__1_0.distcp").write_bytes(data.replace(weight, bytes(len(weight))))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_weight,
        lambda folder: (folder / "__1_0.distcp").unlink(),
        lambda folder: os.truncate(folder / "__0_0.distcp", 2000),
        lambda folder: os.truncate(folder / ".metadata", 100),
        lambda folder: (folder / ".metadata").unlink(),
    ],
    ids=["flipped", "lost shard", "cut shard", "cut index", "lost index"],
)
def test_a_damaged_folder_is_passed_over(damage, caplog):
    folder = shutil.copytree(SAMPLE, Path("work/iter_5.pth"))
    assert find_latest_checkpoint("work") == folder.resolve()
    damage(folder)
    assert find_latest_checkpoint("work") is None
    assert "damaged" in caplog.text
    if damage is not flip_a_weight:
        with pytest.raises(CheckpointError, match=r"iter_5\.pth"):
            loaded(folder)


def test_a_folder_that_is_still_being_written_is_not_announced(caplog):
    folder = shutil.copytree(SAMPLE, Path("step_5"), ignore=shutil.ignore_patterns(".metadata"))
    with Run("work", []) as run:
        run.log_checkpoint(folder, 5, link=True)
    assert (read_run("work").checkpoints, "still being written" in caplog.text) == ([], True)


def test_an_index_that_holds_other_objects_needs_trust():
    folder = shutil.copytree(SAMPLE, Path("downloaded"))
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.planner_data["extra"] = SimpleNamespace()
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(CheckpointError, match="weights_only=False"):
        loaded(folder)
    assert load_checkpoint(Net(), folder, strict=True, weights_only=False)["meta"]["iter"] == 5
