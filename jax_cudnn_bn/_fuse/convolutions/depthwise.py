"""Finds depthwise convolutions, each with the pad before it and the bias after it."""

import dataclasses
import functools
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.unit import Operand
from jax_cudnn_bn._fuse.views import Labels, Move, Path
from jax_cudnn_bn._ops.depthwise import Depthwise, Window


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Attributes:
    path: from its input to its result. The windowed axes change their sizes on the way.
    windows: one for each axis of its input, or None.
    taps: their axes are in the order of `tap_axes`, which are the input's.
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

    @property
    def record(self) -> Depthwise:
        return Depthwise(self.windows, self.node.eqn.params["precision"], self.bias is not None)

    @property
    def operands(self) -> dict[str, Operand]:
        """Those of the record."""
        order, make = [*np.argsort(self.tap_axes), len(self.tap_axes)], self.taps.make
        taps = self.taps._replace(make=lambda array: jnp.transpose(make(array), order))
        if self.bias is None:
            return {"taps": taps}
        channels = type_of(self.path.start).shape[self.channel_axis]
        gain = Operand((), lambda: jnp.ones(channels, np.float32))
        return {"taps": taps, "gain": gain, "shift": self.bias}


def find_all(graph: Graph) -> Iterator[tuple[Node, Convolution | str]]:
    """In the order of the program. One that no record describes comes with the reason."""
    for node in filter(_is_depthwise, graph.nodes):
        reason = _unlike_the_record(node)
        yield node, reason or _with_bias(graph, _with_pad(graph, _bare(graph, node)))


def _is_depthwise(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    x, params = node.eqn.invars[0], node.eqn.params
    channels = type_of(x).shape[params["dimension_numbers"].lhs_spec[1]]
    return isinstance(x, Var) and params["feature_group_count"] == channels != 1


def _windows(node: Node) -> list[Window]:
    params, weights = node.eqn.params, type_of(node.eqn.invars[1])
    sizes = (weights.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    geometry = zip(
        sizes, params["window_strides"], params["rhs_dilation"], params["padding"], strict=True
    )
    return [
        Window(int(size), int(stride), int(dilation) if size > 1 else 1, (int(low), int(high)))
        for size, stride, dilation, (low, high) in geometry
    ]


def _unlike_the_record(node: Node) -> str | None:
    params, result = node.eqn.params, type_of(node.result)
    x, weights = map(type_of, node.eqn.invars)
    _, features, *spatial = params["dimension_numbers"].lhs_spec
    if result.shape[params["dimension_numbers"].out_spec[1]] != x.shape[features]:
        return "it makes several channels of each"
    if any(n != 1 for n in params["lhs_dilation"]):
        return "it is transposed"
    if not x.dtype == weights.dtype == result.dtype:
        return "its operands and its result differ in type"
    if not all(isinstance(n, Integral) for n in (*weights.shape, *np.ravel(params["padding"]))):
        return "its window or its padding has a symbolic size"
    if any(x.sharding.spec[a] is not None for a in (features, *spatial)) or any(
        weights.sharding.spec
    ):
        return "it is sharded other than by examples"
    if result.size == 0 or all(window.size == 1 for window in _windows(node)):
        return "it has no window, or no result"
    return None


def _bare(graph: Graph, node: Node) -> Convolution:
    x, weights = node.eqn.invars
    x_axes, weight_axes, result_axes = node.eqn.params["dimension_numbers"]
    windows = {a: w for a, w in zip(x_axes[2:], _windows(node), strict=True) if w != Window()}
    source, arranged = matching.unrounded(graph, weights)

    def taps(array: jax.Array) -> jax.Array:
        array = lax.transpose(arranged(array), (weight_axes[1], *weight_axes[2:], weight_axes[0]))
        return array.reshape(*(w.size for w in windows.values()), -1).astype(np.float32)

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


def _with_bias(graph: Graph, convolution: Convolution) -> Convolution:
    path = convolution.path + matching.downstream(graph, convolution.path.end, views.is_reshape)
    node, labels = graph.only_reader(path.end), path.labels
    if node is None or node.eqn.primitive is not primitives.add_p:
        return convolution
    spread = matching.spread(graph, matching.other_operand(node, path.end), len(labels))
    is_per_channel = [labels[a] for a in spread.varies_along] == [convolution.channel_axis]
    if not is_per_channel or node.result.aval != path.end.aval:
        return convolution
    bias = Operand((spread.source,), functools.partial(_vector, spread))
    return dataclasses.replace(
        convolution, path=path + Path(path.end, node.result, (), (node,)), bias=bias
    )


def _vector(spread: matching.Spread, source: jax.Array) -> jax.Array:
    return spread.array(source).ravel().astype(np.float32)
