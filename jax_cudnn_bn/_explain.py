"""Says which backend would run each pass of a call, without running it."""

import dataclasses
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_cudnn_bn import _arguments, _autodiff, _layout, _passes, _select, config
from jax_cudnn_bn._backends.interface import Pass
from jax_cudnn_bn._collectives import Replicas
from jax_cudnn_bn._options import Options, only, without
from jax_cudnn_bn._problem import Problem
from jax_cudnn_bn._select import Choice
from jax_cudnn_bn._shards import Shards

_ARRAYS = ("scale", "bias", "mean", "var", "residual", "mask")
_SETTINGS = ("kernel_layout", "autotune", "workspace_limit", "forward_mode")
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What runs a call. Print it.

    Attributes:
      passes: in order, each with its `backend` and the `reasons` why the others do not run it.
      error: the message of the `UnsupportedError` that the call would raise, if any.
    """

    subject: str
    passes: dict[Pass, Choice]
    notes: tuple[str, ...]
    error: str | None = None

    @property
    def backends(self) -> frozenset[str]:
        return frozenset(choice.backend for choice in self.passes.values())

    def __str__(self) -> str:
        lines = [self.subject]
        for pass_, choice in self.passes.items():
            lines.append(f"  {pass_}: {choice.backend}")
            lines += [f"    not {name}: {why}" for name, why in sorted(choice.reasons.items())]
        if self.error:
            lines.append(f"  raises UnsupportedError: {self.error}")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


def explain(x: Any, *, training: bool = True, platform: str | None = None, **options: Any) -> Plan:
    """Which backend runs each pass of a call and of its gradient, and why the others do not.

    Args:
      x: an array or a `jax.ShapeDtypeStruct`. Its sharding counts.
      training: whether the call is `batch_norm_training` or `batch_norm_inference`.
      platform: "cpu", "cuda", "rocm" or "tpu"; that of JAX's default backend if None.
      **options: the call's keyword arguments, and any setting. `residual=True` stands for an array
        like x. `axis_name` is taken for a mesh axis of several devices.
    """
    platform = _platform(platform)
    given = {"x": x} | only(options, *_ARRAYS)
    if isinstance(given.get("residual"), bool) and given.pop("residual"):
        given["residual"] = x
    replicas = Replicas(() if options.get("axis_name") is None else (options["axis_name"],))
    keywords = without(options, *_ARRAYS, *_SETTINGS, "axis_name", "axis_index_groups")
    with config.override(**only(options, *_SETTINGS)):
        problem, call = _describe(given, training=training, **keywords)

    site = _passes.Site(platform, replicas=replicas)
    if isinstance(sharding := getattr(x, "sharding", None), NamedSharding):
        shards = Shards.of(problem, sharding.mesh, sharding.spec)
        site = dataclasses.replace(site, shards=shards.replicas(*problem.reduced_axes))

    passes: dict[Pass, Choice] = {}
    wanted: list[Pass] = ["forward", "backward"] if training else ["normalise", "gradient_sums"]
    error = None
    try:
        for pass_ in wanted[: 1 if call.settings.forward_mode else 2]:
            passes |= _passes.plan(pass_, problem, call, site)
    except _select.UnsupportedError as refusal:
        error = str(refusal)
    subject = (
        f"batch_norm_{'training' if training else 'inference'} of {problem.dtype}"
        f"{list(problem.shape)}, channel axes {problem.channel_axes}, on {platform}"
    )
    return Plan(subject, passes, _notes(problem, call, passes), error)


def _platform(platform: str | None) -> str:
    if platform is None:
        return _select.platform_of(jax.local_devices()[0])
    if platform not in (*_PLATFORMS, "gpu"):
        raise ValueError(f"platform must be None or one of {_PLATFORMS}; got {platform!r}.")
    return "cuda" if platform == "gpu" else platform


def _describe(given: dict[str, Any], **keywords: Any) -> tuple[Problem, Options]:
    found = []

    def prepare(given: dict[str, Any]) -> None:
        arrays, options = _arguments.prepare(given, **keywords)
        first: Pass = "forward" if options.training else "normalise"
        options = _autodiff.for_backward(first, options.problem(arrays), options)
        found.append((options.problem(arrays), options))

    jax.eval_shape(prepare, given)
    return found[0]


def _notes(problem: Problem, options: Options, passes: dict[Pass, Choice]) -> tuple[str, ...]:
    notes = []
    backends = {choice.backend for choice in passes.values()}
    handover = _layout.Handover.of(problem, options)
    if backends - {"xla"} and handover.order != tuple(sorted(handover.order)):
        notes.append(f"The kernels get x's axes in the order {handover.order}.")
    if "cudnn" in backends and options.training:
        cudnn: Any = _select.backend("cudnn")
        plan = cudnn.training_plan(handover.problem)
        notes.append(f"cuDNN runs in {plan.algorithm} mode (fusion: {plan.fusion}).")
    if options.settings.autotune:
        notes.append("This is the fixed rule's choice; autotune may replace it with a faster one.")
    if options.settings.forward_mode:
        notes.append("Under forward_mode, all derivatives use the formula (xla).")
    elif options.training:
        notes.append("Higher derivatives, and those of the statistics, use the formula (xla).")
    else:
        notes.append("The input gradient and higher derivatives use the formula (xla).")
    return tuple(notes)
