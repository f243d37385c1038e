"""The primitives, with their abstract evaluation and lowering.

`training` and `inference` are what the public functions bind. They compute the same as `forward`
and `normalise`, and differ from them in being differentiated through the backward kernels.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_cudnn_bn import _compat, _sharding
from jax_cudnn_bn._backends.interface import Pass
from jax_cudnn_bn._options import STATS, Arrays, Options, result_names, result_type
from jax_cudnn_bn._problem import in_precision_of
from jax_cudnn_bn._shards import Shards


class Operation(Primitive):
    """A primitive over named arrays.

    Its equation has two parameters: `operands`, the names in order, and `options`. Results come
    in the order of `result_names`.
    """

    multiple_results = True

    def __init__(self, name: str, pass_: Pass) -> None:
        super().__init__(f"batch_norm_{name}")
        self.pass_ = pass_
        self.def_impl(functools.partial(_compat.apply_primitive, self))
        self.def_abstract_eval(self._result_avals)
        # A rule of its own for each platform that can have kernels keeps their choices apart in
        # a program lowered for several.
        for platform in (None, "cpu", "cuda"):
            mlir.register_lowering(self, functools.partial(self._lower), platform=platform)

    def __call__(self, arrays: Arrays, options: Options) -> Arrays:
        results = self.bind(*arrays.values(), operands=tuple(arrays), options=options)
        return dict(zip(result_names(self.pass_, options), results, strict=True))

    def _result_avals(self, *avals: Any, operands: tuple[str, ...], options: Options) -> list[Any]:
        named = dict(zip(operands, avals, strict=True))
        problem, sharding = options.problem(named), named["x"].sharding
        shards = Shards.of(problem, sharding.mesh, sharding.spec)
        varying = frozenset().union(*map(_compat.varying_axes, avals))
        synchronised = frozenset(() if options.axis_index_groups else options.axis_names)

        def aval(name: str) -> Any:
            array = result_type(name, problem, options)
            placed = jax.core.ShapedArray(
                array.shape, array.dtype, sharding=NamedSharding(sharding.mesh, shards.spec(name))
            )
            axes = varying - synchronised if name in STATS else varying
            return _compat.with_varying_axes(placed, axes)

        return [aval(name) for name in result_names(self.pass_, options)]

    def _lower(
        self,
        ctx: mlir.LoweringRuleContext,
        *values: Any,
        operands: tuple[str, ...],
        options: Options,
    ) -> Any:
        named = dict(zip(operands, values, strict=True))
        with in_precision_of(options.dtype, *(aval.dtype for aval in ctx.avals_in)):
            return _sharding.lower(ctx, named, self.pass_, options)


training = Operation("training", "forward")
inference = Operation("inference", "normalise")

forward = Operation("forward", "forward")
backward = Operation("backward", "backward")
moments = Operation("moments", "moments")
normalise = Operation("normalise", "normalise")
gradient_sums = Operation("gradient_sums", "gradient_sums")
input_gradient = Operation("input_gradient", "input_gradient")

ALL = (training, inference, forward, backward, moments, normalise, gradient_sums, input_gradient)
