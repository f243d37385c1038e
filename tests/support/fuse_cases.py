"""Checks that `fuse` rewrites a function as expected without changing what it computes."""

import re

import jax
import numpy as np

import jax_cudnn_bn as bn
from jax_cudnn_bn import _compat
from tests.support.comparison import assert_same, with_gradients
from tests.support.layer_cases import normal

SHAPE = (4, 3, 8)
X, R = normal(0, SHAPE), 2 * normal(1, SHAPE)
SCALE, BIAS = normal(2, 8), normal(3, 8)


def norm(x, **options):
    return bn.batch_norm_training(x, SCALE, BIAS, **options)[0]


def absorbed(function, *args):
    return [" + ".join(call.absorbed) for call in bn.fuse(function).report(*args).calls]


def equations(jaxpr):
    """Every equation, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in _compat.bodies(eqn):
            yield from equations(inner)


def traced_calls(function, *args):
    """The `Call` of each batch norm in a function's jaxpr."""
    found = equations(jax.make_jaxpr(function)(*args))
    return [eqn.params["call"] for eqn in found if eqn.primitive.name.startswith("batch_norm")]


def check(function, expected, *args, tolerance=2e-5):
    """`expected` holds what each batch norm absorbs, such as "add + relu", or ""."""
    args = args or (X, R)
    assert absorbed(function, *args) == expected
    fused = bn.fuse(function)
    # The report must tell the truth about the program.
    held = [
        " + ".join(filter(None, [n.has_residual and "add", n.activation and n.activation.name]))
        for n in (call.norm for call in traced_calls(fused, *args))
    ]
    assert all(re.sub(r"^scale( \+ )?|( \+ )?cast$", "", e) in held for e in expected), held
    with jax.enable_checks():
        actual = jax.jit(with_gradients(fused))(*args)
    wanted = jax.jit(with_gradients(function))(*args)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(wanted)))
    assert_same(actual, wanted, tolerance)


def step_that_keeps_no_more_than_x(function):
    """The fused function and its pullback. Tracing it fails if backward keeps a larger array."""

    def step(x, parameters, dy):
        y, pullback = jax.vjp(bn.fuse(function), x, parameters)
        assert max(leaf.size for leaf in jax.tree.leaves(pullback)) == x.size
        return y, pullback(dy)

    return step


def count_fused(function, *args):
    """How many batch norms are calls of ours in the function's program."""
    return len(traced_calls(function, *args))
