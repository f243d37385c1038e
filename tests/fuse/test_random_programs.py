"""`fuse` changes nothing in random programs. `--random-programs` sets how many."""

import functools

import jax
import pytest

from jax_cudnn_bn._fuse import rewriting
from jax_cudnn_bn._fuse.convolutions import weight_gradient
from jax_cudnn_bn._fuse.patterns import in_place, updates, vectors
from jax_cudnn_bn._ops.activations import KNOWN
from tests.support import emulator
from tests.support.random_programs import Program

pytestmark = [
    pytest.mark.usefixtures("any_layer_pays"),
    pytest.mark.filterwarnings("ignore:fuse (found no|left every)"),
]

_PER_TEST = 4


def pytest_generate_tests(metafunc):
    if "first_seed" in metafunc.fixturenames:
        count = metafunc.config.getoption("--random-programs")
        metafunc.parametrize("first_seed", range(0, count, _PER_TEST))


@pytest.fixture(scope="module", autouse=True)
def kernels_on_every_device():
    with emulator.cuda_on_cpu():
        yield


@pytest.fixture(autouse=True)
def convolutions_rewritten_on_every_device(monkeypatch):
    choose = jax.lax.platform_dependent

    def like_cuda(*args, **branches):
        return choose(*args, **({"cpu": branches["cuda"]} if "cuda" in branches else {}) | branches)

    monkeypatch.setattr(jax.lax, "platform_dependent", like_cuda)


def test_results_and_gradients_stay_the_same(first_seed):
    for seed in range(first_seed, first_seed + _PER_TEST):
        Program(seed).check()
    if first_seed % 100 == 0:
        jax.clear_caches()  # A long run would keep every program.


@pytest.mark.slow
def test_the_programs_meet_every_pattern(monkeypatch):
    unmet = {*rewriting.NAMES, *(known.name for known in KNOWN)} - {
        "activation",
        "readers",
        "stock",
    }
    unmet |= {"shared max pool", "instance norm", "doubling", "maximum with its layer"}
    unmet.add("next layer in training")
    phrases = {
        "padding": "padded evenly",
        "explicit pad": "has moved into the next convolution",
        "upsampling": "transposed convolution after it is a product",
        "doubling": "runs on the small one",
        "product": "1×1 convolution near it is a product",
        "concatenation": "concatenation before it",
        "placement": "with the concatenation that follows",
        "shared max pool": "keeps only its choices",
        "weights": "prepares the weights",
    }
    for name, module, function in (
        ("updates", updates, updates._hidden_ones),
        ("vectors", vectors, vectors._tied),
        ("in place", in_place, in_place._spare),
        ("weight gradient", weight_gradient, weight_gradient._marked),
    ):
        noted = functools.partial(lambda name, f, *a: unmet.discard(name) or f(*a), name, function)
        monkeypatch.setattr(module, function.__name__, noted)
    calls = []
    for seed in range(600):
        for call in Program(seed).report("cuda").calls:
            notes = " ".join(call.notes)
            unmet -= {*call.absorbed} | ({*call.before} & {*rewriting.NAMES})
            unmet -= {f"{call.kind} norm"} if call.passes else set()
            if any(known.name in call.before for known in KNOWN):
                unmet.discard("input activation")
            if "linear" in call.before and "maximum" in call.absorbed:
                unmet.discard("maximum with its layer")
            if "next layer" in call.absorbed and ("backward", "cuda") in call.passes:
                unmet.discard("next layer in training")
            unmet -= {name for name, phrase in phrases.items() if phrase in notes}
            calls.append(call)
        if not unmet:
            break
    assert not unmet
    assert 0.2 < sum(bool(call.absorbed) for call in calls) / len(calls) < 0.8
