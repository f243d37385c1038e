"""The rewrites. Each is a function that edits the graph around one `Unit`."""

from collections.abc import Callable

from jax_cudnn_bn._fuse.patterns import (
    activation,
    add,
    bias,
    branch,
    casts,
    concatenation,
    input_activation,
    linear,
    max_pool,
    padding,
    readers,
    stem,
    upsampling,
)
from jax_cudnn_bn._fuse.unit import Unit

Pattern = tuple[str, Callable[[Unit], None]]

# In order, with the names by which users turn them off.
EARLY: tuple[Pattern, ...] = (
    ("cast", casts.absorb_input),
    ("scale", branch.absorb),
    ("add", add.absorb),
    ("activation", activation.absorb),
    ("bias", bias.absorb),
    ("stem", stem.absorb),
    ("max pool", max_pool.absorb),
)
# These depend on who reads y, and so run once every norm has had the early ones.
LATE: tuple[Pattern, ...] = (
    ("cast", casts.absorb_output),
    ("readers", readers.describe),
    ("padding", padding.spare_copies),
    ("upsampling", upsampling.as_product),
    ("max pool", max_pool.keep_positions),
    ("readers", readers.split_cotangent),
    ("linear", linear.absorb),
    ("input activation", input_activation.absorb),
    ("concatenation", concatenation.repeat_for_backward),
)
# What a frozen norm takes in before it is folded.
BEFORE_FOLDING = frozenset({"cast", "add", "activation", "bias"})
NAMES = (*dict.fromkeys(name for name, _ in (*EARLY, *LATE)), "fold", "updates")
