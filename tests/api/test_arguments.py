"""What the public functions accept, and what they say about the rest."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn

X = np.random.default_rng(0).normal(2, 3, (8, 3, 4)).astype(np.float32)
ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.astype(np.int32)}, TypeError, r"x must be float16.*got int32.*astype"),
        ({"x": X.astype(np.complex64)}, TypeError, "got complex64"),
        ({"x": "data"}, TypeError, "x must be an array; got str"),
        ({"x": ONES}, ValueError, r"got shape \(4,\).*x\[:, None\]"),
        ({"scale": ONES[:1]}, ValueError, r"scale must have shape \(4,\).*got \(1,\)"),
        ({"bias": ONES[None]}, ValueError, r"bias must have shape \(4,\).*got \(1, 4\)"),
        ({"scale": np.ones(4, np.int32)}, TypeError, "scale must have a floating-point type"),
        ({"axis": 3}, ValueError, "axis=3 is out of range.*from -3 to 2"),
        ({"axis": (2, -1)}, ValueError, "names an axis of x twice"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
        ({"axis": 1, "layout": "NCHW"}, ValueError, "both axis=1 and layout='NCHW'"),
        ({"layout": "NWHC"}, ValueError, "layout must be one of.*got 'NWHC'"),
        ({"epsilon": -1e-5}, ValueError, "epsilon must be finite and at least 0; got -1e-05"),
        ({"epsilon": np.nan}, ValueError, "epsilon must be finite"),
        ({"epsilon": None}, TypeError, "epsilon must be a number"),
        ({"activation": "glu"}, ValueError, "activation must be.*got 'glu'.*Did you mean 'gelu'"),
        ({"activation": ["relu"]}, ValueError, "activation must be None, a function"),
        ({"residual": X[0]}, ValueError, r"residual must have x's shape.*got \(3, 4\)"),
        ({"mask": np.ones((8, 3), bool)}, ValueError, r"mask must broadcast.*got \(8, 3\)"),
        ({"mask": np.ones((1, 8, 3, 4), bool)}, ValueError, "mask must broadcast"),
        ({"dtype": np.int8}, TypeError, "dtype must be float16.*got int8"),
        ({"dtype": "wide"}, TypeError, "dtype must be a floating-point type"),
        ({"axis_name": "batch"}, NameError, "unbound axis name: 'batch'"),
        ({"axis_index_groups": [[0]]}, ValueError, "needs an axis_name"),
        ({"implementation": "cudn"}, ValueError, "Did you mean 'cudnn'"),
        ({"mode": "fast"}, ValueError, "mode must be one of 'auto', 'persistent', 'spatial'"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bn.batch_norm_training(**{"x": X} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis_name": ("i", "i")}, "repeats a name"),
        ({"axis_name": "i", "axis_index_groups": [[0, 1], [1, 2]]}, "each index below 8 once"),
        ({"axis_name": "i", "axis_index_groups": list(range(8))}, "must be lists"),
    ],
)
def test_bad_replica_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jax.vmap(functools.partial(bn.moments, **options), axis_name="i")(X)


def test_a_traced_epsilon_is_refused():
    with pytest.raises(TypeError, match="static argument"):
        jax.jit(lambda epsilon: bn.batch_norm_training(X, epsilon=epsilon))(1e-5)


def test_inference_needs_its_statistics():
    with pytest.raises(TypeError, match="var must be an array; got NoneType"):
        bn.batch_norm_inference(X, None, None, ONES, None)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (4,)),
        ({"layout": "nlc"}, (4,)),
        ({"layout": "NDHWC"}, (4,)),
        ({"layout": "NCHW"}, (3,)),
        ({"layout": "ncdhw"}, (3,)),
        ({"axis": np.int64(0)}, (8,)),
        ({"axis": [-1, 1]}, (3, 4)),
        ({"axis": ()}, ()),
    ],
    ids=str,
)
def test_ways_to_name_the_channels(options, shape):
    batch = jax.eval_shape(functools.partial(bn.moments, **options), X)
    assert {(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch)} == {(shape, ONES.dtype)}


def test_moments_are_a_frozen_pytree():
    batch = jax.jit(lambda batch: batch)(bn.moments(X))
    np.testing.assert_array_equal(batch.count, [24] * 4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        batch.mean = ONES


def test_a_call_traces_to_one_equation():
    norm = functools.partial(bn.batch_norm_training, activation="relu")
    (equation,) = jax.make_jaxpr(norm)(X, ONES, ONES).eqns
    assert equation.params["call"].norm.activation.name == "relu"


BATCH = bn.Moments(np.float32([2, 2, 2, 2]), np.float32([3, 0, 0, 3]), np.float32([4, 1, 0, 2]))


@pytest.mark.parametrize(("unbiased", "var"), [(False, [2, 0.5, 1, 2]), (True, [2.5, 0.5, 1, 3.5])])
def test_running_statistics_keep_their_type_and_skip_empty_channels(unbiased, var):
    old = jnp.ones(4, jnp.bfloat16)
    update = functools.partial(bn.update_running_stats, old, old, BATCH, unbiased=unbiased)
    with jax.numpy_dtype_promotion("strict"):
        new = jax.jit(lambda momentum: update(momentum=momentum))(0.5)
    assert {array.dtype for array in new} == {old.dtype}
    np.testing.assert_array_equal(np.float32(new), [[1.5, 1.5, 1, 1.5], var])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"momentum": 1.5}, ValueError, "momentum must be from 0 to 1; got 1.5"),
        ({"var": ONES[:1]}, ValueError, r"var must have the batch's shape \(4,\); got \(1,\)"),
        ({"batch": (ONES, ONES)}, TypeError, "batch must be the Moments.*got tuple"),
    ],
)
def test_bad_running_statistics(arguments, error, message):
    with pytest.raises(error, match=message):
        bn.update_running_stats(**{"mean": ONES, "var": ONES, "batch": BATCH} | arguments)
