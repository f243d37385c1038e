"""What a family of kernels offers: two fused stages and four split ones, on one device's data.

A stage takes and returns arrays under the names in `_ops/operands.py`, and ignores any that it
does not need. Brackets mark those that the problem may lack.

    moments         x, [mask] -> mean, var, count
    normalise       the same, scale, bias, mean, var, [factor, keep], [residual]
                      -> y, [copy], [gate]
    gradient_sums   the same, dy, [dcopy], [gate] -> dscale, dbias, [dresidual]
    input_gradient  the same, count, dscale, dbias, [dresidual] -> dx
    forward         moments and normalise in one
    backward        gradient_sums and input_gradient in one

`dresidual` is the cotangent of the activation's input. Below, dz is that of the normalised values,
which differs from it by the branch, and x_hat is `(x - mean) / sqrt(var + epsilon)`.

- The moments are biased. A channel with no element has a mean and a variance of zero.
- A NaN or infinity in a masked-out position is read as 0, and its dx is 0.
- `dscale` and `dbias` are the sums of dz * x_hat and of dz over all positions, masked ones too.
- `input_gradient` gets those sums already multiplied by the scale, because the replicas that they
  span need not share one:
  `dx = (scale * dz - mask * (dbias + x_hat * dscale) / max(count, 1)) / sqrt(var + epsilon)`.
- The backward stages get the residual only if `Call.keeps_residual`.
- A family may leave `copy` out.
- Only a fused stage merges channels. `forward` then adds any `offset` before it does so. It
  returns as `mean` what to take from x itself, and x's `own_mean`. Other stages ignore `offset`.
- With a layer, y and dy are that layer's, and `gradient_sums` also returns the gradients of its
  parameters, and as dx the direct term. If the call measures, `normalise` returns this device's
  moments of y, and `gradient_sums` gets y, `y_mean`, `dy_sum` and `dy_squares`.
- Native kernels get adjacent channel axes, and no empty array.
"""

import dataclasses
from typing import Any, NamedTuple

from jax_cudnn_bn._ops.call import SPLIT, Replicas, Stage
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem

SPLIT_STAGES = (*SPLIT["forward"], *SPLIT["backward"])


class Target(NamedTuple):
    """What a program is lowered for.

    Attributes:
      platform: as lowering names it.
      devices: those that will run it. With none, any of the platform's may.
    """

    platform: str
    devices: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a stage runs.

    Attributes:
      target: None stands for a machine that has every backend.
      shards: the mesh axes that split x's reduced axes. Every result spans them.
      replicas: the axes that the caller named. Parameter gradients stay local to these.
      is_automatic: whether XLA chooses the sharding, after the route has been chosen.
    """

    target: Target | None = None
    shards: Replicas = dataclasses.field(default_factory=Replicas)
    replicas: Replicas = dataclasses.field(default_factory=Replicas)
    is_automatic: bool = False

    @property
    def is_alone(self) -> bool:
        """Whether the statistics span no other device."""
        return not (self.shards.names or self.replicas.names)


class Family:
    """Kernels for the calls that hold certain layers. Native ones see the problem in their layout.

    Attributes:
      backend: the name by which users know it.
      source, layer: the kinds of record that a call must have there.
      stages: those that it has kernels for.
      private: the arrays that only travel from one of its stages to the next.
      takes_group_norm: whether it runs a norm whose channels share their statistics.
    """

    backend: str
    source: type[Layer] | type[None] = type(None)
    layer: type[Layer] | type[None] = type(None)
    stages: tuple[Stage, ...] = (*SPLIT, *SPLIT_STAGES)
    private: tuple[str, ...] = ()
    takes_group_norm = False

    def exclusion(self, stage: Stage, problem: Problem) -> str | None:
        """Why the settings do not let us choose it."""
        return None

    def absence(self, target: Target) -> str | None:
        """Why it runs nothing on the target."""
        return None

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        """Why it cannot run the stage."""
        return None

    def objection(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        """Why it would not pay."""
        return None

    def takes_mixed_types(self, problem: Problem) -> bool:
        """If not, every activation-sized array is cast to the statistics' type for it."""
        return True

    def fuses(self, stage: Stage, problem: Problem) -> bool:
        """If not, it gets the bare norm, and the formula applies the epilogue."""
        return True

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        """The scratch memory that the stage asks XLA for."""
        return 0

    def stand_in(self, problem: Problem) -> Problem:
        """The problem as XLA should run it, where these kernels would not pay."""
        return problem

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        raise NotImplementedError
