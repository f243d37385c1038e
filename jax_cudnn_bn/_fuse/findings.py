"""What became of each norm, and which backends will run it."""

import dataclasses
import os
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_cudnn_bn._fuse import deciding, nvidia
from jax_cudnn_bn._fuse.convolutions import weights
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.patterns import next_layer
from jax_cudnn_bn._fuse.report import FusedCall
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._kernels import cards
from jax_cudnn_bn._kernels.family import Site, Target
from jax_cudnn_bn._kernels.route import Apart, Step, UnsupportedError, obstacle_to_gradient
from jax_cudnn_bn._ops.call import Kind, Stage
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._ops.stem import Stem
from jax_cudnn_bn._running import preview

# A report should point at the user's call, not at this package's insides.
source_info_util.register_exclusion(f"{pathlib.Path(__file__).parents[1]}{os.sep}")
# Nor at a framework's. Excluding those in the same way would change JAX's own messages.
_FRAMEWORKS = ("flax", "equinox", "haiku", "keras")
_MOST_FRAMES = 32
_UNDER_GRAD = re.compile(r"\bjvp\(([^()]*)\)")
_AS_WRITTEN = "it runs as written"


class _Primitive(NamedTuple):
    """`sharding` is that of x's type. A carrier is the call of a layer before the norm."""

    stage: Stage
    problem: Problem
    sharding: Any
    is_carrier: bool = False

    @classmethod
    def of(cls, unit: Unit) -> "_Primitive":
        problem, sharding = deciding.joined(unit.problem), type_of(unit.tail.start).sharding
        if len(problem.shape) > len(unit.problem.shape):
            rank = problem.norm.group_rank
            spec = jax.P(*sharding.spec[:rank], None, *sharding.spec[rank:])
            sharding = sharding.update(spec=spec)
        return cls(unit.primitive.stage, problem, sharding)

    def steps(self, target: Target, default_sharding: Any) -> Iterator[Step | Apart]:
        mesh = self.sharding.mesh
        replicas = self.problem.norm.replicas.on(mesh)
        site = Site(None if _is_elsewhere(target) else target, replicas=replicas)
        sharding = default_sharding if mesh.empty else self.sharding
        return preview.with_gradient(self.stage, self.problem, site, sharding)


@dataclasses.dataclass(frozen=True)
class Finding:
    """A report's entry, all but the backends, which depend on where the program will run.

    Attributes:
      primitives: those that now stand for the norm.
      source_names: how many of the entry's `before` belong to the call's source.
    """

    entry: FusedCall
    primitives: tuple[_Primitive, ...]
    source_names: int = 0

    @classmethod
    def of(cls, unit: Unit) -> "Finding":
        entry = dataclasses.replace(
            _entry(unit.place, unit.norm.kind, unit.problem.shape, unit.reason),
            absorbed=tuple(unit.absorbed),
            before=tuple(unit.before),
            notes=(*unit.notes, *[_AS_WRITTEN] * unit.runs_as_written),
        )
        is_plain = unit.runs_as_written or (unit.is_left_to_xla and "fold" in unit.before)
        own = _Primitive.of(unit)
        primitives = [_Primitive.of(other)._replace(is_carrier=True) for other in unit.carriers]
        if unit.measurement:
            primitives.append(own._replace(stage="moments", problem=unit.measurement.problem))
        primitives += [] if is_plain or unit.is_carried else [own]
        return cls(entry, tuple(primitives), unit.source_names)

    @classmethod
    def left(cls, eqn: JaxprEqn, kind: Kind, shape: tuple[int, ...], reason: str) -> "Finding":
        """For another library's norm that keeps its own code."""
        entry = dataclasses.replace(_entry(eqn, kind, shape, reason), notes=(_AS_WRITTEN,))
        return cls(entry, ())

    def within(self, scope: str) -> "Finding":
        return dataclasses.replace(self, entry=self.entry.within(scope))

    def after(self, earlier: "Finding") -> "Finding":
        """For a norm that a `fuse` further inside has had first."""
        own, other = self.entry, earlier.entry
        entry = dataclasses.replace(
            own,
            absorbed=other.absorbed + own.absorbed,
            before=tuple(dict.fromkeys(own.before + other.before)),
            notes=tuple(dict.fromkeys(other.notes + own.notes)),
        )
        names = self.source_names or earlier.source_names
        return dataclasses.replace(self, entry=entry, source_names=names)

    def routed(self, target: Target, default_sharding: Any) -> FusedCall:
        """`default_sharding` stands in if x's type names no mesh."""
        found: list[Step | Apart] = []
        carried: list[Step | Apart] = []
        before, is_loaded = self.entry.before, next_layer.NAME in self.entry.absorbed
        try:
            for primitive in self.primitives:
                steps = list(primitive.steps(target, default_sharding))
                found += _share(steps, primitive) if is_loaded else steps
                carried += steps * primitive.is_carrier
        except UnsupportedError as error:
            notes = [f"it raises UnsupportedError: {error}"]
        else:
            on_xla = (step for step in found if isinstance(step, Step) and step.backend == "xla")
            notes = [f"not on our kernels: {step.reasons['cuda']}" for step in on_xla][:1]
        passes = tuple((step.stage, step.backend) for step in found if isinstance(step, Step))
        if not is_loaded and any(obstacle_to_gradient(each.problem) for each in self.primitives):
            passes += (("gradient_sums", "xla"),)
        for apart in (step for step in found if isinstance(step, Apart)):
            if not (layer := apart.problem.layers[-1]).noun:
                continue
            is_source = apart.problem.is_source_outermost
            again = ", and again backward to save memory" * layer.is_repeated
            is_after = is_loaded if apart in carried else not is_source
            side = "after" if is_after else "before"
            notes.insert(0, f"the {layer.noun} {side} it runs apart{again}: {apart.reason}")
            before = self.entry.before[self.source_names :] if is_source else before
        has_stem = any(isinstance(step.problem.layer, Stem) for step in found)
        forms = set(before) & set(nvidia.NAMES) - ({"stem"} if has_stem else set())
        if forms and target.platform != "cuda":
            notes.insert(0, "the convolution before it is rewritten only on NVIDIA GPUs")
            before = tuple(name for name in before if name not in forms)
        notes = list(dict.fromkeys([*self.entry.notes, *notes]))
        if weights.NOTE in notes:
            absence = None if _is_elsewhere(target) else cards.absence(target)
            notes[notes.index(weights.NOTE)] = weights.note_for(absence, default_sharding)
        return dataclasses.replace(self.entry, before=before, passes=passes, notes=tuple(notes))


def _is_elsewhere(target: Target) -> bool:
    """Another machine's GPU is taken to have every backend, whatever is installed here."""
    return target.platform == "cuda" and not cards.local()


def _share(steps: list[Step | Apart], primitive: _Primitive) -> list[Step | Apart]:
    """For a norm that the next layer applies, and whose own call does the rest."""
    return [
        step
        for step in steps
        if isinstance(step, Apart) or (step.stage == "normalise") == primitive.is_carrier
    ]


def _entry(eqn: JaxprEqn, kind: Kind, shape: tuple[int, ...], reason: str | None) -> FusedCall:
    name = str(eqn.source_info.name_stack)
    while (bare := _UNDER_GRAD.sub(r"\1", name)) != name:
        name = bare
    return FusedCall(name.strip("/"), _caller(eqn), shape, (), reason, kind=kind)


def _caller(eqn: JaxprEqn) -> str:
    """The innermost line of the user's own code, which tells apart norms that have no name."""
    frames = source_info_util.summarize(eqn.source_info, _MOST_FRAMES).split("\n")[::-1]
    folders = tuple(
        f"{folder}{os.sep}"
        for name in _FRAMEWORKS
        for folder in getattr(sys.modules.get(name), "__path__", ())
    )
    return next((frame for frame in frames if not frame.startswith(folders)), frames[0])
