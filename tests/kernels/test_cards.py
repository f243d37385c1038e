"""Each card decides for itself whether the kernels run, and a fallback is never silent."""

import ctypes
import dataclasses
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn import _compat
from jax_cudnn_bn._kernels import cards, extension
from jax_cudnn_bn._kernels.family import Target
from jax_cudnn_bn._primitives import stages
from tests.support import emulator, harness
from tests.support.comparison import assert_close
from tests.support.emulator.build import CC, compiled
from tests.support.gpu_compiler import Program

pytestmark = pytest.mark.extension

X = jax.ShapeDtypeStruct((8, 4, 4, 16), jnp.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Card:
    """A device as JAX describes it, and what loading a kernel onto it gives."""

    compute_capability: str = "8.6"
    error: str | None = None
    under_mps: bool = False
    device: jax.Device | None = None
    local_hardware_id: int = 0

    @property
    def device_kind(self):
        return f"model {self.compute_capability}"

    def __eq__(self, other):
        return other is self or other is self.device

    __hash__ = object.__hash__


@pytest.fixture
def install(monkeypatch):
    """Replaces the machine's cards, which take the places of the first host devices."""

    def install(*models, driver=12040):
        present = [
            dataclasses.replace(card, device=device, local_hardware_id=device.id)
            for card, device in zip(models, jax.devices("cpu"), strict=False)
        ]

        def try_kernels(ordinal):
            card = present[ordinal]
            return card.error and f"CUDA failed to start: no ({card.error})", card.under_mps

        monkeypatch.setattr(cards, "local", lambda: present)
        monkeypatch.setattr(extension.native(), "try_kernels", try_kernels)
        monkeypatch.setattr(extension.native(), "driver_version", lambda: driver)
        monkeypatch.setattr(extension._state, "warned", set())
        jax.clear_caches()

    yield install
    _compat._primitives_given_devices.difference_update(stages.ALL)
    jax.clear_caches()


def stock(x):
    return jax.nn.relu((x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5))


@pytest.mark.parametrize(
    ("card", "message"),
    [
        (Card("7.5"), r"compute capability 7\.5, .* need 8\.0 \(Ampere\)"),
        (Card(error="cudaErrorInsufficientDriver"), r"driver for CUDA 12\.4.*update the driver"),
        (Card("8.7", "cudaErrorNoKernelImageForDevice"), r"8\.7, for which .* build the package"),
        (Card("11.0", "cudaErrorUnsupportedPtxVersion"), r"cannot compile the PTX.*update the"),
        (Card(error="cudaErrorMemoryAllocation"), r"failed to load .*cudaErrorMemoryAllocation"),
    ],
)
def test_a_card_that_cannot_run_the_kernels_gives_one_warning(install, card, message):
    install(card)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (bn.batch_norm_training, bn.fuse(stock)):
            assert harness.launches(harness.lowered_for_cuda(function, X)) == {}
        assert bn.explain(X, platform="cuda").backends == {"xla"}
        refusal = pytest.raises(bn.UnsupportedError, match=message)
        with bn.config.override(implementation="cuda"), refusal:
            harness.lowered_for_cuda(bn.batch_norm_training, X)
    (warning,) = (w for w in caught if "jax_cudnn_bn" in str(w.message))
    assert re.search(rf"GPU 0 \(model .*{message}", str(warning.message))


@pytest.fixture
def host_is_cuda(monkeypatch):
    """Like `emulator.cuda_on_cpu`, but the cards keep their say."""
    emulator.register()
    monkeypatch.setattr(extension, "absence", lambda platform: None)
    return jax.devices("cpu")


@pytest.mark.filterwarnings("ignore:jax_cudnn_bn runs without")
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_old_card_leaves_the_others_their_kernels(install, host_is_cuda, order):
    install(Card("6.1"), Card("8.9"))
    x = np.random.default_rng(0).normal(size=X.shape).astype(np.float32)
    fused = bn.fuse(stock)
    step = jax.jit(fused)
    for index in order:
        placed = jax.device_put(x, host_is_cuda[index])
        launches = harness.launches(step.lower(placed).as_text())
        assert launches == ({"cuda_forward": 1} if index else {})
        assert_close(step(placed), stock(placed))
        assert bn.explain(placed, platform="cpu").backends == {"cuda" if index else "xla"}
        with jax.default_device(host_is_cuda[index]):
            assert str(fused.report(X)).startswith(f"{index} of 1 batch norms run on")


def test_a_program_on_several_cards_needs_them_all(install, host_is_cuda):
    install(Card("6.1"), Card("8.9"), Card("8.9"))

    def launches(devices):
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "batch"), jax.P("batch"))
        x = jax.device_put(np.ones(X.shape, np.float32), sharding)
        return harness.run(bn.batch_norm_training, x).launches

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert launches(host_is_cuda[1:3]) == {"cuda_moments": 1, "cuda_normalise": 1}
    with pytest.warns(RuntimeWarning, match="GPU 0 .* hide it with CUDA_VISIBLE_DEVICES"):
        assert launches(host_is_cuda[:2]) == {}


def test_cudnn_refuses_bfloat16_only_on_an_old_card(install, host_is_cuda, monkeypatch):
    install(Card("7.5"), Card("8.0"))
    monkeypatch.setattr(extension.native(), "cudnn_version", lambda: 91900)
    x = np.ones(X.shape, jnp.bfloat16)
    old, new = (bn.explain(jax.device_put(x, d), implementation="cudnn") for d in host_is_cuda[:2])
    assert "needs compute capability 8.0 for bfloat16" in old.error
    assert new.backends == {"cudnn"}


@pytest.mark.parametrize("under_mps", [False, True])
def test_under_mps_no_graph_holds_a_kernel(install, under_mps, tmp_path):
    if jax.__version_info__ < (0, 12) and not harness.has_gpu():
        pytest.skip("this JAX captures no call without a GPU")
    install(Card(under_mps=under_mps))

    def branches(x):
        normalised = bn.batch_norm_training(x)[0]
        return jax.lax.cond(x[0, 0, 0, 0] > 0, bn.fuse(stock), jnp.sin, normalised)

    options = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    options["xla_gpu_enable_command_buffer"] = "FUSION,CUSTOM_CALL,CONDITIONAL"
    assert Program(branches, X, compiler_options=options).launches == {"cuda_forward": 2}
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    outside_graphs = set(
        re.findall(r"^(?:\d+: )?k(CustomCall|Conditional)", dump.read_text(), re.M)
    )
    assert outside_graphs == ({"CustomCall", "Conditional"} if under_mps else set())


@pytest.mark.gpu
def test_the_card_at_hand_loads_the_kernels():
    assert cards.fault(Target("cuda")) is None
    assert extension.native().driver_version() >= extension.native().CUDA_VERSION // 1000 * 1000


def test_a_card_that_does_not_exist_fails_its_trial():
    failure, under_mps = extension.native().try_kernels(99)
    assert re.search(r"\(cudaError(InsufficientDriver|InvalidDevice|NoDevice)\)$", failure)
    assert not under_mps


@pytest.fixture
def runtime():
    """The native code that questions a device, on a stand-in for the CUDA runtime."""
    folder = harness.ROOT / "tests/support/mock_runtime"
    sources = (folder / "runtime.cc", CC / "cuda/trial.cc", CC / "cuda/common/device.cc")
    library = ctypes.CDLL(str(compiled(sources, includes=(folder,))))
    library.Try.restype = ctypes.c_char_p
    return library


def test_a_trial_tells_cards_apart_and_leaves_the_current_one(runtime):
    before = runtime.CurrentOrdinal()
    outcomes = [runtime.Try(ordinal).decode() for ordinal in range(4)]
    without_code = "CUDA failed to load: it failed (cudaErrorNoKernelImageForDevice)"
    assert outcomes == ["sound", without_code, "under MPS", "sound"]
    assert runtime.CurrentOrdinal() == before


def test_a_card_can_stand_in_for_one_with_less_shared_memory(runtime, monkeypatch):
    # Limits are remembered, so each value gets a card of its own.
    for ordinal, (text, kilobytes) in enumerate({"": 227, "99": 99, "300": 227}.items(), 10):
        monkeypatch.setenv("JAX_CUDNN_BN_SHARED_KB", text)
        assert runtime.SharedBytes(ordinal) == kilobytes << 10
    for text in ("99K", "48"):
        monkeypatch.setenv("JAX_CUDNN_BN_SHARED_KB", text)
        assert runtime.Try(20).decode().endswith(f"must be a number from 99 on, not {text}")
