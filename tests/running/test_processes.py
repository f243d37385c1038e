"""Several processes, the persistent compilation cache, and a mock topology of GPUs."""

import functools
import json
import socket

import jax
import numpy as np
import pytest

from tests.support import emulator, harness
from tests.support.comparison import assert_close
from tests.support.programs.sharded_step import ARGS
from tests.support.reference import plain, step

pytestmark = pytest.mark.slow


def start(*arguments, **environment):
    emulator.register()  # Builds it here, outside the subprocesses' time limit.
    return harness.start_python(
        "-m", "tests.support.programs.sharded_step", *arguments, **environment
    )


def report_of(process):
    return json.loads(harness.output_of(process).splitlines()[-1])


def checked(process, epsilon):
    """Whether each of the process's programs came from the cache, once its results are right."""
    expected = jax.jit(step(functools.partial(plain, epsilon=epsilon)))(*ARGS)
    outcomes = report_of(process)
    for outcome in outcomes:
        assert outcome["launches"] == harness.SPLIT
        assert_close([*map(np.array, outcome["values"])], expected)
    return [outcome["cached"] for outcome in outcomes]


def test_two_processes_match_one():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [start(1e-5, port, index) for index in range(2)]
    try:
        for process in processes:
            checked(process, 1e-5)
    finally:
        for process in processes:
            process.kill()


def test_the_persistent_cache_is_reused_but_never_stale(tmp_path):
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    assert checked(start(1e-3, **environment), 1e-3) == [False, False]
    assert checked(start(1e-3, **environment), 1e-3) == [True, True]
    assert checked(start(0.5, **environment), 0.5) == [False, False]
    environment["JAX_CUDNN_BN_KERNEL_LAYOUT"] = "NCHW"
    assert checked(start(0.5, **environment), 0.5) == [False, False]


@pytest.mark.gpu
def test_a_program_for_four_gpus_gathers_nothing():
    # The other three processes exist only on paper, so none can share XLA's own tuning.
    flags = "--xla_gpu_shard_autotuning=false"
    process = harness.start_python("-m", "tests.support.programs.mock_topology", XLA_FLAGS=flags)
    for program in report_of(process):
        assert (program["devices"], program["launches"]) == (4, harness.SPLIT)
        assert {kind for kind, _ in program["collectives"]} == {"all-reduce"}
        assert max(size for _, size in program["collectives"]) <= 3 * 4 * 16
