"""Finds the batch norms of other libraries by their arithmetic, and puts our primitives there.

Every norm takes a root. From each root, `normalisation` looks for
`scale * (x - mean) / sqrt(var + epsilon) + bias`, and `statistics` works out whether that mean and
variance are x's. Both read the program as `polynomial`s over `elements` of its arrays, so the order
of operations does not matter. `kinds` tells batch norms from other norms, and `replacing` edits.

An unknown operation stays a symbol, so it can prevent a match but never cause one. Only values that
are left unused are removed.
"""

from jax_cudnn_bn._fuse.stock.replacing import OTHER_STATISTICS, replace_norms

__all__ = ["OTHER_STATISTICS", "replace_norms"]
