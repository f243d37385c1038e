"""`fuse` and its report for a Keras 3 model on the JAX backend."""

from collections.abc import Iterable
from typing import Any, TypeVar

import keras

from jax_cudnn_bn import _frameworks, _fuse
from jax_cudnn_bn._frameworks.keras import check_backend

__all__ = ["fuse", "report"]

M = TypeVar("M", bound=keras.Model)


def fuse(model: M, *, disable: str | Iterable[str] = ()) -> M:
    """`jax_cudnn_bn.fuse`, which changes a Keras model in place and returns it."""
    _check(model)
    return _frameworks.fuse(model, disable=disable)


def report(
    model: keras.Model, x: Any, *, training: bool = True, disable: str | Iterable[str] = ()
) -> _fuse.FusionReport:
    """What the model would run for a batch like x, once it is fused. Computes nothing."""
    _check(model)
    return _fuse.Fused(lambda x: model(x, training=training), disable).report(x)


def _check(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model; got {type(model).__name__}.")
    check_backend()
