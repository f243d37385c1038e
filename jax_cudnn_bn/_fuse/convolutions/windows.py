"""Reads a convolution as windows on the axes of its input, with any pad before it."""

import dataclasses
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import carrying, matching, views
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._fuse.views import Labels, Move, Path
from jax_cudnn_bn._ops.convolution import Window


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Attributes:
    path: from its input to its result. The windowed axes change their sizes on the way.
    windows: one for each axis of its input, or None.
    taps: their axes are in the order of `tap_axes`, which are the input's. Then come its
      inputs, unless it is depthwise, and its channels.
    """

    node: Node
    path: Path
    channel_axis: int
    windows: tuple[Window | None, ...]
    tap_axes: tuple[int, ...]
    taps: Operand
    bias: Operand | None = None

    def behind(self, path: Path) -> "Convolution | None":
        """On the start of some reshapes that lead to its input, if they keep its axes whole."""
        labels: Any = path.labels
        if any(labels[axis] is None for axis in (self.channel_axis, *self.tap_axes)):
            return None
        own = views.inverted(labels, type_of(path.start).ndim)
        return dataclasses.replace(
            self,
            path=path + self.path,
            channel_axis=labels[self.channel_axis],
            windows=tuple(None if axis is None else self.windows[axis] for axis in own),
            tap_axes=tuple(labels[axis] for axis in self.tap_axes),
        )

    def alone(self, context: Context) -> Unit:
        return carrying.without_norm(context, self.node, self.path.start, self.channel_axis)

    @property
    def operands(self) -> dict[str, Operand]:
        """Those of the record."""
        order, make = np.argsort(self.tap_axes).tolist(), self.taps.make
        taps = self.taps._replace(
            make=lambda array: jnp.moveaxis(make(array), order, sorted(order))
        )
        if self.bias is None:
            return {"taps": taps}
        channels = type_of(self.path.start).shape[self.channel_axis]
        gain = Operand((), lambda: jnp.ones(channels, np.float32))
        return {"taps": taps, "gain": gain, "shift": self.bias}


def of_node(node: Node) -> list[Window]:
    params, weights = node.eqn.params, type_of(node.eqn.invars[1])
    sizes = (weights.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    geometry = zip(
        sizes, params["window_strides"], params["rhs_dilation"], params["padding"], strict=True
    )
    return [
        Window(int(size), int(stride), int(dilation) if size > 1 else 1, (int(low), int(high)))
        for size, stride, dilation, (low, high) in geometry
    ]


def read(graph: Graph, node: Node) -> Convolution:
    return _with_pad(graph, _bare(graph, node))


def _bare(graph: Graph, node: Node) -> Convolution:
    x, weights = node.eqn.invars
    x_axes, weight_axes, result_axes = node.eqn.params["dimension_numbers"]
    windows = {a: w for a, w in zip(x_axes[2:], of_node(node), strict=True) if w != Window()}
    source, arranged = matching.unrounded(graph, weights)

    def taps(array: jax.Array) -> jax.Array:
        array = lax.transpose(arranged(array), (*weight_axes[2:], weight_axes[1], weight_axes[0]))
        widths = array.shape[-2:] if node.eqn.params["feature_group_count"] == 1 else [-1]
        return array.reshape(*(w.size for w in windows.values()), *widths).astype(np.float32)

    labels: Labels = [x_axes[role] for role in np.argsort(result_axes)]
    path = Path(x, node.result, (Move(x.aval, node.result.aval, labels),), (node,))  # type: ignore[arg-type]
    own = tuple(map(windows.get, range(len(labels))))
    return Convolution(node, path, x_axes[1], own, tuple(windows), Operand((source,), taps))


def _with_pad(graph: Graph, convolution: Convolution) -> Convolution:
    found = matching.private_source(graph, Path.at(convolution.path.start))
    earlier = found and found[1].eqn.primitive is primitives.pad_p and convolution.behind(found[0])
    if not found or not earlier:
        return convolution
    pad = found[1]
    (x, filler), edges = pad.eqn.invars, pad.eqn.params["padding_config"]
    pairs = list(zip(earlier.windows, edges, strict=True))
    is_border = all(
        isinstance(n, Integral) and int(n) >= 0 for edge in edges for n in edge
    ) and not any(edge[2] or (any(edge) and not window) for window, edge in pairs)
    if not isinstance(x, Var) or not is_border or matching.constant(graph, filler) != 0:
        return convolution
    windows = tuple(
        w and dataclasses.replace(w, padding=(w.padding[0] + int(low), w.padding[1] + int(high)))
        for w, (low, high, _) in pairs
    )
    if not all(0 <= edge < w.span for w in filter(None, windows) for edge in w.padding):
        return convolution
    path = Path(x, pad.result, (), (pad,)) + earlier.path
    return dataclasses.replace(earlier, path=path, windows=windows)
