"""`python -m jax_cudnn_bn --sharded`, on emulated devices."""

import pytest

from jax_cudnn_bn import _sharded_check
from jax_cudnn_bn._running import collectives
from tests.support import emulator, harness

pytestmark = pytest.mark.slow

BATCH_NORMS = 3


@pytest.fixture
def devices(host_kernels):
    with emulator.limits(shared_bytes=99 << 10):
        yield host_kernels


def test_the_kernels_pass_with_one_exchange_for_each_norm_and_direction(devices):
    outcomes = list(_sharded_check.outcomes(devices))
    assert len(outcomes) == 4
    for outcome in outcomes:
        assert outcome.passed and outcome.custom_calls >= 4 * BATCH_NORMS, outcome
        # One more adds up the loss and the parameters' gradients.
        assert outcome.all_reduces <= 2 * BATCH_NORMS + 1, outcome


def test_statistics_that_are_not_exchanged_fail(devices, monkeypatch):
    monkeypatch.setattr(collectives, "merge", lambda stats, *_: stats)
    assert not next(_sharded_check.outcomes(devices[:2])).passed


def test_one_device_is_too_few():
    process = harness.start_python("-m", "jax_cudnn_bn", "--sharded", JAX_PLATFORMS="cpu")
    assert "needs several devices" in process.communicate()[0]
    assert process.returncode == 1
