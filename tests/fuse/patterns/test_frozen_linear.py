"""A frozen norm that cannot be folded is applied as the merged layer's kernel stores."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_cudnn_bn as bn
from jax_cudnn_bn._kernels import pointwise
from tests.support import emulator, harness, schemes
from tests.support.comparison import (
    BF16,
    assert_as_accurate,
    assert_within_twice_the_error,
    compare,
    compare_fused,
    widened,
    with_gradients,
)
from tests.support.fuse_cases import step_that_keeps_no_more_than_x
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal, perturbed
from tests.support.transformations import TRANSFORMATIONS

X = normal(0, (8, 5, 16), BF16)
VECTORS = "scale", "bias", "mean", "log_var"
PARAMETERS = {
    "weights": normal(1, (16, 24)) / 7,
    **{name: normal(seed, 24) for seed, name in enumerate(VECTORS, 2)},
}
INFERRED = ("normalise", "cuda"), ("gradient_sums", "xla")
small_layers = pytest.mark.usefixtures("any_layer_pays", "all_backends")


def norm(z, parameters):
    *vectors, log_var = (parameters[name] for name in VECTORS)
    return bn.batch_norm_inference(z, *vectors, jnp.exp(log_var))


def unit(x, parameters, axis_name=None):
    """No norm comes before its layer, so it is not folded."""
    return nn.silu(norm(x @ parameters["weights"].astype(x.dtype), parameters))


class Blocks(nn.Module):
    dtype: type
    norm_dtype: type | None
    width: int = 24

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            inner = jnp.sin(nn.Conv(self.width // 3, (3, 3), dtype=self.dtype)(x))
            z = nn.Conv(self.width, (1, 1), dtype=self.dtype)(inner)
            x = nn.relu(x + nn.BatchNorm(True, dtype=self.norm_dtype)(z))
        return x


@small_layers
@pytest.mark.parametrize(
    ("dtype", "norm_dtype", "stored"),
    [("float16", "float16", "float32"), ("float16",) * 3, ("bfloat16", None, "float32")],
    ids=["float16", "stored in float16", "a float32 stream"],
)
def test_flax_blocks_in_types_that_cannot_fold(exact_products, dtype, norm_dtype, stored):
    model, x = Blocks(dtype, norm_dtype), normal(0, (4, 5, 7, 24), norm_dtype or "float32")
    variables = model.init(jax.random.key(0), x)
    variables["batch_stats"] = perturbed(variables["batch_stats"])
    args = jax.tree.map(lambda array: jnp.asarray(array, stored), variables), x
    for call in bn.fuse(model.apply).report(*args).calls:
        assert call.before == ("linear", "bias") and call.runs_on_kernels and not call.reason

    def in_float32(*args):
        return Blocks("float32", None).apply(*jax.tree.map(jnp.float32, args)).astype(x.dtype)

    def with_result(function):
        return jax.jit(lambda *args: (function(*args), with_gradients(function)(*args)))

    steps = list(map(with_result, (bn.fuse(model.apply), model.apply, in_float32)))
    launches = harness.launches(steps[0].lower(*args).as_text())
    assert set(launches) == {*harness.FROZEN_LINEAR, "cuda_weights"}

    def draw(seed):
        *both, exact = (step(args[0], normal(seed, x.shape, x.dtype)) for step in steps)
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, *both))
        return *both, jax.tree.map(np.float64, exact)

    assert_within_twice_the_error(draw, 0)


@small_layers
@pytest.mark.parametrize("scheme", [s for s in schemes.ALL if "shared" not in s])
def test_every_scheme_is_right_and_data_parallel_ones_stay_on_the_kernels(host_kernels, scheme):
    x = normal(0, (8, 40, 16), BF16)
    outcome = schemes.run(scheme, unit, x, PARAMETERS, bn.fuse)
    if scheme in (*schemes.DATA_PARALLEL, "vmap local"):
        assert set(outcome.launches) == set(harness.FROZEN_LINEAR)
    assert all(size <= PARAMETERS["weights"].size for _, size in outcome.collectives)
    unfused, exact = (schemes.run(scheme, unit, x, PARAMETERS).result for x in (x, widened(x)))
    assert_as_accurate(outcome.result, unfused, exact)


@small_layers
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(name):
    launches = compare_fused(unit, X, PARAMETERS, transform=TRANSFORMATIONS[name]).launches
    assert bool(launches) == (name not in ("ensemble", "jacrev"))


@small_layers
def test_what_plain_jax_allowed_needs_no_setting():
    def tangent(function):
        return lambda *args: jax.jvp(function, args, args)

    def checked(function):
        return lambda *args: checkify.checkify(function)(*args)[1]

    for transform in tangent, checked:
        assert compare_fused(unit, X, PARAMETERS, transform=transform).launches
    exported = jax.export.export(jax.jit(with_gradients(bn.fuse(unit))))(X, PARAMETERS)
    assert compare(exported.call, with_gradients(unit), X, PARAMETERS).launches == {}


def large(rows=100_000, inputs=64, channels=256, dtype="float16"):
    vectors = dict.fromkeys(VECTORS, jax.ShapeDtypeStruct((channels,), "float32"))
    weights = jax.ShapeDtypeStruct((inputs, channels), "float32")
    return jax.ShapeDtypeStruct((rows, inputs), dtype), vectors | {"weights": weights}


def followed_by(tail):
    def function(x, parameters):
        z, other = (x @ parameters["weights"].astype(x.dtype) for _ in range(2))
        return tail(norm(z, parameters), other, parameters)

    return function


def with_float32_shortcut(x, parameters):
    products = (x @ parameters["weights"].astype(x.dtype) for _ in range(2))
    return nn.relu(jnp.add(*(norm(z.astype("float32"), parameters) for z in products)))


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (unit, large(rows=10_000), "too few to pay"),
        (unit, large(inputs=512, channels=1024), "more than 256 inputs"),
        (followed_by(lambda y, z, _: jnp.tanh(y + z)), large(), "XLA fuses the norm with"),
        (followed_by(lambda y, *_: nn.relu(y).sum(0)), large(), "XLA fuses the norm with"),
        (with_float32_shortcut, large(dtype=BF16), "in one pass"),
    ],
)
def test_where_it_would_not_pay_the_code_stays_and_the_report_says_why(function, args, reason):
    call = bn.fuse(function).report(*args).calls[-1]
    assert call.before == () and reason in call.notes[0]
    assert not harness.launches(harness.lowered_for_cuda(bn.fuse(function), *args))


@pytest.mark.extension
@pytest.mark.parametrize("widths", [(256, 1024), (256, 64)])
def test_some_layers_pay_only_without_a_gradient(widths):
    args, fused = large(100_000, *widths), bn.fuse(unit)
    (call,) = bn.report(fused, *args, platform="cuda").calls
    assert call.passes == INFERRED and "in a gradient, XLA" in call.notes[0]
    assert harness.launches(harness.lowered_for_cuda(fused, *args)) == {"cuda_linear_normalise": 1}
    assert not harness.launches(harness.lowered_for_cuda(with_gradients(fused), *args))


@pytest.fixture
def only_inference_pays(monkeypatch, all_backends):
    monkeypatch.setattr(pointwise, "_LEAST_INFERRED_ELEMENTS", 1)
    (call,) = bn.report(bn.fuse(unit), jnp.asarray(X), PARAMETERS, platform="cuda").calls
    assert call.passes == INFERRED
    with emulator.limits(shared_bytes=99 << 10):
        yield


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_such_a_layer_under_other_transformations(only_inference_pays, name):
    compare_fused(unit, X, PARAMETERS, transform=TRANSFORMATIONS[name])


@pytest.mark.parametrize("scheme", [s for s in schemes.ALL if "shared" not in s])
def test_such_a_layer_in_every_scheme(only_inference_pays, host_kernels, scheme):
    x = normal(0, (8, 40, 16), BF16)
    unfused, exact = (schemes.run(scheme, unit, x, PARAMETERS).result for x in (x, widened(x)))
    assert_as_accurate(schemes.run(scheme, unit, x, PARAMETERS, bn.fuse).result, unfused, exact)


@pytest.mark.parametrize(("inputs", "way"), [(64, "linear"), (256, "fold")])
def test_a_narrow_residual_block_is_merged_where_it_could_fold(inputs, way):
    def block(x, parameters, residual):
        h = nn.relu(norm(x, {name: parameters[name][:inputs] for name in VECTORS}))
        return nn.relu(norm(h @ parameters["weights"].astype(BF16), parameters) + residual)

    x, parameters = large(inputs=inputs, dtype=BF16)
    report = bn.report(
        bn.fuse(block), x, parameters, x.update(shape=(len(x), 256)), platform="cuda"
    )
    assert report.calls[-1].before == (way,)


@pytest.mark.extension
def test_the_size_rule_counts_the_examples_of_a_vmap_outside():
    x, parameters = large(rows=1000)
    mapped = jax.vmap(bn.fuse(unit), (0, None))
    for batch, launches in (2, {}), (100, harness.FROZEN_LINEAR):
        examples = x.update(shape=(batch, *x.shape))
        text = harness.lowered_for_cuda(with_gradients(mapped), examples, parameters)
        assert harness.launches(text) == launches


@pytest.mark.extension
def test_the_layers_result_is_neither_written_nor_kept():
    x, parameters = large()
    dy = x.update(shape=(len(x), 256))
    program = Program(step_that_keeps_no_more_than_x(unit), x, parameters, dy)
    assert (program.launches, program.others(x.size)) == (harness.FROZEN_LINEAR, {})


@pytest.mark.extension
def test_a_float32_stream_is_overwritten_without_a_copy():
    model, x = Blocks(BF16, None, 192), jax.ShapeDtypeStruct((32, 56, 56, 192), "float32")
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    program = Program(lambda variables, x: bn.fuse(model.apply)(variables, -x), variables, x)
    calls = [line for line in program.text.splitlines() if harness.launches(line)]
    assert len(calls) == 3 and all("output_to_operand_aliasing" in call for call in calls)
    assert program.others(x.size) == {"fusion": 1}


@pytest.mark.extension
def test_vectors_stored_in_float16_are_widened_together():
    model, x = Blocks("float16", "float16", 192), jax.ShapeDtypeStruct((32, 56, 56, 192), "float16")
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: leaf.update(dtype="float16"), variables)
    together, apart = (
        Program(bn.fuse(model.apply, disable=names), variables, x).others(1)["fusion"]
        for names in ((), "vectors")
    )
    assert together <= apart - 6
