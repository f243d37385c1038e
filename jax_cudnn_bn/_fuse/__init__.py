"""`fuse`: moves the operations around batch norms into their calls.

`tracing` gets a jaxpr, `stock` turns other libraries' norms into ours, and `rewriting` applies the
`patterns` to it and to those inside it. The result is evaluated in the caller's trace, so it is
differentiated, batched and partitioned like any other code.
"""

from jax_cudnn_bn._fuse.fused import Fused, fuse, pattern_names
from jax_cudnn_bn._fuse.report import FusedCall, FusionReport

__all__ = ["Fused", "FusedCall", "FusionReport", "fuse", "pattern_names"]
