"""Checks a fused step with its batch split over all devices against plain JAX on one of them."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_bn as bn

_EXAMPLES_PER_DEVICE, _SIDE, _CHANNELS, _WIDE = 4, 16, 32, 128
_AXIS = "data"
# Far above rounding. Each device's examples differ so much that a wrong exchange is far above it.
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}


class Outcome(NamedTuple):
    """`error` is the largest relative one among the loss and the gradients."""

    scheme: str
    dtype: str
    error: float
    custom_calls: int
    all_reduces: int

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE[self.dtype]


def _network(parameters: dict[str, jax.Array], x: jax.Array, axis_name: str | None) -> jax.Array:
    """It has a merged layer, a depthwise one, a residual and a group norm."""
    widening, taps, narrowing = (parameters[n].astype(x.dtype) for n in ("in", "taps", "out"))

    def norm(z: jax.Array) -> jax.Array:
        scale, bias = (parameters[name][: z.shape[-1]] for name in ("scale", "bias"))
        return bn.batch_norm_training(z, scale, bias, axis_name=axis_name)[0]

    y, layouts = jax.nn.silu(norm(x @ widening)), ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(y, taps, (1, 1), "SAME", None, None, layouts, _WIDE)
    y = jax.nn.silu(norm(jax.nn.silu(norm(y)) @ narrowing) + x)
    return jax.nn.silu(bn.group_norm(y, num_groups=8))


def _operands(devices: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    rng, batch = np.random.default_rng(0), _EXAMPLES_PER_DEVICE * devices
    parameters = {
        "in": normal(_CHANNELS, _WIDE) / _CHANNELS**0.5,
        "taps": normal(3, 3, 1, _WIDE) / 3,
        "out": normal(_WIDE, _CHANNELS) / _WIDE**0.5,
        "scale": 1 + normal(_WIDE) / 4,
        "bias": normal(_WIDE) / 4,
    }
    return parameters, normal(batch, _SIDE, _SIDE, _CHANNELS) + normal(batch, 1, 1, _CHANNELS)


def _step(network: Callable[..., jax.Array], dtype: str) -> Any:
    def loss(parameters: Any, x: jax.Array) -> jax.Array:
        return jnp.mean((network(parameters, x.astype(dtype)).astype(x.dtype) - jnp.cos(x)) ** 2)

    return jax.jit(jax.value_and_grad(loss))


def _relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.nan_to_num(np.linalg.norm(found - wanted) / np.linalg.norm(wanted), nan=np.inf))


def outcomes(devices: list[Any]) -> Iterator[Outcome]:
    parameters, x = _operands(len(devices))
    local, shared = (functools.partial(_network, axis_name=name) for name in (None, _AXIS))
    specs: Any = {"in_specs": (jax.P(), jax.P(_AXIS)), "out_specs": jax.P(_AXIS)}
    schemes = {"jit": bn.fuse(local), "shard_map": jax.shard_map(bn.fuse(shared), **specs)}
    mesh = jax.make_mesh((len(devices),), (_AXIS,), (jax.sharding.AxisType.Auto,), devices=devices)
    exact = functools.partial(jax.default_matmul_precision, "highest")
    with exact(), bn.config.override(implementation="xla"), jax.default_device(devices[0]):
        wanted = jax.tree.leaves(jax.device_get(_step(local, "float32")(parameters, x)))
    for scheme, network in schemes.items():
        for dtype in TOLERANCE:
            with exact(), bn.config.override(fuse="always"), jax.set_mesh(mesh):
                operands = jax.device_put(parameters, jax.P()), jax.device_put(x, jax.P(_AXIS))
                program = _step(network, dtype).lower(*operands).compile()
                found = jax.tree.leaves(jax.device_get(program(*operands)))
            text = program.as_text()
            calls = text.count('custom_call_target="jax_cudnn_bn_')
            exchanges = len(re.findall(r" all-reduce(?:-start)?\(", text))
            yield Outcome(scheme, dtype, max(map(_relative_error, found, wanted)), calls, exchanges)
