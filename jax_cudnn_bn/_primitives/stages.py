"""The primitives, with their abstract evaluation and lowering.

There is one for each stage. `training` and `inference` are what the public functions and `fuse`
bind. They compute the same as `forward` and `normalise`, and differ from them in being
differentiated through the backward kernels.
"""

import functools
from collections.abc import Iterable
from typing import Any, get_args

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_cudnn_bn import _compat
from jax_cudnn_bn._kernels import cards
from jax_cudnn_bn._kernels.family import Site, Target
from jax_cudnn_bn._ops.call import Call, Stage
from jax_cudnn_bn._ops.operands import STATS, Y_STATS, Arrays, result_names, type_of
from jax_cudnn_bn._ops.problem import Problem, in_precision_of
from jax_cudnn_bn._primitives import lowering
from jax_cudnn_bn._running import steps
from jax_cudnn_bn._running.shards import Shards


class StagePrimitive(Primitive):
    """A primitive over named arrays.

    Its equation has two parameters: `operands`, the names in order, and `call`. Results come
    in the order of `result_names`.
    """

    multiple_results = True

    def __init__(self, name: str, stage: Stage) -> None:
        super().__init__(f"batch_norm_{name}")
        self.stage = stage
        self.def_impl(functools.partial(_compat.run_eagerly, self))
        self.def_abstract_eval(self._result_avals)
        # A rule of its own for each platform that can have kernels keeps their choices apart in
        # a program lowered for several.
        for platform in (None, "cpu", "cuda"):
            mlir.register_lowering(self, functools.partial(self._lower), platform=platform)

    def __call__(self, arrays: Arrays, call: Call) -> Arrays:
        if _compat.failure():  # Every native backend is then absent, on any platform.
            site = Site(Target("cuda"), replicas=call.norm.replicas)
            return steps.run(self.stage, Problem.of(call, arrays), site, arrays)
        results = self.bind(*arrays.values(), operands=tuple(arrays), call=call)
        return dict(zip(result_names(self.stage, call), results, strict=True))

    def _result_avals(self, *avals: Any, operands: tuple[str, ...], call: Call) -> list[Any]:
        lower_for_each_card(ALL)
        named = dict(zip(operands, avals, strict=True))
        problem, sharding = Problem.of(call, named), named["x"].sharding
        shards = Shards.of(problem, sharding.mesh, sharding.spec)
        varying = frozenset().union(*map(_compat.varying_axes, avals))
        synchronised = frozenset(() if call.norm.replicas.groups else call.norm.replicas.names)

        def aval(name: str) -> Any:
            array = type_of(name, problem)
            placed = jax.core.ShapedArray(
                array.shape, array.dtype, sharding=NamedSharding(sharding.mesh, shards.spec(name))
            )
            axes = varying - synchronised if name in STATS + Y_STATS else varying
            return _compat.with_varying_axes(placed, axes)

        return [aval(name) for name in result_names(self.stage, call)]

    def _lower(
        self,
        ctx: mlir.LoweringRuleContext,
        *values: Any,
        operands: tuple[str, ...],
        call: Call,
    ) -> Any:
        named = dict(zip(operands, values, strict=True))
        x: Any = ctx.avals_in[operands.index("x")]
        with in_precision_of(call.norm.dtype, x.dtype):
            return lowering.lower(ctx, named, self.stage, call)


def lower_for_each_card(primitives: Iterable[Primitive]) -> None:
    """JAX would lower a program once for all cards. Asking must not start its backends."""
    if _compat.backends_have_started() and cards.differ():
        _compat.lower_for_each_device(primitives)


training = StagePrimitive("training", "forward")
inference = StagePrimitive("inference", "normalise")
OF_STAGE = {stage: StagePrimitive(stage, stage) for stage in get_args(Stage)}
ALL = (training, inference, *OF_STAGE.values())
# The stages that differentiation puts in the place of each public primitive.
PAIRS: dict[StagePrimitive, tuple[Stage, Stage]] = {
    training: ("forward", "backward"),
    inference: ("normalise", "gradient_sums"),
}


def bind(stage: Stage, call: Call, arrays: Arrays) -> Arrays:
    return OF_STAGE[stage](arrays, call)
