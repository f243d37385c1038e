"""`fuse`: moves the operations around batch norms into their calls.

`tracing` gets a jaxpr, and `stock` finds other libraries' norms in it. `rewriting` has the
`patterns` and `convolutions` grow a `Unit` around each norm, on a graph that never changes. Each
unit is then emitted once, in the caller's trace, and so is differentiated, batched and partitioned
like any other code. `survey` gathers what became of the norms in a whole step.
"""

from jax_cudnn_bn._fuse.fused import Fused, pattern_names
from jax_cudnn_bn._fuse.report import FusedCall, FusionReport

__all__ = ["Fused", "FusedCall", "FusionReport", "pattern_names"]
