"""What every backend offers: two fused passes and four split ones, on one device's data.

Activation-sized arrays have `problem.shape`; for the native backends they also share
`problem.dtype`, and none is empty. Per-channel arrays have `problem.stats_shape` and
`problem.stats_dtype`. Below, dz is the cotangent of the activation's input, and x_hat is
`(x - mean) / sqrt(var + epsilon)`. A NaN or infinity in a masked-out position is read as 0, and
its dx is 0.
"""

from typing import Literal, NamedTuple, Protocol

import jax

from jax_cudnn_bn._problem import Problem

Pass = Literal["forward", "backward", "moments", "normalise", "gradient_sums", "input_gradient"]


class Stats(NamedTuple):
    """Biased moments. A channel with no element has a mean and a variance of zero."""

    mean: jax.Array
    var: jax.Array
    size: jax.Array


class Inputs(NamedTuple):
    """The primal operands. Backward passes get `residual` only behind a SiLU."""

    x: jax.Array
    scale: jax.Array
    bias: jax.Array
    residual: jax.Array | None = None
    mask: jax.Array | None = None


class Saved(NamedTuple):
    """What backward needs beyond x and the statistics.

    Attributes:
      gate: see `_gate`. Present exactly when `problem.gate_axis` is set.
      y: the output, for cuDNN alone.
      reserve: cuDNN's opaque state. Backward gets it only from the same problem's forward.
    """

    gate: jax.Array | None = None
    y: jax.Array | None = None
    reserve: jax.Array | None = None


class GradientSums(NamedTuple):
    """The sums of dz * x_hat and of dz over all positions, masked ones too.

    `dresidual` is dz itself, present exactly when `problem.residual` is set.
    """

    dscale: jax.Array
    dbias: jax.Array
    dresidual: jax.Array | None = None


class Backend(Protocol):
    """Implemented by a module or an object. Passes are traced only if `refusal` gave None.

    `dys` holds one or two cotangents of y, which add up. Passing two saves a kernel the trip
    through memory that their sum would take.
    """

    def refusal(self, problem: Problem, pass_: Pass, platform: str) -> str | None:
        """Why this backend cannot run the pass, or None if it can."""

    def workspace_bytes(self, problem: Problem, pass_: Pass) -> int:
        """The scratch memory that the pass asks XLA for."""

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[jax.Array, Stats, Saved]: ...

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        stats: Stats,
        saved: Saved,
        dys: tuple[jax.Array, ...],
    ) -> tuple[jax.Array, GradientSums]: ...

    def moments(self, problem: Problem, x: jax.Array, mask: jax.Array | None) -> Stats: ...

    def normalise(
        self, problem: Problem, inputs: Inputs, mean: jax.Array, var: jax.Array
    ) -> tuple[jax.Array, Saved]: ...

    def gradient_sums(
        self,
        problem: Problem,
        inputs: Inputs,
        mean: jax.Array,
        var: jax.Array,
        saved: Saved,
        dys: tuple[jax.Array, ...],
    ) -> GradientSums: ...

    def input_gradient(
        self,
        problem: Problem,
        inputs: Inputs,
        stats: Stats,
        sums: GradientSums,
        dys: tuple[jax.Array, ...],
    ) -> jax.Array:
        """dx from sums and statistics that may span more than this device.

        Here `sums.dscale` and `sums.dbias` come already multiplied by the scale, because the
        replicas that they span need not share one:
        `dx = (scale * dz - mask * (dbias + x_hat * dscale) / max(size, 1)) / sqrt(var + epsilon)`.
        With a residual, dz is `sums.dresidual` and `dys` goes unread.
        """
