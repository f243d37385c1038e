"""What every backend offers: two fused passes and four split ones, on one device's data.

A pass takes and returns arrays under the names in `_spec/operands.py`, and ignores any that it
does not need. Brackets mark those that the problem may lack.

    moments         x, [mask] -> mean, var, count
    normalise       the same, scale, bias, mean, var, [factor, keep], [residual]
                      -> y, [copy], [gate]
    gradient_sums   the same, dy, [dcopy], [gate] -> dscale, dbias, [dresidual]
    input_gradient  the same, count, dscale, dbias, [dresidual] -> dx
    forward         moments and normalise in one, and [reserve]
    backward        gradient_sums and input_gradient in one, given [reserve] and then y

`dresidual` is the cotangent of the activation's input. Below, dz is that of the normalised values,
which differs from it by the branch, and x_hat is `(x - mean) / sqrt(var + epsilon)`.

- The moments are biased. A channel with no element has a mean and a variance of zero.
- A NaN or infinity in a masked-out position is read as 0, and its dx is 0.
- `dscale` and `dbias` are the sums of dz * x_hat and of dz over all positions, masked ones too.
- `input_gradient` gets those sums already multiplied by the scale, because the replicas that they
  span need not share one:
  `dx = (scale * dz - mask * (dbias + x_hat * dscale) / max(count, 1)) / sqrt(var + epsilon)`.
- The backward passes get the residual only if `Call.keeps_residual`.
- A backend may leave `copy` out, and never sees a `shift`.
- Only `xla` sees a pool. y and dy are then the pooled ones.
- Only the fused passes of `cuda` see an `input_bias`. Backward then also returns `dinput_bias`.
- A native backend gets adjacent channel axes, and no empty array.
"""

from typing import Any, NamedTuple, Protocol

from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.operands import Arrays
from jax_cudnn_bn._spec.problem import Problem


class Target(NamedTuple):
    """What a program is lowered for.

    Attributes:
      platform: as lowering names it.
      devices: those that will run it. With none, any of the platform's may.
    """

    platform: str
    devices: tuple[Any, ...] = ()


class Backend(Protocol):
    """Implemented by a module. `run` is traced only if nothing was refused."""

    def absence(self, target: Target) -> str | None:
        """Why this backend runs nothing on the target, or None if it is there."""

    def refusal(self, pass_: Pass, problem: Problem, target: Target | None) -> str | None:
        """Why it cannot run the pass, or None if it can."""

    def takes_mixed_types(self, problem: Problem) -> bool:
        """If not, every activation-sized array is cast to the statistics' type for it."""

    def fuses(self, pass_: Pass, problem: Problem) -> bool:
        """If not, it gets the bare norm, and the formula applies what follows."""

    def workspace_bytes(self, pass_: Pass, problem: Problem) -> int:
        """The scratch memory that the pass asks XLA for."""

    def reserve_bytes(self, problem: Problem) -> int:
        """The size of any private state that its forward pass would like to leave for backward."""

    def run(self, pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays: ...
