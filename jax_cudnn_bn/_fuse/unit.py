"""One batch norm in a graph, and what it has taken in so far."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Match
from jax_cudnn_bn._primitives import frozen, norm, placement
from jax_cudnn_bn._spec.call import Call
from jax_cudnn_bn._spec.operands import Arrays, result_names
from jax_cudnn_bn._spec.problem import Problem

NORMS = tuple(norm.PASSES)


def is_norm(eqn: JaxprEqn) -> bool:
    return eqn.primitive in NORMS


@dataclasses.dataclass(eq=False)
class Unit:
    """Patterns edit the graph through it, and write down what they did.

    Attributes:
      before, absorbed: what moved into the call, from before the norm and from after it.
      reason: why no more moved from after it.
      notes: what became of the layers around it.
      is_folded: whether it has moved into the weights of its layer.
    """

    graph: Graph
    node: Node
    before: list[str] = dataclasses.field(default_factory=list)
    absorbed: list[str] = dataclasses.field(default_factory=list)
    reason: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    is_folded: bool = False

    @property
    def operation(self) -> Any:
        return self.node.eqn.primitive

    @property
    def call(self) -> Call:
        return self.node.eqn.params["call"]

    @property
    def operands(self) -> dict[str, Any]:
        return dict(zip(self.node.eqn.params["operands"], self.node.eqn.invars, strict=True))

    @property
    def results(self) -> dict[str, Var]:
        names = result_names(self.operation.pass_, self.call)
        return dict(zip(names, self.node.eqn.outvars, strict=True))

    @property
    def y(self) -> Var:
        return self.node.result

    @property
    def problem(self) -> Problem:
        return Problem.of(self.call, {name: type_of(v) for name, v in self.operands.items()})

    @property
    def joined_problem(self) -> Problem:
        """The problem once the named vmaps around `fuse` have added their examples to it."""
        problem, mesh = self.problem, type_of(self.operands["x"]).sharding.mesh
        mapped = [name for name in problem.norm.replicas.names if name not in mesh.shape]
        return problem.with_examples(math.prod(map(lax.axis_size, mapped))) if mapped else problem

    @property
    def is_pooled(self) -> bool:
        """Whether the call ends in a max pool, and so can take in no more."""
        return self.call.norm.pool is not None

    @property
    def is_left_to_xla(self) -> bool:
        return frozen.is_left_to_xla(self.problem)

    def bind(self, arrays: Arrays, call: Call) -> Arrays:
        return self.operation(placement.placed_like_x(arrays, call), call)

    def replace(
        self,
        nodes: Sequence[Node],
        build: Callable[[Arrays], Arrays],
        operands: Mapping[str, Atom] | None = None,
        results: Mapping[str, Var] | None = None,
    ) -> None:
        """Replaces the call and `nodes` by whatever `build` traces to.

        It gets the call's operands and returns its results, with the given ones added or swapped.
        """
        inputs = self.operands | dict(operands or {})
        outputs = self.results | dict(results or {})

        def function(*values: jax.Array) -> list[jax.Array]:
            built = build(dict(zip(inputs, values, strict=True)))
            return [built[name] for name in outputs]

        replaced = [self.node, *nodes]
        added = self.graph.retrace(replaced, function, [*inputs.values()], [*outputs.values()])
        for node in replaced:
            self.graph.drop_unread(node.eqn.invars, matching.is_expansion)
        self.node = next((node for node in added if is_norm(node.eqn)), self.node)

    def absorb(
        self,
        match: Match,
        extend: Callable[[Arrays, Call], tuple[Arrays, Call]],
        operands: Mapping[str, Atom] | None = None,
        dtype: np.dtype | None = None,
    ) -> None:
        """Moves operations that follow y into the call, as `extend` says. Views go behind it.

        The call returns `dtype`, or else the type that the operations had.
        """
        final = type_of(match.result).dtype
        own, x_dtype = self.call.norm.dtype, self.problem.dtype
        # The kernels do best on x and y of one type, so a cast down from that type stays outside.
        keeps_type = own == x_dtype and final.itemsize < own.itemsize
        call = self.call.with_norm(dtype=own if keeps_type else final if dtype is None else dtype)

        def build(arrays: Arrays) -> Arrays:
            results = self.bind(*extend(arrays, call.with_neighbours(reader="memory")))
            return results | {"y": match.path.follow(results["y"]).astype(final)}

        self.replace(match.all_nodes, build, operands, {"y": match.result})

    def rewrite_for_nvidia(self, node: Node, rewritten: Callable[..., jax.Array]) -> None:
        """Computes a neighbour's one result another way, and on other platforms as before."""
        eqn = node.eqn
        original = functools.partial(eqn.primitive.bind, **eqn.params)

        def either(*operands: jax.Array) -> list[jax.Array]:
            return [lax.platform_dependent(*operands, cuda=rewritten, default=original)]

        self.graph.retrace([node], either, eqn.invars, eqn.outvars)

    def set_call(self, call: Call) -> None:
        """For a change that leaves the operands and results as they are."""
        eqn = self.node.eqn
        self.graph.update(self.node, eqn.replace(params={**eqn.params, "call": call}))
