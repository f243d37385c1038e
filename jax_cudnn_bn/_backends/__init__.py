"""The implementations of `interface.Backend`."""

from typing import cast

from jax_cudnn_bn._backends import cuda, cudnn, xla
from jax_cudnn_bn._backends.interface import Backend

NATIVE = ("cuda", "cudnn")
BACKENDS = cast(dict[str, Backend], {"cuda": cuda, "cudnn": cudnn, "xla": xla})
