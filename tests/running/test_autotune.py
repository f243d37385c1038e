"""Tuning runs the real candidates; only the clock's readings are chosen by the tests."""

import functools

import jax
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn._kernels.norm import NormKernels
from jax_cudnn_bn._running import tuning
from tests.support import harness
from tests.support.comparison import assert_close
from tests.support.reference import operands, ours, plain, step

pytestmark = pytest.mark.extension

ARGS = operands((6, 5, 8))


class Race:
    """Records who is timed, and has `order` (fastest first) decide the readings."""

    def __init__(self, monkeypatch):
        self.order, self.timed, self.out_of_memory = [], [], set()
        real_job, real_time = tuning._job, tuning._time

        def job(pass_, problem, site):
            runner = functools.partial(real_job(pass_, problem, site))
            runner.settings = problem.settings
            return runner

        def time(runner, arrays):
            name = {"auto": "cuda"}.get(
                runner.settings.implementation, runner.settings.implementation
            )
            name += "" if runner.settings.mode == "auto" else f" {runner.settings.mode}"
            self.timed.append(name)
            if name in self.out_of_memory:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            results, seconds = real_time(runner, arrays)
            assert seconds > 0
            return results, [*self.order, name].index(name)

        monkeypatch.setattr(tuning, "_job", job)
        monkeypatch.setattr(tuning, "_time", time)
        monkeypatch.setattr(tuning, "_winners", {})


@pytest.fixture
def race(monkeypatch, all_backends):
    with bn.config.override(autotune=True):
        yield Race(monkeypatch)


def launches():
    outcome = harness.run(step(ours), *ARGS)
    assert_close(outcome.result, jax.jit(step(plain))(*ARGS))
    return outcome.launches


def test_the_fastest_wins_and_is_remembered_and_the_buffers_are_freed(race):
    race.order = ["cudnn"]
    before = {id(array) for array in jax.live_arrays()}
    jax.jit(step(ours)).lower(*ARGS)
    assert [array.shape for array in jax.live_arrays() if id(array) not in before] == []
    assert race.timed == ["cuda", "cudnn", "xla", "cudnn spatial"]
    race.order = ["xla"]
    assert launches() == harness.fused("cudnn")
    assert len(race.timed) == 4


def test_other_settings_are_tuned_anew_and_the_workspace_limit_holds(race):
    race.order = ["cuda", "xla"]
    norm = functools.partial(harness.run, bn.moments, ARGS[0])
    assert norm().backends == {"cuda"}
    with bn.config.override(workspace_limit=0):
        assert norm().backends == {"xla"}


def test_candidates_that_are_wrong_or_out_of_memory_are_skipped(race, monkeypatch, caplog):
    right = NormKernels.run
    monkeypatch.setattr(NormKernels, "run", lambda *a: {k: 2 * v for k, v in right(*a).items()})
    race.order, race.out_of_memory = ["cuda", "cudnn", "xla"], {"cudnn", "cudnn spatial"}
    assert launches() == {}
    assert "wrong result" in caplog.text


@pytest.mark.parametrize(
    ("settings", "timed", "winner"),
    [
        ({"implementation": "cuda"}, [], "cuda"),
        ({"mode": "persistent"}, [], "cudnn"),
        ({"implementation": "cudnn"}, ["cudnn", "cudnn spatial"], "cudnn"),
        ({"implementation": "cudnn", "kernel_layout": "NCHW"}, [], "cudnn"),
    ],
    ids=str,
)
def test_named_settings_stand_and_channels_first_is_never_persistent(race, settings, timed, winner):
    race.order = ["xla", "cudnn spatial"]
    with bn.config.override(**settings):
        assert launches() == harness.fused(winner)
    assert race.timed == timed


def test_tuning_works_from_inside_transformations(race):
    race.order = ["xla"]
    scanned = functools.partial(jax.lax.map, jax.vmap(bn.moments))
    assert harness.run(scanned, operands((3, 8), lead=(2, 2))[0]).backends == {"xla"}
    assert race.timed == ["cuda", "xla"]


def test_export_uses_the_fixed_rule(race):
    exported = jax.export.export(jax.jit(ours), disabled_checks=bn.export_safety_checks())(
        *ARGS[:4]
    )
    assert harness.launches(exported.mlir_module()) == {"cuda_forward": 1}
    assert race.timed == []


def test_auto_sharding_uses_the_fixed_rule(race, host_kernels):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=host_kernels[:2])
    x = jax.device_put(ARGS[0], jax.NamedSharding(mesh, jax.P(None, None, "a")))
    assert harness.run(bn.batch_norm_training, x).launches == {"cuda_forward": 1}
    assert race.timed == []


@pytest.mark.parametrize(
    "settings", [{"autotune": True}, {"mode": "persistent", "mask": True}], ids=str
)
def test_nothing_is_kept_for_cudnn_unless_it_is_to_run(all_backends, settings):
    x = ARGS[0]
    mask = x[..., :1] > 0 if "mask" in settings else None
    with bn.config.override(**{name: settings[name] for name in settings.keys() - {"mask"}}):
        norm = functools.partial(bn.batch_norm_training, activation="relu", mask=mask)
        kept = jax.eval_shape(lambda x: jax.vjp(norm, x, has_aux=True)[1], x)
    assert [leaf.shape for leaf in jax.tree.leaves(kept) if leaf.size >= x.size] == [x.shape]
