"""The ways in which a model is spread over examples or devices, each with its gradients."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.support import harness

_PARTS = harness.HOST_DEVICES

DATA_PARALLEL = [
    "Auto",
    "Explicit",
    *(
        f"{kind} {statistics}"
        for kind in ("pmap", "shard_map", "unchecked")
        for statistics in ("local", "shared")
    ),
]
ALL = [*DATA_PARALLEL, "vmap local", "vmap shared", "examples local", "examples shared"]


def run(scheme, model, x, parameters, wrap=lambda function: function):
    """The result and the gradients of `wrap(model)(x, parameters, axis_name)`.

    Under "pmap", "unchecked" and "examples", each part has its own gradients of the parameters.
    """
    kind, _, statistics = scheme.partition(" ")
    local = wrap(functools.partial(model, axis_name="part" if statistics == "shared" else None))

    def with_gradients(function):
        def step(x, parameters):
            y, pullback = jax.vjp(function, x, parameters)
            # Not a function of y, which would carry its rounding errors into the gradients.
            index = sum(
                jax.lax.broadcasted_iota(jnp.int32, y.shape, a) * (3 + a) ** 2
                for a in range(y.ndim)
            )
            return y, pullback(jnp.zeros_like(y) + jnp.sin(index).astype(y.dtype))

        return step

    parts = x.reshape(_PARTS, -1, *x.shape[1:])
    if kind in ("pmap", "vmap", "examples"):
        spread = functools.partial(jax.vmap, in_axes=(0, None), axis_name="part")
        if kind == "pmap":
            mapped = jax.pmap(with_gradients(local), "part", in_axes=(0, None), backend="cpu")
            text = mapped.lower(parts, parameters).compile().as_text()
            return harness.Run(mapped(parts, parameters), text)
        step = with_gradients(spread(local)) if kind == "vmap" else spread(with_gradients(local))
        return harness.run(step, parts, parameters)

    axis_type = AxisType.Explicit if kind == "Explicit" else AxisType.Auto
    specs = {"in_specs": (P("part"), P()), "out_specs": P("part")}
    with jax.set_mesh(
        jax.make_mesh((_PARTS,), ("part",), (axis_type,), devices=jax.devices("cpu"))
    ):
        step = with_gradients(jax.shard_map(local, **specs) if kind == "shard_map" else local)
        if kind == "unchecked":
            step = jax.shard_map(step, **specs, check_vma=False)
        return harness.run(step, jax.device_put(x, P("part")), parameters)
