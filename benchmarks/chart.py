"""Draws the ResNet-50 suite: `python -m benchmarks.chart results.json chart.svg`."""

import argparse
import json
import pathlib

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.ops.report import total_milliseconds

_LABELS = {
    "torch": "PyTorch, eager",
    "flax": "Flax",
    "xla": "this project: xla",
    "cudnn": "this project: cudnn",
    "graph": "cuDNN graph API",
    "split": "this project: split kernels",
    "auto": "this project: default",
    "floor": "floor: each tensor moved once",
}
_COLOURS = {"auto": "#1f6fb2", "floor": "#d9d9d9"}


def draw(results: dict) -> Figure:
    rows = results["suites"]["resnet50"]
    totals = {name: total for name in _LABELS if (total := total_milliseconds(rows, name))}
    names = sorted(totals, key=totals.__getitem__)
    figure = Figure(figsize=(8, 1.2 + 0.33 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [_LABELS[name] for name in names],
        [totals[name] for name in names],
        color=[_COLOURS.get(name, "#9aa5b1") for name in names],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.margins(x=0.08)
    axes.set_xlabel("milliseconds, forward plus backward (shorter is better)")
    axes.spines[["top", "right"]].set_visible(False)
    layers, device = sum(row["layers"] for row in rows), results["machine"]["device"]
    figure.suptitle(f"ResNet-50's {layers} batch norms, batch 128, bfloat16, {device}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=pathlib.Path, help="from `python -m benchmarks.ops`")
    parser.add_argument("chart", type=pathlib.Path, help="an .svg or .png file")
    arguments = parser.parse_args()
    with rc_context({"svg.fonttype": "none"}):
        draw(json.loads(arguments.results.read_text())).savefig(arguments.chart, dpi=150)


if __name__ == "__main__":
    main()
