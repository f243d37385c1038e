"""Eight threads on mixed shapes and backends: results stay right, and memory stays level."""

import concurrent.futures
import contextlib
import ctypes
import gc
import pathlib
import random
import resource

import jax
import pytest

import jax_cudnn_bn as bn
from tests.support import emulator, harness, mock_cudnn
from tests.support.cases import Case

pytestmark = pytest.mark.slow

THREADS = 8
CASES = [
    Case((16, 14, 14, 64), dtype="bfloat16", activation="relu", residual="bfloat16"),
    Case((8, 24, 7, 7), (1,), "float16", activation="silu"),
    Case((300, 35), activation="relu"),
    Case((4, 9, 9, 16), training=False),
]
# The heap's own drift. Over 10,000 calls, a leak of 2 KB a call would pass it.
HOST_SLACK_BYTES = 16 * 2**20


def prepare(case, backend):
    """Returns a function that makes one call, and checks it against a verified first result."""
    draw = case.draw()
    operands = jax.device_put(draw)
    with bn.config.override(implementation=backend):
        program = jax.jit(lambda *operands: case.step(*operands)).lower(*operands).compile()
    assert harness.Run(None, program.as_text()).backends == {backend}
    first = jax.device_get(program(*operands))
    case.verify(first, *draw)

    def call():
        for name, array in jax.device_get(program(*operands)).items():
            assert array.tobytes() == first[name].tobytes(), (name, backend, case)

    return call


def hammer(pool, calls, count):
    def work(seed):
        for call in random.Random(seed).choices(calls, k=count // THREADS):
            call()

    list(pool.map(work, range(THREADS)))


def memory_in_use():
    """Bytes on the host, and on the device."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Each thread's heap keeps what the emulator's stacks freed.
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    device = jax.devices()[0].memory_stats() or {}
    return pages * resource.getpagesize(), device.get("bytes_in_use", 0)


@pytest.mark.parametrize("count", [48, pytest.param(10_000, marks=pytest.mark.gpu)])
def test_soak(count):
    with contextlib.ExitStack() as stack:
        if not harness.has_gpu():
            stack.enter_context(emulator.cuda_on_cpu())
            stack.enter_context(mock_cudnn.cudnn_on_cpu())
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(THREADS))
        calls = [prepare(case, backend) for case in CASES for backend in ("cuda", "cudnn", "xla")]
        hammer(pool, calls, max(count // 5, 200))  # Lets the allocators' pools reach their size.
        host_before, device_before = memory_in_use()
        hammer(pool, calls, count)
        host, device = memory_in_use()
    print(f"{count} calls: host {host - host_before:+} bytes, device {device - device_before:+}")
    assert device <= device_before
    assert host - host_before < HOST_SLACK_BYTES
