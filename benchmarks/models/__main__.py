"""Times whole steps of real models, on the framework's batch norm and on ours.

python -m benchmarks.models --compile-time --json models.json
python -m benchmarks.models --models resnet50 --phases training --kernels
python -m benchmarks.models --variants original fused fused:disable=linear,stem fused:mode=spatial
python -m benchmarks.models --variants stock stock:split=true   # As if devices shared statistics.
"""

import argparse
import concurrent.futures
import functools
import json
import os
import pathlib
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from benchmarks import published, timing
from benchmarks.models import (
    equinox_resnet,
    linen_conformer,
    linen_densenet,
    linen_diffusion,
    linen_pointnet,
    linen_resnet,
    linen_unet,
    linen_yolo,
    nnx_mobilenet,
    results,
    zoos,
)
from benchmarks.models.case import Case, Data
from benchmarks.models.model import SIDE, WITH_OUR_LAYER, Model, Phase, Variant
from jax_cudnn_bn import _timing

MODELS: dict[str, Callable[..., Model]] = {
    "resnet50": linen_resnet.resnet50,
    "resnet50_default_dtype": functools.partial(linen_resnet.resnet50, has_norm_dtype=False),
    "resnet50_float32": functools.partial(linen_resnet.resnet50, dtype="float32"),
    "resnet50_float16": functools.partial(linen_resnet.resnet50, dtype="float16"),
    "resnet50_stored_bfloat16": functools.partial(linen_resnet.resnet50_stored_in, "bfloat16"),
    "resnet50_stored_float16": functools.partial(linen_resnet.resnet50_stored_in, "float16"),
    "resnet50_group_norm": linen_resnet.resnet50_group_norm,
    "small_resnet": linen_resnet.small_resnet,
    "pointnet": linen_pointnet.pointnet,
    "yolo": linen_yolo.backbone,
    "diffusion_unet": linen_diffusion.unet,
    "diffusion_unet_float32": functools.partial(linen_diffusion.unet, dtype="float32"),
    "latent_decoder": linen_diffusion.decoder,
    "densenet121": linen_densenet.densenet121,
    "unet": linen_unet.unet,
    "mobilenet_v3": functools.partial(nnx_mobilenet.mobilenet, nnx_mobilenet.MOBILENET_V3),
    "mobilenet_v2": functools.partial(nnx_mobilenet.mobilenet, nnx_mobilenet.MOBILENET_V2),
    "mobilenet_v2_float32": functools.partial(
        nnx_mobilenet.mobilenet, nnx_mobilenet.MOBILENET_V2_FLOAT32
    ),
    "mobilenet_v2_float16": functools.partial(
        nnx_mobilenet.mobilenet, nnx_mobilenet.MOBILENET_V2_FLOAT16
    ),
    "efficientnet_b0": functools.partial(nnx_mobilenet.mobilenet, nnx_mobilenet.EFFICIENTNET_B0),
    "conformer": linen_conformer.conformer,
    "resnet18": equinox_resnet.resnet18,
    "resnet18_module": functools.partial(equinox_resnet.resnet18, fuses_module=True),
    "haiku_resnet50": zoos.haiku_resnet50,
    "keras_resnet50": zoos.keras_resnet50,
}


def parse_variant(text: str) -> tuple[str, str, dict[str, Any]]:
    """Splits `fused:mode=spatial` into itself, the variant and the settings."""
    variant, *settings = text.split(":")
    if variant not in typing.get_args(Variant):
        raise argparse.ArgumentTypeError(f"{variant!r} is none of {typing.get_args(Variant)}")
    pairs = (setting.split("=") for setting in settings)
    return text, variant, {name: {"true": True}.get(value.lower(), value) for name, value in pairs}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add(
        "--variants",
        nargs="+",
        type=parse_variant,
        default=[parse_variant(name) for name in typing.get_args(Variant)],
        help="original, stock, swapped or fused, with :setting=value or :disable=a,b; base first",
    )
    phases = typing.get_args(Phase)
    add("--phases", nargs="+", choices=phases, default=phases)
    add("--batch", type=int, default=128)
    add("--side", type=int, default=SIDE, help="the images' height and width; scales sequences")
    published.add_options(parser, "--shallow", "keep only each model's first blocks")
    add("--rounds", type=int, default=_timing.ROUNDS, help="how often each variant takes its turn")
    add("--steps", type=int, default=_timing.STEPS, help="steps in a turn")
    add("--compile-time", action="store_true", help="compile each training step again, alone")
    add("--torch", action="store_true", help="also time torch.compile's training steps")
    add("--kernels", action="store_true", help="print each step's GPU time by kernel")
    add("--hlo", type=pathlib.Path, help="a directory for the optimised programs")
    add("--json", type=pathlib.Path, help="a file for the measurements")
    arguments = parser.parse_args()
    labels = [label for label, *_ in arguments.variants]
    if arguments.publish and (labels[:2] != ["original", "stock"] or arguments.side != SIDE):
        parser.error(f"--publish needs --side {SIDE}, and variants that start with original stock")
    return arguments


def make_groups(name: str, arguments: argparse.Namespace) -> list[list[Case]]:
    """For each phase of a model, the cases to compare with each other."""
    build = functools.cache(functools.partial(MODELS[name], shallow=arguments.shallow))
    original = build("original")
    data = Data.make(original, arguments.batch, arguments.side)

    def case(phase: Phase, label: str, variant: str, options: dict[str, Any]) -> Case:
        settings = dict(options)
        disable = tuple(filter(None, settings.pop("disable", "").split(",")))
        own = functools.partial(build, variant, disable=disable)
        return Case(name, label, phase, own, settings, data)

    variants = [
        v for v in arguments.variants if original.takes_our_layer or v[1] not in WITH_OUR_LAYER
    ]
    phases = [phase for phase in arguments.phases if phase in original.phases]
    return [[case(phase, *variant) for variant in variants] for phase in phases]


def attempt(action: Callable[[Case], None], cases: Iterable[Case]) -> None:
    for case in cases:
        if not case.failed:
            with case.surviving():
                action(case)


def compile_all(cases: Sequence[Case]) -> None:
    """The first compiles alone, and XLA tunes the convolutions for all. The rest use threads."""
    first, *others = cases
    with concurrent.futures.ThreadPoolExecutor() as pool:
        attempt(Case.lower, [first])
        tuning = pool.submit(attempt, Case.compile, [first])
        attempt(Case.lower, others)
        tuning.result()
        for case in others:
            pool.submit(attempt, Case.compile, [case])


def measure(group: Sequence[Case], rounds: int, steps: int) -> None:
    attempt(Case.warm_up, group)
    runs = {index: case.step for index, case in enumerate(group) if not case.failed}
    for index, seconds in _timing.in_turns(runs, rounds, steps).items():
        group[index].record_times(seconds)
    for case in group[1:]:
        results.compare(case, group[0])


def print_kernels(case: Case) -> None:
    try:
        (timed,) = timing.device_times({0: timing.Job(lambda _: case.step())}, repeats=1).values()
    except RuntimeError as error:
        print(f"\n{case}: no profile: {error}", flush=True)
        return
    case.record["kernels_us"] = timed.kernels
    print(f"\n{case}\n{results.kernel_breakdown(timed.kernels)}", flush=True)


def save(groups: Sequence[Sequence[Case]], arguments: argparse.Namespace) -> None:
    if arguments.json is None:
        return
    records = [
        {"model": case.model_name, "phase": case.phase, "variant": case.variant, **case.record}
        for group in groups
        for case in group
    ]
    setup = {key: vars(arguments)[key] for key in ("batch", "side", "shallow", "steps")}
    everything = {"machine": timing.machine(), **setup, "results": records}
    arguments.json.write_text(json.dumps(everything, indent=1))


def write_hlo(folder: pathlib.Path, case: Case) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = str(case).translate(str.maketrans(" :=", "___"))
    (folder / f"{name}.txt").write_text(case.compiled.as_text())


def time_torch(arguments: argparse.Namespace) -> None:
    from benchmarks.models import torch_peer  # Only it needs PyTorch.

    for name in filter(torch_peer.MODELS.__contains__, arguments.models):
        sizes = arguments.batch, arguments.side, arguments.rounds, arguments.steps
        print(f"{name} training, torch.compile: {torch_peer.measure(name, *sizes):.2f} ms")


def main() -> None:
    arguments = parse_arguments()
    if arguments.torch:  # Leaves room for it.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")
    if arguments.compile_time:
        jax.config.update("jax_enable_compilation_cache", False)
    groups: list[list[Case]] = []
    for name in arguments.models:
        added = make_groups(name, arguments)
        if added:
            compile_all([case for group in added for case in group])
        for group in added:
            measure(group, arguments.rounds, arguments.steps)
            print(*results.table([group]).splitlines()[2:], sep="\n", flush=True)
            if arguments.hlo:
                attempt(functools.partial(write_hlo, arguments.hlo), group)
            published.MODELS.update(results.to_publish(group, arguments.batch), arguments.publish)
            groups.append(group)
            save(groups, arguments)

    cases = [case for group in groups for case in group]
    for case in cases:
        if arguments.compile_time and case.phase == "training":
            attempt(Case.time_compilation, [case])
            save(groups, arguments)
    # Last, because the profiler can slow down what runs after it.
    if arguments.kernels:
        attempt(print_kernels, cases)
        save(groups, arguments)

    print(f"\n{jax.devices()[0].device_kind}, batch {arguments.batch}\n{results.table(groups)}")
    if arguments.torch:
        time_torch(arguments)
    if any(case.failed or not case.record.get("matches", True) for case in cases):
        raise SystemExit("A variant failed, or its results differ from the baseline's.")


if __name__ == "__main__":
    main()
