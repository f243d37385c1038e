"""The depthwise benchmark's own logic: the value check, the split of times, the scaling check."""

import jax
import numpy as np
import pytest

from benchmarks.depthwise import data, report, run, steps
from benchmarks.depthwise.cases import Layer
from benchmarks.timing import Timing

pytestmark = pytest.mark.slow

LAYER = Layer((7, 6), 16, stride=2, batch=8)


def outcome(forward, step):
    return run.Outcome(*(Timing(sum(each.values()), [*each.items()]) for each in (forward, step)))


def test_a_wrong_gradient_fails_and_is_not_published(kernels, monkeypatch):
    def steeper(layer, primals):
        weights = 1.1 * primals.weights - jax.lax.stop_gradient(0.1 * primals.weights)
        return steps.block(layer, primals._replace(weights=weights))

    monkeypatch.setitem(steps.FUNCTIONS, "steeper", steeper)
    monkeypatch.setitem(steps.REFERENCES, "steeper", "unfused")
    entries = [(LAYER, name) for name in ("fused", "xla", "steeper")]
    outcomes = run.Bench(entries).measure(entries)
    (failure,) = report.failures(outcomes)
    assert failure.startswith(f"steeper on {LAYER}: wrong result")

    outcomes[LAYER, "fused"] = outcomes[LAYER, "steeper"]
    assert {*report.to_publish(outcomes)[0]} == {"layer", "direction", "xla_us"}


def test_the_copy_moves_the_bytes_of_the_convolution():
    batch = jax.eval_shape(lambda: data.make_batch(LAYER, np.uint32(0)))
    x, y = batch.primals.x.size, batch.dy.size
    forward, backward = jax.eval_shape(lambda batch: steps.step("copy", LAYER, batch), batch)
    assert 2 * forward.size == x + y
    assert 2 * sum(array.size for array in jax.tree.leaves(backward)) == 2 * x + y


def test_backward_is_the_rest_of_the_step_and_our_kernels_are_told_apart():
    forward = {"Moments": 2, "DepthwiseForward": 3}
    outcomes = {
        (LAYER, "fused"): outcome(forward, forward | {"DepthwiseBackward": 7, "fusion": 1}),
        (LAYER, "xla"): outcome({"conv": 4}, {"conv": 4, "wgrad": 9}),
    }
    assert report.microseconds(outcomes, LAYER, "forward") == {"fused": 5, "kernels": 3, "xla": 4}
    assert report.microseconds(outcomes, LAYER, "backward") == {"fused": 8, "kernels": 7, "xla": 9}
    assert f"| {LAYER} | 8.0 | 7.0 | – | 9.0 | – | – |" in report.markdown(outcomes)


@pytest.mark.parametrize(("growth", "fails"), [(12, False), (12.1, True)])
def test_ten_times_the_batch_may_take_twelve_times_as_long(growth, fails):
    outcomes = {
        (LAYER, "fused"): outcome({"a": 1}, {"a": 2}),
        (LAYER.tenfold(), "fused"): outcome({"a": 10}, {"a": 2 * growth}),
    }
    assert len(report.failures(outcomes)) == fails
