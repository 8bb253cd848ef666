import math
from xml.etree import ElementTree

import pytest
from PIL import Image

from loggers.charts import plot_curves, plot_runs
from loggers.charts.panels import PALETTE
from loggers.errors import ArgumentError, HooklineError
from tests.support.written_runs import row, training, write_run

ODD_NAME = "_$x^$ <b>&\x1b"


@pytest.fixture
def work(tmp_path):
    write_run(tmp_path / "work", "a", training(last=150), name="first")
    write_run(tmp_path / "work", "a", training(101), name="first")
    write_run(tmp_path / "work", "b", [row(1, loss=1), row(2, loss=math.nan)], name=ODD_NAME)
    return tmp_path / "work"


def texts(path):
    return {node.text for node in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")}


def test_an_svg_has_the_panels_the_marks_and_the_names_as_text(work):
    found = texts(plot_runs(work, "out/runs.svg"))
    assert {"Learning rate", "Momentum", "train/loss", "val/accuracy", "first", "_$x^$ <b>&\ufffd"} <= found
    assert {"end of warm-up", "resume", "NaN or Inf"} <= found
    assert "train/grad_norm" not in found


def test_tags_axis_and_log_scale_can_be_chosen(work, caplog):
    found = texts(plot_runs([work], "p.svg", tags=["learning_rate"], axis="epoch", log=["learning_rate"]))
    assert {"epoch", "1e-5"} <= found
    assert "Momentum" not in found
    assert "recorded no epoch" in caplog.text


def test_a_png_has_a_colour_for_each_label():
    curves = {
        label: {"learning_rate": ([1, 2, 3], [2e-7, rate, 0])} for label, rate in (("a", 1e-7), ("b", 0))
    }
    with Image.open(plot_curves(curves, "p.PNG")) as image:
        colours = {"#{:02x}{:02x}{:02x}".format(*colour[:3]) for _, colour in image.getcolors(1 << 20)}
    assert colours & set(PALETTE) == set(PALETTE[:2])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("log", [[], ["val/ppl"]])
def test_a_value_near_the_largest_float_is_drawn(log, caplog):
    assert "val/ppl" in texts(plot_curves({"a": {"val/ppl": ([1, 2], [20, 1.7e308])}}, "p.svg", log=log))
    assert "beyond 1e+200" in caplog.text


def test_param_groups_get_a_key_and_tiny_rates_a_readable_axis():
    curves = {"learning_rate/head": ([1, 2], [2e-7, 0]), "learning_rate/body": ([1, 2], [1e-7, 0])}
    assert {"head", "body", "2e-7"} <= texts(plot_curves({"a": curves}, "p.svg"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "p.jpg"}, r"\.png, \.svg, \.pdf or \.html"),
        ({"axis": "epochs"}, "Did you mean 'epoch'"),
        ({"tags": ["train/los"]}, "Did you mean 'train/loss'"),
        ({"log": ["train/grad_norm"]}, "is not drawn. Name it with --tag"),
        ({"smoothing": -1}, "percentage"),
    ],
)
def test_a_bad_argument_is_named_and_writes_nothing(work, tmp_path, options, message):
    with pytest.raises(ArgumentError, match=message):
        plot_runs(work, **{"out": "p.png"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["work"]


def test_nothing_to_plot_and_nowhere_to_write_are_explained(tmp_path):
    with pytest.raises(ArgumentError, match="nothing to plot"):
        plot_curves({"a": {}}, "p.png")
    (tmp_path / "file").touch()
    with pytest.raises(HooklineError, match="cannot write"):
        plot_curves({"a": {"momentum": ([1], [0.9])}}, "file/p.svg")
