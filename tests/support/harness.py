"""Runs a function, and reports what its compiled program holds."""

import collections
import contextlib
import dataclasses
import math
import os
import pathlib
import re
import subprocess
import sys
from typing import Any
from unittest import mock

import jax

HOST_DEVICES = 4
ROOT = pathlib.Path(__file__).parents[2]

FUSED = {"cuda_forward": 1, "cuda_backward": 1}
SPLIT = {"cuda_moments": 1, "cuda_normalise": 1, "cuda_gradient_sums": 1, "cuda_input_gradient": 1}
LINEAR = {name.replace("cuda_", "cuda_linear_"): 1 for name in SPLIT}
FROZEN_LINEAR = {"cuda_linear_normalise": 1, "cuda_linear_gradient_sums": 1}
GROUP = {"cuda_group_forward": 1, "cuda_group_backward": 1}
ACTIVATED = {"cuda_activated_forward": 1, "cuda_activated_backward": 1}
SPLIT_ACTIVATED = {name.replace("cuda_", "cuda_activated_"): 1 for name in SPLIT}
POOLED = {re.sub("cuda_(?!moments)", "cuda_pool_", name): 1 for name in SPLIT}

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def has_gpu():
    return jax.default_backend() == "gpu"


def fused(backend):
    """The custom calls of one forward and one backward pass."""
    return {} if backend == "xla" else {f"{backend}_forward": 1, f"{backend}_backward": 1}


def launches(text):
    """How often each of our custom calls occurs in StableHLO or HLO text."""
    pattern = r'(?:custom_call @|custom_call_target=")jax_cudnn_bn_(\w+?)_v\d+'
    return dict(collections.Counter(re.findall(pattern, text)))


def collectives(text):
    """The kind of each collective in HLO text, and the element count of its largest result."""

    def largest(types):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        return max(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)

    return [(kind, largest(types)) for types, kind in _COLLECTIVE.findall(text)]


@dataclasses.dataclass
class Run:
    result: Any
    text: str

    @property
    def launches(self):
        return launches(self.text)

    @property
    def collectives(self):
        return collectives(self.text)

    @property
    def backends(self):
        return {name.partition("_")[0] for name in self.launches} or {"xla"}


def run(function, *args, **jit_options):
    """Compiles once, afresh, and calls the very program whose text is returned."""
    compiled = jax.jit(lambda *args: function(*args), **jit_options).lower(*args).compile()
    return Run(jax.block_until_ready(compiled(*args)), compiled.as_text())


def run_on(backend, function, *args):
    """The function's result, having checked that this backend and no other computed it."""
    outcome = run(function, *args)
    assert outcome.backends == {backend}
    return jax.device_get(outcome.result)


def lowered_for_cuda(function, *args):
    traced = jax.jit(lambda *args: function(*args)).trace(*args)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


# A part of JAX's cache keys, so that a program lowered for a stand-in is reused only with it.
_STAND_INS = jax.make_user_context(frozenset())


@contextlib.contextmanager
def with_absence(module, absence):
    """Replaces the function by which a backend says where it cannot run."""
    earlier = _STAND_INS.get_global()
    _STAND_INS.set_global(earlier | {absence.__code__})
    try:
        with mock.patch.object(module, "absence", absence):
            yield
    finally:
        _STAND_INS.set_global(earlier)


def take_cuda_branches(monkeypatch):
    """From here on, every device traces what `platform_dependent` keeps for NVIDIA GPUs."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cuda, default: cuda(*args))
    jax.clear_caches()


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
