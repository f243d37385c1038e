"""What became of each norm, and which backends will run it."""

import dataclasses
import os
import pathlib
import sys
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.report import FusedCall
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._routing.route import Site, Step
from jax_cudnn_bn._routing.rules import UnsupportedError
from jax_cudnn_bn._running import preview
from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.problem import Problem

# A report should point at the user's call, not at this package's insides.
source_info_util.register_exclusion(f"{pathlib.Path(__file__).parents[1]}{os.sep}")
# Nor at a framework's. Excluding those in the same way would change JAX's own messages.
_FRAMEWORKS = ("flax", "equinox", "haiku", "keras")
_MOST_FRAMES = 32


@dataclasses.dataclass(frozen=True)
class Finding:
    """A report's entry, all but the backends, which depend on where the program will run.

    Attributes:
      primitive: the pass and the problem of the one that now stands for the norm, if any does.
      sharding: that of x's type.
    """

    entry: FusedCall
    primitive: tuple[Pass, Problem] | None
    sharding: Any

    @classmethod
    def of(cls, unit: Unit) -> "Finding":
        problem = unit.joined_problem
        entry = dataclasses.replace(
            _entry(unit.node.eqn, unit.problem.shape, unit.reason),
            absorbed=tuple(unit.absorbed),
            before=tuple(unit.before),
            notes=tuple(unit.notes),
        )
        primitive = None if unit.is_folded else (unit.operation.pass_, problem)
        sharding = type_of(unit.operands["x"]).sharding
        if len(problem.shape) > len(entry.shape):
            rank = problem.norm.group_rank
            sharding = sharding.update(
                spec=jax.P(*sharding.spec[:rank], None, *sharding.spec[rank:])
            )
        return cls(entry, primitive, sharding)

    @classmethod
    def left(cls, eqn: JaxprEqn, shape: tuple[int, ...], reason: str) -> "Finding":
        """For another library's norm that keeps its own code."""
        entry = dataclasses.replace(_entry(eqn, shape, reason), notes=("it runs as written",))
        return cls(entry, None, None)

    def within(self, scope: str) -> "Finding":
        return dataclasses.replace(self, entry=self.entry.within(scope))

    def routed(self, target: Target, default_sharding: Any) -> FusedCall:
        """`default_sharding` stands in if x's type names no mesh."""
        steps: list[Step] = []
        try:
            if self.primitive:
                first, problem = self.primitive
                sharding = default_sharding if self.sharding.mesh.empty else self.sharding
                site = Site(target, replicas=problem.norm.replicas.on(self.sharding.mesh))
                steps.extend(preview.with_gradient(first, problem, site, sharding))
        except UnsupportedError as error:
            notes = [f"it raises UnsupportedError: {error}"]
        else:
            notes = self._why_not_kernels(steps)
        passes = tuple((step.pass_, step.backend) for step in steps)
        before = self.entry.before
        if steps and steps[0].layer_refusal:
            again = ", and again backward to save memory" if steps[0].repeats_layer else ""
            taken = problem.norm.input_activation
            what, names = ("activation", ("bias", taken.name)) if taken else ("layer", ("linear",))
            notes.insert(0, f"the {what} before it runs apart{again}: {steps[0].layer_refusal}")
            before = tuple(name for name in before if name not in names)
        if "stem" in before and target.platform != "cuda":
            notes.insert(0, "the convolution before it is rewritten only on NVIDIA GPUs")
            before = tuple(name for name in before if name != "stem")
        notes = [*self.entry.notes, *notes]
        return dataclasses.replace(self.entry, before=before, passes=passes, notes=tuple(notes))

    def _why_not_kernels(self, steps: list[Step]) -> list[str]:
        reasons = [step.choice.reasons["cuda"] for step in steps if step.backend == "xla"]
        return [f"not on our kernels: {reason}" for reason in reasons[:1]]


def _entry(eqn: JaxprEqn, shape: tuple[int, ...], reason: str | None) -> FusedCall:
    return FusedCall(str(eqn.source_info.name_stack), _caller(eqn), shape, (), reason)


def _caller(eqn: JaxprEqn) -> str:
    """The innermost line of the user's own code, which tells apart norms that have no name."""
    frames = source_info_util.summarize(eqn.source_info, _MOST_FRAMES).split("\n")[::-1]
    folders = tuple(
        f"{folder}{os.sep}"
        for name in _FRAMEWORKS
        for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    return next((frame for frame in frames if not frame.startswith(folders)), frames[0])
