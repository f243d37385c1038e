"""A drop-in replacement for `flax.linen.BatchNorm`."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_cudnn_bn import _layers, _subclasses
from jax_cudnn_bn._ops.activations import ActivationLike
from jax_cudnn_bn.config import Mode

__all__ = ["BatchNorm"]


# Linen names a module's variables after its class, so checkpoints depend on this name.
class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm` on this package's kernels, with the same arguments and variables.

    `use_fast_variance` has no effect: the variance is always computed in a stable way.

    Attributes:
      activation: a name such as `"relu"`, or an elementwise function. It is applied last.
      implementation: the backend. None takes the setting of that name.
      mode: cuDNN's algorithm. None takes the setting of that name.
      unbiased: whether the running variance gets Bessel's correction, as in PyTorch.
    """

    activation: ActivationLike = dataclasses.field(default=None, kw_only=True)
    implementation: str | None = dataclasses.field(default=None, kw_only=True)
    mode: Mode | None = dataclasses.field(default=None, kw_only=True)
    unbiased: bool = dataclasses.field(default=False, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        names = _subclasses.withdraw_fields(cls, BatchNorm)
        super().__init_subclass__(**options)
        for name in names:  # Or `setup` could not assign them.
            del cls.__dataclass_fields__[name]

    @nn.compact
    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """Returns `activation(normalised x + residual)`.

        Args:
          x: the input.
          use_running_average: whether to use the stored statistics instead of the batch's.
          mask: broadcasts to x. False positions are left out of the batch's statistics.
          residual: an array of x's shape.
        """
        norm = _layers.Layer.of(self, BatchNorm, self.axis, self.epsilon)
        if norm.needs_original(x, self.dtype, self.param_dtype):
            return norm.finish(super().__call__(x, use_running_average, mask=mask), residual)

        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = [x.shape[axis] for axis in norm.channel_axes(x)]
        state_dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, state_dtype)
        var = self.variable("batch_stats", "var", jnp.ones, shape, state_dtype)
        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        dtype = _layers.result_type(x, scale, bias, residual) if self.dtype is None else self.dtype

        if frozen:
            return norm.inference(x, scale, bias, mean.value, var.value, residual, dtype)
        if self.is_initializing():
            # The named axes need not be bound yet.
            return norm.training(x, scale, bias, residual, dtype, mask=mask)[0]
        y, batch = norm.training(
            x, scale, bias, residual, dtype, mask, self.axis_name, self.axis_index_groups
        )
        batch_dtype = _layers.result_type(
            x if self.dtype is None else self.dtype,
            jnp.float32 if self.force_float32_reductions else None,
        )
        mean.value, var.value = norm.blend(mean.value, var.value, batch, self.momentum, batch_dtype)
        return y
