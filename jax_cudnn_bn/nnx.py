"""A drop-in replacement for `flax.nnx.BatchNorm`, and `fuse` for functions that mutate modules."""

import inspect
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_cudnn_bn import _fuse, _layers, _subclasses
from jax_cudnn_bn._frameworks import nnx as _nnx
from jax_cudnn_bn._frameworks import subclass as _subclass
from jax_cudnn_bn._ops.activations import ActivationLike
from jax_cudnn_bn.config import Mode

__all__ = ["BatchNorm", "fuse"]

M = TypeVar("M")


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` on this package's kernels, with the same arguments and variables.

    `use_fast_variance` has no effect: the variance is always computed in a stable way.

    Args:
      activation: a name such as `"relu"`, or an elementwise function. It is applied last.
      implementation: the backend. None takes the setting of that name.
      mode: cuDNN's algorithm. None takes the setting of that name.
      unbiased: whether the running variance gets Bessel's correction, as in PyTorch.
    """

    def __init__(
        self,
        num_features: int,
        *,
        activation: ActivationLike = None,
        implementation: str | None = None,
        mode: Mode | None = None,
        unbiased: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_features, **options)
        backend = {"implementation": implementation, "mode": mode}
        _subclasses.store(self, BatchNorm, activation=activation, **backend, unbiased=unbiased)

    # Shows Flax's arguments in place of `**options`, without repeating them here.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            *inspect.signature(nnx.BatchNorm.__init__).parameters.values(),
            *list(inspect.signature(__init__).parameters.values())[2:-1],
        ]
    )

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
            Overrides the attribute.
          mask: broadcasts to x. False positions are left out of the batch's statistics.
          residual: an array of x's shape.
        """
        norm = _layers.Layer.of(self, BatchNorm, self.axis, self.epsilon)
        frozen = self.use_running_average if use_running_average is None else use_running_average
        # Without a choice of statistics, Flax raises the error that explains its options.
        if frozen is None or norm.needs_original(x, self.dtype, self.param_dtype, self.mean[...]):
            return norm.finish(super().__call__(x, frozen, mask=mask), residual)

        stored = (self.mean, self.var, self.scale, self.bias)
        values = (None if variable is None else variable[...] for variable in stored)
        x, mean, var, scale, bias = self.promote_dtype((x, *values), dtype=self.dtype)
        dtype = _layers.result_type(x, scale, bias, residual) if self.dtype is None else self.dtype
        if frozen:
            return norm.inference(x, scale, bias, mean, var, residual, dtype)

        y, batch = norm.training(
            x, scale, bias, residual, dtype, mask, self.axis_name, self.axis_index_groups
        )
        batch_dtype = _layers.result_type(x if self.dtype is None else self.dtype, jnp.float32)
        self.mean[...], self.var[...] = jax.lax.stop_gradient(
            norm.blend(self.mean[...], self.var[...], batch, self.momentum, batch_dtype)
        )
        return y


def fuse(fn: M, *, disable: str | Iterable[str] = ()) -> M:
    """`jax_cudnn_bn.fuse`, which here also takes a function that mutates NNX modules.

    Args:
      fn: a module, a method of one, or a function that gets its modules as arguments. Changes to
        them reach the caller, as under `nnx.jit`.
      disable: the names of patterns to leave alone.
    """
    function: Any = fn
    fused = _nnx.fuse(fn, _fuse.pattern_names(disable))
    return _nnx.Fused(function, disable) if fused is None else fused  # type: ignore[return-value]


# Stored pickles name these two.
_Fused = _nnx.Fused


def _empty_module(base: Any, disabled: frozenset[str], is_pytree: bool) -> Any:
    return _subclass.empty(base, disabled, _nnx.describe)
