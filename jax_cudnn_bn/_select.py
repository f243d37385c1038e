"""Which backend runs a pass, and why the others do not."""

import dataclasses
import importlib
from typing import Any, cast

from jax_cudnn_bn import _layout
from jax_cudnn_bn._backends.interface import Backend, Pass
from jax_cudnn_bn._options import Options
from jax_cudnn_bn._problem import Problem

NATIVE = ("cuda", "cudnn")


class UnsupportedError(NotImplementedError):
    """A named implementation cannot run this input."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """The backend that runs a pass, and for each of the others the reason why it does not."""

    backend: str
    reasons: dict[str, str]


def backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"jax_cudnn_bn._backends.{name}"))


def platform_of(device: Any) -> str:
    """The name that lowering gives the device's platform, where the device says just "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def why_xla_is_faster(pass_: Pass, problem: Problem, options: Options) -> str | None:
    """The `auto` rule: our kernels run every pass that they accept, except for these."""
    if pass_ == "moments":
        return None
    if not options.training:
        return "with frozen statistics, XLA fuses the formula into its neighbours"
    if options.open_ended:
        return "XLA can fuse the formula with an activation that may follow; a kernel cannot"
    # Backward has no counterpart of a pad to fuse with.
    if options.only_use == "sum" or (options.only_use and pass_ in ("forward", "normalise")):
        return f"XLA can fuse the formula with the {options.only_use} that follows; a kernel cannot"
    if _layout.has_mixed_types(problem, options):
        return "x, y and the residual differ in type, and a kernel would need casts around it"
    return None


def cudnn_is_named(options: Options) -> bool:
    settings = options.settings
    if settings.implementation == "auto":
        return settings.mode != "auto"
    return settings.implementation == "cudnn"


def cudnn_is_candidate(options: Options) -> bool:
    settings = options.settings
    return cudnn_is_named(options) or (settings.implementation == "auto" and settings.autotune)


def refusal(
    name: str, pass_: Pass, problem: Problem, options: Options, platform: str
) -> str | None:
    """Why a native backend cannot run the pass under these settings, or None."""
    seen = _layout.Handover.of(problem, options).problem
    if reason := backend(name).refusal(seen, pass_, platform):
        return reason
    if problem.partitioned:
        return (
            "XLA shards this call by itself (a mesh with Auto axes inside shard_map, beside "
            "Explicit axes, or in an export), and would gather x for a kernel"
        )
    limit = options.settings.workspace_limit
    if limit is not None:
        needed = backend(name).workspace_bytes(seen, pass_)
        if not isinstance(needed, int):
            return f"its scratch memory depends on a symbolic size, and workspace_limit is {limit}"
        if needed > limit:
            return f"it needs {needed} bytes of scratch memory, over workspace_limit={limit}"
    return None


def choose(pass_: Pass, problem: Problem, options: Options, platform: str) -> Choice:
    """For a fused pass, `xla` means that its two split passes run, each on its own choice."""
    if any(size == 0 for size in problem.shape):
        return Choice("xla", dict.fromkeys(NATIVE, "x is empty, so there is nothing to launch"))
    if options.settings.implementation == "auto":
        return _choose_by_rule(pass_, problem, options, platform)
    return _choose_named(pass_, problem, options, platform)


def _choose_named(pass_: Pass, problem: Problem, options: Options, platform: str) -> Choice:
    name = options.settings.implementation
    others = {other: f"implementation is {name!r}" for other in (*NATIVE, "xla") if other != name}
    reason = None if name == "xla" else refusal(name, pass_, problem, options, platform)
    if reason is None:
        return Choice(name, others)
    if pass_ == "gradient_sums" and not options.training:
        del others["xla"]
        return Choice("xla", others | {name: reason})
    raise UnsupportedError(
        f"implementation={name!r} cannot run the {pass_} pass for x of shape {problem.shape} and "
        f"type {problem.dtype} on {platform}: {reason.rstrip('.')}. "
        "Use implementation='auto' to let another backend run it."
    )


def _choose_by_rule(pass_: Pass, problem: Problem, options: Options, platform: str) -> Choice:
    reasons = {}
    candidates = {"cuda": why_xla_is_faster(pass_, problem, options)}
    if options.settings.mode == "auto":
        reasons["cudnn"] = "auto takes cuDNN only when a mode is named, or when autotune picks it"
    elif pass_ == "normalise" and options.training:
        reasons["cudnn"] = "auto takes cuDNN in training only for the fused passes"
    else:
        candidates = {"cudnn": None, **candidates}
    for name, objection in candidates.items():
        reason = refusal(name, pass_, problem, options, platform) or objection
        if reason is None:
            slower = {other: f"{name} comes first" for other in (*NATIVE, "xla") if other != name}
            return Choice(name, slower | reasons)
        reasons[name] = reason
    return Choice("xla", reasons)
