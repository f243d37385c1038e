"""The primitives, with their abstract evaluation and lowering.

`training` and `inference` are what the public functions bind. They compute the same as `forward`
and `normalise`, and differ from them in being differentiated through the backward kernels.
`fuse` binds `linear_training` and `activated_training`, which also hold the linear layer or the
activation before the norm.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_cudnn_bn import _compat
from jax_cudnn_bn._backends import cards
from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._primitives import lowering
from jax_cudnn_bn._routing.route import Site
from jax_cudnn_bn._running import steps
from jax_cudnn_bn._running.shards import Shards
from jax_cudnn_bn._spec.call import Call, Pass
from jax_cudnn_bn._spec.operands import STATS, Arrays, result_names, type_of
from jax_cudnn_bn._spec.problem import Problem, in_precision_of


class Operation(Primitive):
    """A primitive over named arrays.

    Its equation has two parameters: `operands`, the names in order, and `call`. Results come
    in the order of `result_names`.
    """

    multiple_results = True

    def __init__(self, name: str, pass_: Pass) -> None:
        super().__init__(f"batch_norm_{name}")
        self.pass_ = pass_
        self.def_impl(functools.partial(_compat.run_eagerly, self))
        self.def_abstract_eval(self._result_avals)
        # A rule of its own for each platform that can have kernels keeps their choices apart in
        # a program lowered for several.
        for platform in (None, "cpu", "cuda"):
            mlir.register_lowering(self, functools.partial(self._lower), platform=platform)

    def __call__(self, arrays: Arrays, call: Call) -> Arrays:
        if _compat.failure():  # Every native backend is then absent, on any platform.
            site = Site(Target("cuda"), replicas=call.norm.replicas)
            return steps.run(self.pass_, Problem.of(call, arrays), site, arrays)
        results = self.bind(*arrays.values(), operands=tuple(arrays), call=call)
        return dict(zip(result_names(self.pass_, call, "weights" in arrays), results, strict=True))

    def _result_avals(self, *avals: Any, operands: tuple[str, ...], call: Call) -> list[Any]:
        # JAX would lower a program once for all cards. Asking must not start its backends.
        if _compat.backends_have_started() and cards.differ():
            _compat.lower_for_each_device(ALL)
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
            axes = varying - synchronised if name in STATS else varying
            return _compat.with_varying_axes(placed, axes)

        return [aval(name) for name in result_names(self.pass_, call, "weights" in named)]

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
            return lowering.lower(ctx, named, self.pass_, call)


training = Operation("training", "forward")
inference = Operation("inference", "normalise")

forward = Operation("forward", "forward")
backward = Operation("backward", "backward")
moments = Operation("moments", "moments")
normalise = Operation("normalise", "normalise")
gradient_sums = Operation("gradient_sums", "gradient_sums")
input_gradient = Operation("input_gradient", "input_gradient")

# The same, of `x @ weights`.
linear_training = Operation("linear_training", "forward")
linear_forward = Operation("linear_forward", "forward")
linear_backward = Operation("linear_backward", "backward")
linear_moments = Operation("linear_moments", "moments")
# Of `input_activation(x + input_bias)`.
activated_training = Operation("activated_training", "forward")

WITHOUT_LAYER = {
    linear_training: training,
    linear_forward: forward,
    linear_backward: backward,
    linear_moments: moments,
}
# The passes that differentiation puts in the place of each public primitive.
PASSES = {
    training: (forward, backward),
    inference: (normalise, gradient_sums),
    linear_training: (linear_forward, linear_backward),
    activated_training: (forward, backward),
}
ALL = (
    *(inference, normalise, gradient_sums, input_gradient, activated_training),
    *WITHOUT_LAYER,
    *WITHOUT_LAYER.values(),
)
