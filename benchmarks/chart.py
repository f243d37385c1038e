"""Draws the published whole-model results: `python -m benchmarks.chart docs/models.svg`."""

import argparse
import pathlib
from collections.abc import Callable, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import published
from benchmarks.published import Row

_BATCH = "128"
_LABELS = {
    "resnet50": "ResNet-50, Linen",
    "resnet50_default_dtype": "The same, norm's default dtype",
    "resnet50_float32": "ResNet-50 in float32",
    "resnet50_float16": "ResNet-50 in float16",
    "resnet50_stored_bfloat16": "ResNet-50, stored in bfloat16",
    "resnet50_stored_float16": "ResNet-50, stored in float16",
    "haiku_resnet50": "ResNet-50, Haiku",
    "keras_resnet50": "ResNet-50, Keras",
    "resnet18": "ResNet-18, Equinox",
    "resnet18_module": "The same, vmap outside fuse",
    "small_resnet": "ResNet-18 at 32×32 in float32, Linen",
    "mobilenet_v2": "MobileNetV2, NNX",
    "mobilenet_v2_float32": "MobileNetV2 in float32, NNX",
    "mobilenet_v2_float16": "MobileNetV2 in float16, NNX",
    "mobilenet_v3": "MobileNetV3-Large, NNX",
    "efficientnet_b0": "EfficientNet-B0, NNX",
    "conformer": "Conformer convolutions, Linen",
    "unet": "U-Net, Linen",
    "densenet121": "DenseNet-121, Linen",
    "yolo": "YOLOv8-like backbone, Linen",
    "pointnet": "PointNet in float32, Linen",
    "resnet50_group_norm": "ResNet-50 with group norm, Linen",
    "diffusion_unet": "Diffusion U-Net, Linen",
    "diffusion_unet_float32": "Diffusion U-Net in float32",
    "latent_decoder": "Latent decoder, Linen",
}
_GAIN, _LOSS, _NOTE = "#1f6fb2", "#c8553d", "#6b7280"


def _speed(row: Row) -> float:
    return float(row["original_ms"]) / float(row["fused_ms"])


def _memory(row: Row) -> float:
    return float(row["memory_ratio"])


_PANELS: list[tuple[str, str, Callable[[Row], float]]] = [
    ("Training\nspeed", "training", _speed),
    ("Fine-tuning\nspeed", "finetuning", _speed),
    ("Inference\nspeed", "inference", _speed),
    ("Training memory\n(less is better)", "training", _memory),
]


def draw(rows: Sequence[Row], device: str) -> Figure:
    rows = [row for row in rows if device in row["device"] and row["batch"] == _BATCH]
    if not rows:
        raise ValueError(f"no model has a published result on {device!r} at batch {_BATCH}")
    models = sorted({row["model"] for row in rows}, key=list(_LABELS).index)
    figure = Figure(figsize=(9, 1.3 + 0.3 * len(models)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (title, phase, ratio_of) in zip(panels, _PANELS, strict=True):
        ratios = {row["model"]: ratio_of(row) for row in rows if row["phase"] == phase}
        _draw_panel(axes, [ratios.get(model) for model in models], ratio_of is _speed)
        axes.set_title(title, fontsize="medium")
    panels[0].set_yticks(range(len(models)), [_LABELS[model] for model in models])
    panels[0].set_ylim(len(models) - 0.4, -0.6)
    figure.suptitle(
        f"With fuse, relative to the same model without it ({device}, bfloat16 unless stated)"
    )
    return figure


def _draw_panel(axes: Axes, ratios: Sequence[float | None], more_is_better: bool) -> None:
    for place, ratio in enumerate(ratios):
        if ratio is None:
            axes.text(0.04, place, "not timed", va="center", color=_NOTE, fontsize="small")
            continue
        loses = round(ratio, 2) < 1 if more_is_better else round(ratio, 2) > 1
        bar = axes.barh(place, ratio, color=_LOSS if loses else _GAIN)
        axes.bar_label(bar, [f"{ratio:.2f}×"], padding=4, backgroundcolor="white", fontsize="small")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, 1.45 * max([1, *filter(None, ratios)]))
    axes.set_xticks([0, 1])
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("chart", type=pathlib.Path, help="an .svg or .png file")
    parser.add_argument("--device", default="H100", help="a part of the GPU's name")
    arguments = parser.parse_args()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = draw(published.MODELS.read(), arguments.device)
        figure.savefig(arguments.chart, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
