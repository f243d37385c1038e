"""A drop-in replacement for `equinox.nn.BatchNorm`."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp

from jax_cudnn_bn import _layers, _subclasses
from jax_cudnn_bn._ops.activations import ActivationLike
from jax_cudnn_bn.config import Mode

__all__ = ["BatchNorm"]


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm` on this package's kernels, with the same arguments and state.

    `mode="batch"` is the faster one: `"ema"` cannot use the fused training kernels.

    Attributes:
      activation: a name such as `"relu"`, or an elementwise function. It is applied last.
      implementation: the backend. None takes the setting of that name.
      cudnn_mode: cuDNN's algorithm. None takes the `mode` setting.
      unbiased: whether the running variance gets Bessel's correction, as in PyTorch.
    """

    # Static, because one more leaf would not fit the original's checkpoints.
    activation: ActivationLike = eqx.field(static=True, default=None, kw_only=True)
    implementation: str | None = eqx.field(static=True, default=None, kw_only=True)
    cudnn_mode: Mode | None = eqx.field(static=True, default=None, kw_only=True)
    unbiased: bool = eqx.field(static=True, default=False, kw_only=True)

    def __init__(
        self,
        input_size: int,
        axis_name: Hashable | Sequence[Hashable],
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.99,
        inference: bool = False,
        dtype: Any = None,
        mode: Literal["ema", "batch", "legacy"] = "legacy",
        *,
        activation: ActivationLike = None,
        implementation: str | None = None,
        cudnn_mode: Mode | None = None,
        unbiased: bool = False,
    ) -> None:
        super().__init__(
            input_size, axis_name, eps, channelwise_affine, momentum, inference, dtype, mode
        )
        backend = {"implementation": implementation, "cudnn_mode": cudnn_mode}
        _subclasses.store(self, BatchNorm, activation=activation, **backend, unbiased=unbiased)

    def __init_subclass__(cls, **options: Any) -> None:
        _subclasses.withdraw_fields(cls, BatchNorm)
        super().__init_subclass__(**options)

    @jax.named_scope("jax_cudnn_bn.BatchNorm")
    def __call__(
        self,
        x: jax.Array,
        state: eqx.nn.State,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, eqx.nn.State]:
        """Returns `activation(normalised x + residual)` and the new state.

        Args:
          x: one example, channels first.
          state: holds the running statistics.
          key: ignored.
          inference: whether to use the running statistics alone. Overrides the attribute.
          residual: an array of x's shape.
        """
        norm = _layers.Layer.of(self, BatchNorm, 0, self.eps, "cudnn_mode")
        index: Any = self.ema_state_index if self.mode == "ema" else self.batch_state_index
        mean, var = state.get(index)
        if norm.needs_original(x, mean):
            y, state = super().__call__(x, state, inference=inference)
            return norm.finish(y, residual), state

        frozen = self.inference if inference is None else inference
        dtype = _layers.result_type(x, self.weight, self.bias, residual)
        if self.mode == "batch":
            counter: Any = self.batch_counter
            steps = state.get(counter)
            if not frozen:
                y, batch = norm.training(
                    x, self.weight, self.bias, residual, dtype, axis_name=self.axis_name
                )
                state = state.set(index, norm.blend(mean, var, batch, self.momentum))
                return y, state.set(counter, steps + 1)
            # Equinox corrects both for a start at zero, though the variance starts at one.
            with jax.numpy_dtype_promotion("standard"):
                correction = jnp.where(steps == 0, 1, 1 - self.momentum**steps)
                mean, var = mean / correction, var / correction
        elif not frozen:
            is_first: Any = self.ema_first_time_index
            batch = norm.moments(x, dtype, self.axis_name)
            first = norm.blend(jnp.zeros_like(mean), jnp.ones_like(var), batch, momentum=0.0)
            later = norm.blend(mean, var, batch, self.momentum)
            mean, var = (
                jnp.where(state.get(is_first), *pair) for pair in zip(first, later, strict=True)
            )
            state = state.set(index, (mean, var)).set(is_first, jnp.array(False))
        dtype = _layers.result_type(dtype, mean)
        y = norm.inference(x, self.weight, self.bias, mean, var, residual, dtype, frozen=frozen)
        return y, state
