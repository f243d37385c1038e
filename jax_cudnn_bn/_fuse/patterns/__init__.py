"""The rewrites. Each is a function that edits the graph around one `Unit`."""

from collections.abc import Callable

from jax_cudnn_bn._fuse.patterns import activation, add, max_pool, readers
from jax_cudnn_bn._fuse.unit import Unit

Pattern = tuple[str, Callable[[Unit], None]]

# In order, with the names by which users turn them off.
EARLY: tuple[Pattern, ...] = (
    ("add", add.absorb),
    ("activation", activation.absorb),
    ("max pool", max_pool.absorb),
)
# These depend on who reads y, and so run once every norm has had the early ones.
LATE: tuple[Pattern, ...] = (
    ("readers", readers.describe),
    ("readers", readers.split_cotangent),
)
NAMES = tuple(dict.fromkeys(name for name, _ in (*EARLY, *LATE)))
