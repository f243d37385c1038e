"""A layer that the package has never seen needs only its record: see docs/contributing.md."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cudnn_bn import config
from jax_cudnn_bn._kernels import table
from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Family
from jax_cudnn_bn._ops import apart, norm
from jax_cudnn_bn._ops.activations import BY_NAME
from jax_cudnn_bn._ops.call import Call, Norm, Replicas
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import placement, stages
from tests.support import schemes
from tests.support.comparison import assert_close, compare
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

X = normal(0, (8, 12, 8))
PARAMETERS = {name: normal(seed, 8) for seed, name in enumerate(("scale", "bias", "taps"), 1)}


@dataclasses.dataclass(frozen=True)
class Echo(Layer):
    """Adds a multiple of each element's neighbour along an axis."""

    parameters = ("taps",)

    axis: int

    def __call__(self, problem, x, arrays):
        return x + problem.spread(arrays["taps"]) * jnp.roll(x, 1, self.axis)

    def whole_axes(self, channel_axes):
        return (self.axis,)

    def moved(self, order):
        return dataclasses.replace(self, axis=order.index(self.axis))


class EchoFamily(Family):
    """Stands in for kernels, and records the stages that it is asked for."""

    backend, layer, stages = "xla", Echo, SPLIT_STAGES

    def __init__(self):
        self.ran = set()

    def run(self, stage, problem, arrays):
        self.ran.add(stage)
        if stage == "input_gradient":
            return {"dx": norm.corrected(problem, arrays, arrays["dx"])}
        return apart.run(self._without_layer, stage, problem.call, arrays)

    def _without_layer(self, stage, call, arrays):
        return norm.run(stage, Problem.of(call, arrays), arrays)


@pytest.fixture(params=["apart", "family"])
def family(request, monkeypatch):
    echo = EchoFamily()
    monkeypatch.setattr(table, "FAMILIES", [echo] * (request.param == "family") + table.FAMILIES)
    jax.clear_caches()
    yield
    assert bool(echo.ran) == (request.param == "family")


def _bind(primitive, arrays, call):
    return primitive(placement.placed_like_x(arrays, call), call)


def _norm(axis_name, **options):
    replicas = Replicas((axis_name,) if axis_name else ())
    return Norm((2,), np.dtype("f4"), activation=BY_NAME["silu"], replicas=replicas, **options)


def chained(x, parameters, axis_name=None):
    """Two layers, each with a norm on load. The first measures on store for the second."""
    call = Call(_norm(axis_name), config.current(), layer=Echo(1), measures=True)
    first = _bind(stages.training, {"x": x, **parameters}, call)
    given = {"x": first["y"], "mean": first["y_mean"], "var": first["y_var"], **parameters}
    second = _bind(stages.inference, given, call)
    return second["y"] * second["y_var"] + second["y_mean"]


def _moments(x, axis_name):
    def mean(values):
        return lax.pmean(values.mean((0, 1)), axis_name or ())

    return mean(x), mean((x - mean(x)) ** 2)


def written_out(x, parameters, axis_name=None):
    for _ in range(2):
        mean, var = _moments(x, axis_name)
        h = jax.nn.silu(
            (x - mean) * lax.rsqrt(var + 1e-5) * parameters["scale"] + parameters["bias"]
        )
        x = h + parameters["taps"] * jnp.roll(h, 1, 1)
    mean, var = _moments(x, axis_name)
    return x * var + mean


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_a_norm_on_load_and_moments_on_store_under_every_scheme(host_kernels, family, scheme):
    ours, plain = (schemes.run(scheme, f, X, PARAMETERS) for f in (chained, written_out))
    assert_close(ours.result, plain.result, 1e-4)
    assert all(size < X.size // 4 for _, size in ours.collectives)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_and_under_other_transformations(family, name):
    compare(*map(TRANSFORMATIONS[name], (chained, written_out)), X, PARAMETERS, tolerance=1e-4)
