"""Which of this machine's NVIDIA GPUs can run our kernels, found by loading some onto each."""

import functools
from typing import Any, NamedTuple

import jax

from jax_cudnn_bn._kernels import extension
from jax_cudnn_bn._kernels.family import Target

_OLDEST_CAPABILITY = 8.0
_REBUILD = "build the package again on this machine, or with `make wheel`"


class _Trial(NamedTuple):
    fault: str | None
    under_mps: bool = False


def local() -> list[Any]:
    """There are none while lowering for another machine, whose handlers will do the checking."""
    try:
        # This also makes JAX load its cuDNN, so that the extension finds the same one.
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def of(target: Target) -> list[Any]:
    """The local cards that the program may run on."""
    return [card for card in local() if card in target.devices] or local()


def absence(target: Target) -> str | None:
    """Why our kernels run nothing on the target. Warns once if a GPU is left unused."""
    if reason := extension.absence(target.platform):
        return reason
    if reason := fault(target):
        extension.warn_once(f"jax_cudnn_bn runs without its own kernels, because {reason}")
    return reason


def fault(target: Target) -> str | None:
    """Why one of the target's cards cannot run the kernels, with the remedy, or None."""
    faults = [_trial(card).fault for card in of(target)]
    first = next(filter(None, faults), None)
    if first and not all(faults):
        return f"{first}; this program may run on that GPU, so hide it with CUDA_VISIBLE_DEVICES"
    return first


def differ() -> bool:
    """Whether only some cards can run the kernels."""
    cards = local()
    if len({card.device_kind for card in cards}) < 2 or extension.failure():
        return False
    return len({_trial(card).fault is None for card in cards}) > 1


def any_under_mps() -> bool:
    return extension.failure() is None and any(_trial(card).under_mps for card in local())


@functools.cache
def _trial(card: Any) -> _Trial:
    name = f"GPU {card.local_hardware_id} ({card.device_kind})"
    if float(card.compute_capability) < _OLDEST_CAPABILITY:
        return _Trial(
            f"{name} has compute capability {card.compute_capability}, and the kernels need "
            f"{_OLDEST_CAPABILITY} (Ampere) or newer"
        )
    failure, under_mps = extension.native().try_kernels(card.local_hardware_id)
    return _Trial(failure and f"{name} {_diagnosis(failure, card)}", under_mps)


def _diagnosis(failure: str, card: Any) -> str:
    native = extension.native()
    driver, toolkit = (
        f"CUDA {number // 1000}.{number % 1000 // 10}"
        for number in (native.driver_version(), native.CUDA_VERSION)
    )
    if "cudaErrorInsufficientDriver" in failure:
        return (
            f"has a driver for {driver}, and the kernels were built with {toolkit}; update the "
            "driver, or install the wheel that `make wheel` builds with CUDA 12"
        )
    lacks_code = f"has compute capability {card.compute_capability}, for which this build has no"
    if "cudaErrorUnsupportedPtxVersion" in failure:
        return (
            f"{lacks_code} machine code, and a driver for {driver} cannot compile the PTX of "
            f"{toolkit}; update the driver, or build the package again on this machine"
        )
    if "cudaErrorNoKernelImageForDevice" in failure:
        return f"{lacks_code} code; {_REBUILD}"
    return f"failed to load the kernels: {failure}"
