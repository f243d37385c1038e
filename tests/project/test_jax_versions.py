"""A JAX that is too old is refused. One that has dropped something gets the formula."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import linen as nn

import jax_cudnn_bn as bn
from jax_cudnn_bn import _compat, _jax_version, _rehearsal
from tests.support import harness
from tests.support.cases import Case
from tests.support.comparison import assert_close
from tests.support.reference import plain

X = np.random.default_rng(0).normal(3, 2, (8, 4, 16)).astype(np.float32)

_IMPORT = """
import warnings, jax, jax.extend
{change}
with warnings.catch_warnings(record=True) as caught:
    try:
        import jax_cudnn_bn as bn
    except ImportError as error:
        raise SystemExit(print(error))
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
print([str(w.message) for w in caught if "jax_cudnn_bn" in str(w.message)])
{undo}
print(bn.batch_norm_training(jax.numpy.array([[1.0], [3.0]]), epsilon=0)[0].ravel())
"""
_NEWER = "jax.__version_info__ = (99, 0, 0)"


def imported_after(change, undo=""):
    script = _IMPORT.format(change=change, undo=undo)
    return harness.output_of(harness.start_python("-c", script)).splitlines()


@pytest.mark.slow
class TestImport:
    def test_an_old_jax_is_named(self):
        change = (
            "jax.__version_info__, jax.__version__ = (0, 6, 2), '0.6.2'; del jax.make_user_context"
        )
        (message,) = imported_after(change)
        assert message.startswith("jax_cudnn_bn needs JAX 0.10.2 or later, and this is 0.6.2.")

    def test_a_newer_jax_that_lacks_nothing_gives_no_warning(self):
        assert imported_after(_NEWER) == ["[]", "[-1.  1.]"]

    def test_a_missing_private_name(self):
        change = "from jax._src import core; kept = core.NamedAxisEffect; del core.NamedAxisEffect"
        warned, y = imported_after(change, undo="core.NamedAxisEffect = kept")
        assert re.fullmatch(r"\['[^']*runs no kernels[^']*core\.NamedAxisEffect[^']*'\]", warned)
        assert y == "[-1.  1.]"

    def test_a_missing_part_of_the_lowering_context(self):
        change = (
            "c = jax._src.sharding_impls.SPMDAxisContext; del c.mesh, c.__annotations__['mesh']"
        )
        warned, y = imported_after(change)
        assert re.search(r"runs no kernels.*SPMDAxisContext\.mesh", warned)
        assert y == "[-1.  1.]"

    def test_a_newer_jax_whose_private_classes_have_changed(self):
        change = (
            f"{_NEWER}; from jax._src import core; kept = core.Primitive.get_bind_params; "
            "del core.Primitive.get_bind_params"
        )
        warned, y = imported_after(change, undo="core.Primitive.get_bind_params = kept")
        assert re.search("runs no kernels.*AttributeError.*get_bind_params", warned)
        assert y == "[-1.  1.]"


def test_the_oldest_jax_is_the_one_that_pip_asks_for():
    oldest = ".".join(map(str, _jax_version.OLDEST))
    assert f'dependencies = ["jax>={oldest}"' in (harness.ROOT / "pyproject.toml").read_text()


def test_this_jax_passes_the_rehearsal():
    _rehearsal._trace_a_training_step()
    assert _compat.failure() is None


@pytest.fixture
def without_private_parts(monkeypatch):
    """Only what reads the public `jax.typeof` goes on working."""

    def dropped(name, *_, **__):
        pytest.fail(f"the fallback used _compat.{name}")

    kept = ("failure", "varying_axes", "varying_like", "varying_as")
    for name, value in vars(_compat).copy().items():
        if getattr(value, "__module__", None) == _compat.__name__ and name not in kept:
            monkeypatch.setattr(_compat, name, functools.partial(dropped, name))
    monkeypatch.setattr(_compat, "faults", ["jax._src.core.gone"])
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("without_private_parts")
class TestFallback:
    @pytest.mark.parametrize(
        "case",
        [
            Case((8, 4, 16), activation="relu", residual="float32"),
            Case((8, 16, 5), axes=(1,), dtype="bfloat16", activation="silu", groups=2),
            Case((8, 4, 16), mask=(8, 4, 1)),
            Case((8, 4, 16), training=False, activation="gelu"),
        ],
        ids=str,
    )
    def test_results_and_gradients_are_right(self, case):
        case.check("xla")

    def test_statistics_span_replicas(self):
        def loss(norm, x):
            return (norm(x) * X[::-1]).sum()

        def own(x):
            return bn.batch_norm_training(x, axis_name="batch", activation=jax.nn.relu)[0]

        mesh = jax.sharding.Mesh(jax.devices("cpu"), "batch")
        sharded = jax.shard_map(own, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
        expected = jax.value_and_grad(loss, 1)(lambda x: plain(x, 1, 0, 0)[0], X)
        for norm in (jax.vmap(own, axis_name="batch"), sharded):
            assert_close(jax.jit(jax.value_and_grad(functools.partial(loss, norm)))(X), expected)

    def test_fuse_runs_the_model_as_it_is(self):
        model = nn.BatchNorm(use_running_average=False)
        apply = functools.partial(model.apply, model.init(jax.random.key(0), X), mutable=True)
        assert str(jax.make_jaxpr(bn.fuse(apply))(X)) == str(jax.make_jaxpr(apply)(X))
        with pytest.warns(RuntimeWarning, match="core.gone"):
            assert bn.fuse(apply).report(X).calls == ()

    def test_a_named_backend_says_why_it_cannot_run(self):
        assert "core.gone" in bn.explain(X, platform="cuda").passes["moments"].reasons["cuda"]
        with pytest.raises(bn.UnsupportedError, match=r"core\.gone"):
            bn.batch_norm_training(X, implementation="cudnn")
