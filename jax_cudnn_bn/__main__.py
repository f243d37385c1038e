"""`python -m jax_cudnn_bn` reports what is installed and checks each backend that can run."""

import argparse
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

import jax
import numpy as np

import jax_cudnn_bn as bn
from jax_cudnn_bn import _sharded_check
from jax_cudnn_bn._kernels import cards, extension
from jax_cudnn_bn._kernels.route import target_of
from jax_cudnn_bn._kernels.table import BACKENDS

_PACKAGES: tuple[str, ...] = ("jax-cudnn-bn", "jax", "jaxlib", "flax", "equinox")
_PACKAGES += ("jax-cuda12-plugin", "jax-cuda13-plugin")
_SHAPE = (8, 6, 6, 16)
_TOLERANCE = 1e-4


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _extension_state() -> dict[str, str]:
    if failure := extension.failure():
        return {"extension": f"not loaded, because {failure}"}
    native = extension.native()
    try:
        number = native.cudnn_version()
        cudnn = f"{number // 10000}.{number % 10000 // 100}.{number % 100}"
    except RuntimeError as error:
        cudnn = str(error)
    major, minor = native.FFI_VERSION
    toolkit = f"{native.CUDA_VERSION // 1000}.{native.CUDA_VERSION % 1000 // 10}"
    lines = {"extension": f"loaded, built with CUDA {toolkit} for XLA FFI {major}.{minor}"}
    for card in cards.local():
        lines[str(card)] = cards.fault(target_of(card)) or "loads the kernels"
    return lines | {"cuDNN": cudnn}


def _largest_error(backend: str) -> float:
    """Of y and dx, against the formula in float64."""
    x, dy = np.random.default_rng(0).normal(1, 3, (2, *_SHAPE)).astype(np.float32)

    @jax.jit
    def step(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        norm = functools.partial(bn.batch_norm_training, axis=-1, epsilon=0, implementation=backend)
        y, pullback, _ = jax.vjp(norm, x, has_aux=True)
        return y, pullback(dy)[0]

    axes, exact = (0, 1, 2), x.astype(np.float64)
    y = (exact - exact.mean(axes)) / exact.std(axes)
    dx = (dy - dy.mean(axes, np.float64) - y * (dy * y).mean(axes)) / exact.std(axes)
    return float(np.abs(np.stack(step(x, dy)) - np.stack([y, dx])).max())


def _backend_state(backend: str) -> tuple[str, bool]:
    """A description, and whether it is free of faults. A backend that is absent has none."""
    try:
        if reason := BACKENDS[backend].absence(target_of(jax.local_devices()[0])):
            return f"unavailable: {reason}", True
        error = _largest_error(backend)
    except Exception as failure:  # The other backends still deserve their report.
        return f"self-check FAILED: {failure}", False
    passed = error < _TOLERANCE
    return f"self-check {'passed' if passed else 'FAILED'}, largest error {error:.0e}", passed


def _print(title: str, lines: dict[str, str]) -> None:
    print(title, *(f"  {name:18} {value}" for name, value in lines.items()), sep="\n", flush=True)


def _check_sharded() -> bool:
    devices = jax.local_devices()
    if len(devices) < 2:
        print(f"--sharded needs several devices, and JAX sees only {devices[0]}.")
        return False
    outcomes = list(_sharded_check.outcomes(devices))
    lines = {
        f"{o.scheme} {o.dtype}": f"{'passed' if o.passed else 'FAILED'}, error {o.error:.0e}, "
        f"{o.custom_calls} custom calls, {o.all_reduces} all-reduces"
        for o in outcomes
    }
    _print(f"A fused step on {len(devices)} devices, beside plain JAX on one", lines)
    return all(outcome.passed for outcome in outcomes)


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser("python -m jax_cudnn_bn", description=__doc__)
    parser.add_argument(
        "--sharded", action="store_true", help="also check a step that is split over all devices"
    )
    arguments = parser.parse_args(argv)
    _print("Versions", {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES})
    try:
        settings = bn.config.current()
        devices = jax.devices()
    except (RuntimeError, ValueError) as error:
        print(f"Cannot start: {error}")
        return 1
    _print("Devices", {str(device): device.device_kind for device in devices})
    _print("Settings", {name: str(value) for name, value in vars(settings).items()})
    _print("Native code", _extension_state())
    states = {backend: _backend_state(backend) for backend in sorted(BACKENDS)}
    _print("Backends", {backend: state for backend, (state, _) in states.items()})
    is_sharded_right = not arguments.sharded or _check_sharded()
    return 0 if is_sharded_right and all(sound for _, sound in states.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
