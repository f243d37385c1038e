"""What the Linen, NNX and Equinox layers share: promotion, and their calls into the core."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn import _api, _subclasses
from jax_cudnn_bn._api import Moments
from jax_cudnn_bn._arguments import AxisIndexGroups, AxisName, split_activation
from jax_cudnn_bn._kernels.route import UnsupportedError
from jax_cudnn_bn._ops.activations import ActivationLike
from jax_cudnn_bn._ops.call import Surroundings

_FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def result_type(*values: Any) -> np.dtype:
    """The inexact type that arrays and types promote to, in strict mode too. Skips None."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(value for value in values if value is not None))
        return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(dtype, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer's static options."""

    axis: int | Iterable[int]
    epsilon: float
    activation: ActivationLike
    implementation: str | None
    mode: str | None
    unbiased: bool

    @classmethod
    def of(cls, layer: Any, ours: type, axis: Any, epsilon: float, mode: str = "mode") -> "Layer":
        """`mode` is the name of that option in `ours`, the class that the layer derives from."""
        names = "activation", "implementation", mode, "unbiased"
        return cls(axis, epsilon, *_subclasses.options(layer, ours, *names))

    def needs_original(self, *values: Any) -> bool:
        """Whether an array or type, such as a complex one, is for the framework's layer alone."""
        dtypes = [result_type(value) for value in values if value is not None]
        other = next((dtype for dtype in dtypes if dtype not in _FLOATS), None)
        if other is None:
            return False
        if self.implementation in ("cuda", "cudnn"):
            raise UnsupportedError(
                f"implementation={self.implementation!r} cannot run {other} data. Use 'auto'."
            )
        if self.unbiased:
            raise ValueError(f"unbiased=True is not available for {other} data. Leave it False.")
        return True

    def finish(self, y: jax.Array, residual: jax.Array | None) -> jax.Array:
        """Applies the residual and the activation to the result of the framework's layer."""
        y = y if residual is None else y + residual
        known, other = split_activation(self.activation)
        function = known or other
        return y if function is None else function(y)

    def channel_axes(self, x: Any) -> tuple[int, ...]:
        axes = tuple(self.axis) if isinstance(self.axis, Iterable) else (self.axis,)
        if not all(-x.ndim <= axis < x.ndim for axis in axes):
            raise ValueError(f"axis={self.axis!r} is out of range for x of shape {x.shape}.")
        return tuple(sorted({axis % x.ndim for axis in axes}))

    def training(
        self,
        x: Any,
        scale: Any,
        bias: Any,
        residual: Any,
        dtype: Any,
        mask: Any = None,
        axis_name: AxisName = None,
        axis_index_groups: AxisIndexGroups = None,
    ) -> tuple[jax.Array, Moments]:
        # Flax ignores the groups when there is no axis to split.
        groups = None if axis_name is None else axis_index_groups
        if isinstance(self.epsilon, jax.core.Tracer):
            batch = self.moments(x, dtype, axis_name, groups, mask)
            operands = x, scale, bias, batch.mean, batch.var, residual
            return self.inference(*operands, dtype, frozen=False, mask=mask), batch
        given = {"scale": scale, "bias": bias, "residual": residual, "mask": mask}
        return _api.train(
            {"x": _real(x, dtype), **given},
            axis_name=axis_name,
            axis_index_groups=groups,
            **self._options(x, residual, dtype),
        )

    def inference(
        self,
        x: Any,
        scale: Any,
        bias: Any,
        mean: Any,
        var: Any,
        residual: Any,
        dtype: Any,
        *,
        frozen: bool = True,
        mask: Any = None,
    ) -> jax.Array:
        """Normalises by given statistics, which come partly from x unless `frozen`."""
        options = self._options(x, residual, dtype)
        if isinstance(self.epsilon, jax.core.Tracer):  # The kernels take only a constant.
            var, options["epsilon"] = var + self.epsilon, 0
        given = {"scale": scale, "bias": bias, "mean": mean, "var": var}
        given |= {"x": _real(x, dtype), "residual": residual, "mask": mask}
        return _api.infer(given, frozen=frozen, **options)

    def moments(
        self,
        x: Any,
        dtype: Any,
        axis_name: AxisName,
        axis_index_groups: AxisIndexGroups = None,
        mask: Any = None,
    ) -> Moments:
        return _api.measure(
            {"x": _real(x, dtype), "mask": mask},
            axis=self.channel_axes(x),
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            implementation=self.implementation,
            surroundings=Surroundings(convolutions="likely"),
        )

    def blend(
        self, mean: Any, var: Any, batch: Moments, momentum: float, at_least: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        """New running statistics, promoted with the type `at_least` as in Flax."""
        mean, var = (jnp.asarray(old, result_type(old, at_least)) for old in (mean, var))
        return _api.update_running_stats(
            mean, var, batch, momentum=momentum, unbiased=self.unbiased
        )

    def _options(self, x: Any, residual: Any, dtype: Any) -> dict[str, Any]:
        return {
            "axis": self.channel_axes(x),
            "epsilon": self.epsilon,
            "activation": self.activation,
            "dtype": dtype,
            "implementation": self.implementation,
            "mode": self.mode,
            "surroundings": surroundings(self.activation is not None or residual is not None),
        }


def surroundings(has_tail: bool) -> Surroundings:
    """A layer that was given neither an activation nor a residual may be followed by them."""
    return Surroundings("memory" if has_tail else "unknown", convolutions="likely")


def _real(x: Any, dtype: Any) -> jax.Array:
    """x as a float, and in double precision if the result is."""
    return jnp.asarray(x, np.float64 if result_type(dtype) == np.float64 else result_type(x))
