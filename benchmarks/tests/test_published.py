"""The benchmarks write the results files, and leave other rows as they are."""

import shutil
import sys

import pytest

from benchmarks import accuracy, layers, published
from benchmarks.depthwise import __main__ as depthwise
from benchmarks.depthwise import cases as depthwise_cases
from benchmarks.models import __main__ as models
from benchmarks.ops import __main__ as ops
from benchmarks.ops import cases

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(published, "FOLDER", shutil.copytree(published.FOLDER, tmp_path / "copy"))


@pytest.fixture
def run(monkeypatch):
    def run(command, arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *arguments.split()])
        command.main()

    return run


def test_a_new_run_replaces_the_whole_row_and_no_other():
    before = published.NORMS.read()
    key = {"suite": "resnet50", "layer": "a new shape"}
    published.NORMS.update([key | {"flax_us": 2, "torch_us": 3}], "first")
    published.NORMS.update([key | {"flax_us": 4}], "second")
    published.NORMS.update([key | {"flax_us": 5}], None)
    *others, row = published.NORMS.read()
    assert others == before
    assert (row["commit"], row["flax_us"], row["torch_us"]) == ("second", "4", "")


def test_every_published_row_is_one_that_a_benchmark_measures():
    for row in published.NORMS.read():
        assert row["layer"] in [case.name for case in cases.SUITES[row["suite"]]]
    for row in published.PATTERNS.read():
        assert row["layer"] in map(str, layers.SUITES[row["pattern"]])
    names = {str(each) for layer in depthwise.LAYERS for each in (layer, layer.tenfold())}
    assert {row["layer"] for row in published.DEPTHWISE.read()} <= names
    assert {row["model"] for row in published.MODELS.read()} <= set(models.MODELS)
    measured = {(label, name) for label, _, names in accuracy.inputs() for name in names}
    assert {(row["input"], row["result"]) for row in published.ACCURACY.read()} == measured


def test_the_accuracy_benchmark_publishes(run):
    run(accuracy, "--publish abc")
    rows = {(r["input"], r["result"]): r for r in published.ACCURACY.read() if r["commit"] == "abc"}
    assert float(rows["mean 1e4", "y"]["xla"]) < 5e-4 < float(rows["mean 1e4", "y"]["Flax"])


def test_the_norm_benchmark_publishes(run, monkeypatch):
    monkeypatch.setitem(cases.SUITES, "wide", [cases.Case((4, 8))])
    monkeypatch.setattr(ops.timing, "copy_bandwidth", lambda _: 1e6)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")
    run(ops, "wide --publish abc")
    row = published.NORMS.read()[-1]
    assert (row["commit"], row["layer"], row["floor_us"]) == ("abc", "4×8 bf16 relu", "320.0")
    assert float(row["flax_us"]) > 0 and float(row["auto_us"]) > 0 and not row["cudnn_us"]


def test_the_pattern_benchmark_publishes(run, monkeypatch):
    layer = layers.Layer(4, 8, 16, batch=2, phase="inference")
    monkeypatch.setitem(layers.SUITES, "fold", [layer])
    run(layers, "fold --publish abc")
    row = published.PATTERNS.read()[-1]
    assert (row["commit"], row["layer"]) == ("abc", str(layer)) and float(row["speed"]) > 0


def test_the_depthwise_benchmark_publishes_even_to_a_new_file(run, monkeypatch):
    layer = depthwise_cases.Layer((6,), 8, batch=2)
    monkeypatch.setattr(depthwise, "LAYERS", [layer])
    (published.FOLDER / published.DEPTHWISE.name).unlink(missing_ok=True)
    run(depthwise, "--contenders copy --publish abc")
    forward, backward = published.DEPTHWISE.read()
    assert (forward["layer"], backward["direction"]) == (str(layer), "backward")
    assert float(forward["copy_us"]) > 0 and not forward["fused_us"]


def test_the_chart_has_a_place_for_every_model_once_it_is_published():
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    row = published.MODELS.read()[0] | {"device": "H100", "batch": "128"}
    for names in ["unet"], list(models.MODELS):
        figure = chart.draw([row | {"model": name} for name in names], "H100")
        assert len(figure.axes[0].get_yticklabels()) == len(names)


@pytest.mark.parametrize("agrees", [True, False])
def test_the_model_benchmark_publishes_only_right_results(agrees, run, monkeypatch):
    unet = models.MODELS["unet"]
    monkeypatch.setitem(models.MODELS, "unet", lambda variant, **_: unet(variant, True))
    monkeypatch.setattr(models, "SIDE", 8)
    command = "--models unet --phases inference --variants original stock --batch 4 --publish abc"
    if agrees:
        run(models, command)
    else:
        monkeypatch.setitem(models.results.TOLERANCE, "inference", -1)
        with pytest.raises(SystemExit, match="results differ"):
            run(models, command)
    added = [row for row in published.MODELS.read() if row["commit"] == "abc"]
    assert [(row["model"], row["batch"]) for row in added] == [("unet", "4")] * agrees


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (ops, "wide --dry-run"),
        (layers, "fold --dry-run"),
        (depthwise, "--dry-run"),
        (models, "--shallow"),
        (models, "--side 32"),
        (models, "--variants original fused"),
    ],
)
def test_a_run_that_is_not_comparable_cannot_be_published(command, arguments, run, capsys):
    with pytest.raises(SystemExit):
        run(command, f"{arguments} --publish abc")
    assert "--publish" in capsys.readouterr().err.splitlines()[-1]
