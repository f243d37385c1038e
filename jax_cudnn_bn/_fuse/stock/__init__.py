"""Finds the norms of other libraries by their arithmetic, and describes each as a `Unit`.

Every norm takes a root. From each root, `normalisation` looks for
`scale * (x - mean) / sqrt(var + epsilon) + bias`, and `statistics` works out whether that mean and
variance are x's. Both read the program as `polynomial`s over `elements` of its arrays, so the order
of operations does not matter. `kinds` tells batch norms from others, `per_example` does so for
group and instance norms, and `units` describes them.

An unknown operation stays a symbol, so it can prevent a match but never cause one.
"""

from jax_cudnn_bn._fuse.stock.normalisation import ROOTS
from jax_cudnn_bn._fuse.stock.units import REASONS_TO_LEAVE, find_norms, norm_at

__all__ = ["REASONS_TO_LEAVE", "ROOTS", "find_norms", "norm_at"]
