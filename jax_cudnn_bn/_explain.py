"""Says which backend would run each stage of a call, without running it."""

import dataclasses
from typing import Any

import jax

from jax_cudnn_bn import _arguments, _layers, config
from jax_cudnn_bn._kernels.cudnn_request import training_request
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._kernels.layout import Handover, axis_order
from jax_cudnn_bn._kernels.route import Choice, Step, UnsupportedError, obstacle_to_fusing
from jax_cudnn_bn._kernels.table import BACKENDS
from jax_cudnn_bn._ops.call import Replicas, Stage
from jax_cudnn_bn._ops.operands import only
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._running import preview

_ARRAYS = ("scale", "bias", "mean", "var", "residual", "mask")
_ARGUMENTS = (
    *("axis", "layout", "num_groups", "epsilon", "activation"),
    *("dtype", "implementation", "mode"),
)
_REPLICAS = ("axis_name", "axis_index_groups")
_SETTINGS = ("kernel_layout", "autotune", "workspace_limit", "forward_mode", "fuse")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What runs a call. Print it.

    Attributes:
      passes: in order, each with its `backend` and the `reasons` why the others do not run it.
      error: the message of the `UnsupportedError` that the call would raise, if any.
    """

    subject: str
    passes: dict[Stage, Choice]
    notes: tuple[str, ...]
    error: str | None = None

    @property
    def backends(self) -> frozenset[str]:
        return frozenset(choice.backend for choice in self.passes.values())

    def __str__(self) -> str:
        lines = [self.subject]
        for stage, choice in self.passes.items():
            lines.append(f"  {stage}: {choice.backend}")
            lines += [f"    not {name}: {why}" for name, why in sorted(choice.reasons.items())]
        if self.error:
            lines.append(f"  raises UnsupportedError: {self.error}")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


def explain(
    x: Any,
    *,
    training: bool = True,
    platform: str | None = None,
    layer: bool = False,
    **options: Any,
) -> Plan:
    """Which backend runs each stage of a call and of its gradient, and why the others do not.

    Args:
      x: an array or a `jax.ShapeDtypeStruct`. Its sharding counts.
      training: whether the call is `batch_norm_training` or `batch_norm_inference`.
      platform: "cpu", "cuda", "rocm" or "tpu"; that of JAX's default device if None.
      layer: whether a Flax or Equinox layer makes the call, outside `fuse`.
      **options: the call's keyword arguments, and any setting. `residual=True` stands for an array
        like x. `axis_name` is taken for a mesh axis of several devices. With `num_groups`, the call
        is `group_norm`.
    """
    known = (*_ARRAYS, *_ARGUMENTS, *_REPLICAS, *_SETTINGS)
    for name in options.keys() - known:
        raise TypeError(
            f"explain got the keyword {name!r}, which is neither an argument of a call nor a "
            f"setting.{config.suggestion(name, (*known, 'training', 'platform', 'layer'))}"
        )
    training = training or options.get("num_groups") is not None
    target = preview.target_for(platform, x)
    problem = _describe(x, training, layer, options)
    replicas = Replicas(() if options.get("axis_name") is None else (options["axis_name"],))
    site = Site(target, replicas=replicas)

    steps: list[Step] = []
    error = None
    try:
        first: Stage = "forward" if training else "normalise"
        found = preview.with_gradient(first, problem, site, getattr(x, "sharding", None))
        steps.extend(step for step in found if isinstance(step, Step))
    except UnsupportedError as refusal:
        error = str(refusal)
    name = f"batch_norm_{'training' if training else 'inference'}"
    subject = (
        f"{'group_norm' if problem.norm.is_per_example else name} of {problem.dtype}"
        f"{list(problem.shape)}, channel axes {problem.norm.channel_axes}, on {target.platform}"
    )
    passes = {step.stage: Choice(step.backend, step.reasons) for step in steps}
    return Plan(subject, passes, _notes(problem, {step.backend for step in steps}), error)


def _describe(x: Any, training: bool, layer: bool, options: dict[str, Any]) -> Problem:
    given = {"x": x} | only(options, *_ARRAYS)
    if isinstance(given.get("residual"), bool) and given.pop("residual"):
        given["residual"] = x
    keywords = only(options, *_ARGUMENTS)
    if layer:
        keywords["surroundings"] = _layers.surroundings(
            "activation" in keywords or "residual" in given
        )
    keywords["activation"], after = _arguments.split_activation(keywords.get("activation"))
    found = []

    def prepare(given: dict[str, Any]) -> None:
        arrays, call = _arguments.prepare(given, frozen=not training, **keywords)
        found.append(
            Problem.of(call.with_surroundings(reader="unknown") if after else call, arrays)
        )

    with config.override(**only(options, *_SETTINGS)):
        jax.eval_shape(prepare, given)
    return found[0]


def _notes(problem: Problem, backends: set[str]) -> tuple[str, ...]:
    notes = []
    order = axis_order(problem)
    if backends - {"xla"} and order != tuple(sorted(order)):
        notes.append(f"The kernels get x's axes in the order {order}.")
    if "cudnn" in backends and not problem.norm.frozen:
        request = training_request(Handover.of(problem, BACKENDS["cudnn"]).problem)
        notes.append(f"cuDNN runs in {request.algorithm} mode (fusion: {request.fusion}).")
    if backends - {"xla"} and (obstacle := obstacle_to_fusing(problem)):
        notes.append(f"XLA merges each group's sums, because {obstacle}.")
    if problem.settings.autotune:
        notes.append("This is the fixed rule's choice; autotune may replace it with a faster one.")
    if problem.settings.forward_mode:
        notes.append("Forward-mode derivatives run in plain JAX (xla).")
    if problem.norm.frozen:
        notes.append("The input gradient and higher derivatives run in plain JAX (xla).")
    else:
        notes.append("Higher derivatives, and those of the statistics, run in plain JAX (xla).")
    return tuple(notes)
