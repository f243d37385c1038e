"""XLA's real GPU compiler, which needs JAX's CUDA plugin but no GPU."""

import collections
import functools
import math
import re

import jax
from jax.experimental import topologies

from tests.support import harness

# The limits of an H100 that the compiler asks about.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3352 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
CONVOLUTION_FUSION = "xla_gpu_experimental_enable_conv_fusion"
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


@functools.cache
def _h100():
    jax.devices()  # Loads the plugin.
    limits = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 minor: 19 }} gpu_device_info {{ {limits} }}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


class Program:
    """A function as compiled for an H100, or for the GPU at hand. Only shapes are read."""

    def __init__(self, function, *args, **jit_options):
        device = jax.devices()[0] if harness.has_gpu() else _h100()
        placed = functools.partial(
            jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(device)
        )
        types = jax.tree.map(lambda array: placed(array.shape, array.dtype), args)
        lowered = jax.jit(function, **jit_options).lower(*types)
        # Fused convolutions compile only beside a GPU.
        self.text = lowered.compile(
            {"xla_gpu_autotune_level": 0, CONVOLUTION_FUSION: False}
        ).as_text()
        self.launches = harness.launches(self.text)
        self._entry = self.text[self.text.index("\nENTRY ") :]

    @property
    def has_bare_calls(self):
        """Whether every call of ours gets whole buffers, rather than being fused with slices."""
        return harness.launches(self._entry) == self.launches

    def others(self, elements):
        """The operations beside our calls that write at least so many elements, by kind."""
        found = collections.Counter()
        for types, kind, rest in _INSTRUCTION.findall(self._entry):
            shapes = re.findall(r"\[([\d,]+)\]", types)
            size = max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)
            if size >= elements and kind not in _FREE and not harness.launches(rest):
                found[kind] += 1
        return dict(found)
