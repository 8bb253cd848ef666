import json
import subprocess
import sys
import urllib.request

import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from loggers import Run
from loggers.events import Scalars
from tests.support.loopback import free_port, wait_until
from tests.support.readback import tensorboard_view
from tests.support.trainer import kill


def test_text_images_histograms_and_hparams_arrive():
    with Run("w", ["tensorboard"], config={"optimizer": {"lr": 0.1, "betas": [0.9, 0.99]}}) as run:
        run.log({"mAP (%)": 1e300, "note": "*not* <b>markup</b>"}, 4)
        run.log_image("picture", np.zeros((2, 3)))
        run.log_histogram("weights", [1, 2, 3])
    reader = EventAccumulator("w/tf_logs").Reload()
    assert reader.Scalars("train/mAP (%)")[0].value == float("inf")
    assert reader.Tensors("train/note/text_summary")[0].tensor_proto.string_val == [
        b"    *not* <b>markup</b>"
    ]
    assert [(each.step, each.width, each.height) for each in reader.Images("train/picture")] == [(4, 3, 2)]
    assert reader.Histograms("train/weights")[0].histogram_value.sum == 6
    start = parse_session_start_info_plugin_data(reader.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    assert start.hparams["optimizer.lr"].number_value == 0.1
    assert start.hparams["optimizer.betas"].string_value == "[0.9, 0.99]"


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["accumulator", "python server", "rust server"])
def test_a_resume_leaves_one_value_per_step_and_keeps_the_checkpoints_validation(reader):
    def validate(run, **values):
        run.record(Scalars(mode="val", step=run.step, values=values, between_steps=True))

    with Run("w", ["tensorboard"]) as run:
        for step in (1, 2, 3, 4):
            run.log({"loss": 1.0}, step)
            if step % 2 == 0:
                validate(run, once=float(step), again=float(step))
    with Run("w", ["tensorboard"], resume=run.state_dict() | {"step": 2}) as run:
        validate(run, again=2.0)
        run.log({"loss": 2.0}, 3)
    expected = {"train/loss": [(1, 1), (2, 1), (3, 2)], "val/once": [(3, 2)], "val/again": [(3, 2)]}
    if reader == "accumulator":
        assert tensorboard_view("w/tf_logs") == expected
        return
    port, is_fast = free_port(), str(reader == "rust server").lower()
    flags = ["--logdir=w/tf_logs", "--host=127.0.0.1", f"--port={port}", f"--load_fast={is_fast}"]
    server = psutil.Popen([sys.executable, "-m", "tensorboard.main", *flags], stderr=subprocess.DEVNULL)

    def served():
        try:
            address = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag="
            return {
                tag: [tuple(point[1:]) for point in json.load(urllib.request.urlopen(address + tag))]
                for tag in expected
            }
        except OSError:
            return None

    try:
        wait_until(lambda: (points := served()) and points["train/loss"][-1] == (3, 2), "TensorBoard")
        assert served() == expected
    finally:
        kill([*server.children(recursive=True), server])
        server.wait()


def test_attempts_that_have_no_cursor_in_common_never_overwrite_each_other():
    state = None
    for step in (1, 2, 3):
        with Run("w", ["tensorboard"], delivery="inline", resume=state) as run:
            run.log({"loss": 1.0}, step)
        state = run.state_dict()
    assert tensorboard_view("w/tf_logs") == {"train/loss": [(1, 1), (2, 1), (3, 1)]}
