"""Checks that `fuse` rewrites a function as expected without changing what it computes."""

import jax
import numpy as np

import jax_cudnn_bn as bn
from tests.layer_cases import assert_same, normal, with_gradients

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
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def traced_options(function, *args):
    """The options of each batch norm in a function's jaxpr."""
    found = equations(jax.make_jaxpr(function)(*args))
    return [eqn.params["options"] for eqn in found if eqn.primitive.name.startswith("batch_norm")]


def check(function, expected, *args, tolerance=2e-5):
    """`expected` holds what each batch norm absorbs, such as "add + relu", or ""."""
    args = args or (X, R)
    assert absorbed(function, *args) == expected
    fused = bn.fuse(function)
    # The report must tell the truth about the program.
    held = [
        " + ".join(filter(None, [o.residual_dtype is not None and "add", o.activation]))
        for o in traced_options(fused, *args)
    ]
    assert all(wanted in held for wanted in expected), held
    with jax.enable_checks():
        actual = jax.jit(with_gradients(fused))(*args)
    wanted = jax.jit(with_gradients(function))(*args)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(wanted)))
    assert_same(actual, wanted, tolerance)
