"""The public functions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn_bn import _arguments
from jax_cudnn_bn._arguments import Axis, AxisIndexGroups, AxisName
from jax_cudnn_bn._kernels.route import is_left_to_xla
from jax_cudnn_bn._ops.activations import ActivationLike
from jax_cudnn_bn._ops.operands import STATS, Arrays, only
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import placement, stages
from jax_cudnn_bn._primitives.frozen import formula, keeps_primitive


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """A batch's statistics, all of one shape and type.

    Attributes:
      mean: 0 where `count` is 0.
      var: the biased variance.
      count: how many values each channel had, over all replicas.
    """

    mean: jax.Array
    var: jax.Array
    count: jax.Array


jax.export.register_pytree_node_serialization(
    Moments,
    serialized_name="jax_cudnn_bn.Moments",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def _run(primitive: stages.StagePrimitive, given: dict[str, Any], **options: Any) -> Arrays:
    options["activation"], after = _arguments.split_activation(options.get("activation"))
    arrays, call = _arguments.prepare(given, **options)
    # Where no kernel runs, a primitive of ours would only stand in other tools' way.
    is_plain = is_left_to_xla(Problem.of(call, arrays)) and not keeps_primitive.value
    run = formula if is_plain else primitive
    if after is None:
        return run(arrays, call)
    results = run(arrays, call.with_surroundings(reader="unknown"))
    return results | {"y": after(results["y"])}


def train(given: dict[str, Any], **options: Any) -> tuple[jax.Array, Moments]:
    """`batch_norm_training` for the layers, which may also say what surrounds it."""
    results = _run(stages.training, given, **options)
    return results["y"], Moments(**only(results, *STATS))


def infer(given: dict[str, Any], *, frozen: bool = True, **options: Any) -> jax.Array:
    """`batch_norm_inference` for the layers. Statistics that come from x are not `frozen`."""
    return _run(stages.inference, given, frozen=frozen, **options)["y"]


def measure(given: dict[str, Any], **options: Any) -> Moments:
    """`moments` for the layers."""
    return Moments(**stages.OF_STAGE["moments"](*_arguments.prepare(given, **options)))


def batch_norm_training(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = None,
    layout: str | None = None,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: AxisIndexGroups = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
    mode: str | None = None,
) -> tuple[jax.Array, Moments]:
    """Normalises x by its own statistics.

    `y = activation(scale * (x - mean) / sqrt(var + epsilon) + bias + residual)`

    Args:
      x: float16, bfloat16, float32 or float64.
      scale: one value per channel; None means 1.
      bias: one value per channel; None means 0.
      axis: the channel axis, or a tuple of them. All other axes are reduced.
      layout: instead of `axis`: "NHWC" for the last axis, "NCHW" for axis 1.
      epsilon: added to the variance; at least 0.
      residual: of x's shape, added before the activation.
      activation: a name such as "relu" or "gelu", or an elementwise function. One that the
        kernels do not know is applied after them.
      mask: broadcasts to x. False positions stay out of the statistics but are still normalised.
      axis_name: the vmap, shard_map or pmap axes that the statistics also span.
      axis_index_groups: splits a mesh axis into groups that each have their own statistics.
      dtype: y's type; x's by default.
      implementation: "auto", "cuda", "cudnn" or "xla"; the setting by default.
      mode: cuDNN's algorithm: "auto", "persistent" or "spatial"; the setting by default.

    Returns:
      y, and the batch's statistics in float32 (float64 for float64 input).

    Raises:
      UnsupportedError: while lowering, if a named implementation cannot run this input.
    """
    return train(
        {"x": x, "scale": scale, "bias": bias, "residual": residual, "mask": mask},
        axis=axis,
        layout=layout,
        epsilon=epsilon,
        activation=activation,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        dtype=dtype,
        implementation=implementation,
        mode=mode,
    )


def batch_norm_inference(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    axis: Axis = None,
    layout: str | None = None,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Normalises x by the given `mean` and `var`, which have gradients like any other operand.

    The other arguments are those of `batch_norm_training`.
    """
    return infer(
        {"x": x, "scale": scale, "bias": bias, "mean": mean, "var": var, "residual": residual},
        axis=axis,
        layout=layout,
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        implementation=implementation,
    )


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    axis: int | None = None,
    layout: str | None = None,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: AxisIndexGroups = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Normalises each example by the statistics of each group of neighbouring channels.

    Args:
      x: its axis 0 holds the examples. With `axis=0` it is a single one.
      scale, bias: one value per channel, or one per example and channel.
      num_groups: divides the channels. As many as there are channels give an instance norm.
      axis_name: the mapped axes over which each example is spread, if any.

    The other arguments are those of `batch_norm_training`.
    """
    if num_groups is None:
        raise TypeError("num_groups must be an integer; got None.")
    return train(
        {"x": x, "scale": scale, "bias": bias, "residual": residual, "mask": mask},
        num_groups=num_groups,
        axis=axis,
        layout=layout,
        epsilon=epsilon,
        activation=activation,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        dtype=dtype,
        implementation=implementation,
    )[0]


def moments(
    x: ArrayLike,
    *,
    axis: Axis = None,
    layout: str | None = None,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: AxisIndexGroups = None,
    implementation: str | None = None,
) -> Moments:
    """The statistics that `batch_norm_training` would return for the same arguments."""
    return measure(
        {"x": x, "mask": mask},
        axis=axis,
        layout=layout,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    )


def update_running_stats(
    mean: ArrayLike,
    var: ArrayLike,
    batch: Moments,
    *,
    momentum: ArrayLike = 0.99,
    unbiased: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Blends a batch's statistics into running ones, which keep their types.

    Args:
      mean: the running mean.
      var: the running variance.
      batch: a channel whose count is 0 keeps its old values.
      momentum: the weight of the old value, as in Flax. PyTorch's is one minus this.
      unbiased: whether to scale the batch's variance by `count / (count - 1)`, as PyTorch does.
    """
    if not isinstance(batch, Moments):
        raise TypeError(
            f"batch must be the Moments that batch_norm_training or moments returned; "
            f"got {type(batch).__name__}."
        )
    if isinstance(momentum, int | float) and not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be from 0 to 1; got {momentum!r}.")

    def blend(name: str, value: ArrayLike, new: jax.Array) -> jax.Array:
        old = _arguments.floating(name, value)
        if [n for n in old.shape if n != 1] != [n for n in new.shape if n != 1] or (
            old.ndim < new.ndim
        ):
            raise ValueError(f"{name} must have the batch's shape {new.shape}; got {old.shape}.")
        new, count = (placement.like(array, old) for array in (new, batch.count))
        wide = max(new.dtype, old.dtype, key=lambda dtype: dtype.itemsize)
        keep, take = (jnp.asarray(weight, wide) for weight in (momentum, 1 - momentum))
        blended = keep * old.astype(wide) + take * new.astype(wide)
        return jnp.where(count > 0, blended.astype(old.dtype), old)

    batch_var = batch.var
    if unbiased:
        batch_var = batch_var * (batch.count / jnp.maximum(batch.count - 1, 1))
    return blend("mean", mean, batch.mean), blend("var", var, batch_var)
