"""The steps that run a stage. Lowering, tuning, `explain` and `fuse` all ask here."""

import dataclasses
import warnings
from typing import Any, NamedTuple

from jax_cudnn_bn._kernels import layout, norm, table
from jax_cudnn_bn._kernels.family import Family, Site, Target
from jax_cudnn_bn._ops.call import SPLIT, Call, Stage
from jax_cudnn_bn._ops.problem import Problem


class UnsupportedError(NotImplementedError):
    """A named implementation cannot run this input."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """The backend that runs a stage, and for each of the others the reason why it does not."""

    backend: str
    reasons: dict[str, str]


class Step(NamedTuple):
    """One stage on one family. `reasons` say why it is not on the other backends."""

    stage: Stage
    problem: Problem
    family: Family
    reasons: dict[str, str]

    @property
    def backend(self) -> str:
        return self.family.backend


class Apart(NamedTuple):
    """No family takes in the outermost layer. XLA runs it, as `problem` has it."""

    problem: Problem
    reason: str

    @property
    def rest(self) -> Problem:
        return (
            self.problem.without_source()
            if self.problem.is_source_outermost
            else self.problem.without_layer()
        )


def route(stage: Stage, problem: Problem, site: Site) -> list[Step] | Apart:
    """One fused step if a kernel takes it, or else the two split ones.

    Raises:
      UnsupportedError: a named implementation cannot run a step.
    """
    may_fuse = stage in SPLIT and site.is_alone and not obstacle_to_fusing(problem)
    if problem.layers:
        return _with_layers(stage, problem, site, may_fuse)
    if stage not in SPLIT:
        return [_choose(stage, problem, site)]
    if may_fuse and (fused := _choose(stage, problem, site)).backend != "xla":
        return [fused]
    reduce, apply = SPLIT[stage]
    first = _choose(reduce, problem, site)
    if first.backend == "xla":  # It fuses both; a kernel there would only add a trip.
        return [first, first._replace(stage=apply, problem=problem)]
    return [first, _choose(apply, problem, site)]


def obstacle_to_fusing(problem: Problem) -> str | None:
    """Why even one device runs the split stages, with XLA's work between them."""
    is_merged = problem.norm.merged_channels > 1
    return norm.obstacle_to_merging(layout.transposed(problem)) if is_merged else None


def unfolded(stage: Stage, problem: Problem, site: Site) -> tuple[list[Step], list[Apart]]:
    """The steps that are left once the layers that run apart are gone, and those layers."""
    layers = []
    while isinstance(found := route(stage, problem, site), Apart):
        layers.append(found)
        problem = found.rest
    return found, layers


def _with_layers(stage: Stage, problem: Problem, site: Site, may_fuse: bool) -> list[Step] | Apart:
    """One family runs every stage that meets a layer, since they share private arrays."""
    reasons = dict.fromkeys(table.BACKENDS, f"it cannot take in the {problem.layers[-1].noun}")
    stand_in = problem
    for family in table.families_for(problem):
        parts = (stage,) if may_fuse and stage in family.stages else SPLIT.get(stage, (stage,))
        reason = family.exclusion(stage, problem) or table.refusal(family, parts[-1], problem, site)
        if family.private and stage in SPLIT["backward"] and not problem.sums_find_direct_term:
            reason = reason or "the kernels run the two backward stages only together"
        if not reason and (reason := table.objection(family, parts[-1], problem, site)):
            stand_in = family.stand_in(problem)
        if reason:
            reasons[family.backend] = reason
            continue
        del reasons[family.backend]
        return [
            _choose(part, problem, site)
            if part == "moments" and not problem.source
            else Step(part, _for_stage(part, problem, site), family, reasons)
            for part in parts
        ]
    return Apart(stand_in, reasons["cuda"])


def _for_stage(stage: Stage, problem: Problem, site: Site) -> Problem:
    """What follows the moments must not make a backend refuse them, or force a cast on x."""
    if stage != "moments" or (problem.source and problem.layer):  # One pass then serves both.
        return problem
    bare = problem.bare(problem.dtype)
    # Nor does XLA fuse across a collective.
    return bare if site.is_alone else bare.with_surroundings(reader="memory")


def _choose(stage: Stage, problem: Problem, site: Site) -> Step:
    """For a norm alone. For a fused stage, `xla` means that its split stages run."""
    problem, name = _for_stage(stage, problem, site), problem.settings.implementation
    if name == "auto" or any(size == 0 for size in problem.shape):
        return _choose_by_rule(stage, problem, site)
    others = {other: f"implementation is {name!r}" for other in table.BACKENDS if other != name}
    reason = table.refusal(table.BACKENDS[name], stage, problem, site)
    if reason is None:
        return Step(stage, problem, table.BACKENDS[name], others)
    if stage == "gradient_sums" and problem.norm.frozen:
        del others["xla"]
        return Step(stage, problem, table.BACKENDS["xla"], others | {name: reason})
    message = (
        f"implementation={name!r} cannot run the {stage} stage for x of shape {problem.shape} and "
        f"type {problem.dtype} on {site.target and site.target.platform}: {reason.rstrip('.')}."
    )
    if not problem.norm.is_stock:
        raise UnsupportedError(
            f"{message} Use implementation='auto' to let another backend run it."
        )
    step = _choose_by_rule(stage, problem, site)
    if site.target is not None:
        warnings.warn(f"{message} It runs on {step.backend}.", RuntimeWarning, stacklevel=1)
    return step._replace(reasons=step.reasons | {name: reason})


def _choose_by_rule(stage: Stage, problem: Problem, site: Site) -> Step:
    reasons = {}
    for family in table.families_for(problem):
        reason = (
            family.exclusion(stage, problem)
            or table.refusal(family, stage, problem, site)
            or table.objection(family, stage, problem, site)
        )
        if reason is None:
            break
        reasons[family.backend] = reason
    later = dict.fromkeys(table.BACKENDS, f"{family.backend} comes first")
    del later[family.backend]
    return Step(stage, problem, family, later | reasons)


def for_backward(stage: Stage, problem: Problem) -> Problem:
    """The problem of a forward stage that saves what its backward stage will need.

    This is settled while tracing, before the platform and the sharding are known.
    """
    has_own_mean = problem.has_offset and problem.norm.merged_channels > 1
    problem = problem.with_saved(is_wanted=True, has_own_mean=has_own_mean)
    if not problem.norm.may_have_gate or problem.layer or _fuses_on_cudnn(stage, problem):
        return problem
    return problem.with_saved(gate_axis=layout.choose_gate_axis(problem))


def obstacle_to_gradient(problem: Problem) -> str | None:
    """Why a frozen norm's source is on a kernel only while it is not differentiated."""
    if not (problem.norm.frozen and problem.source) or problem.layer:
        return None
    alone, saving = (
        _with_layers("normalise", problem.with_saved(is_wanted=is_wanted), Site(), False)
        for is_wanted in (False, True)
    )
    return saving.reason if isinstance(saving, Apart) and not isinstance(alone, Apart) else None


def _fuses_on_cudnn(stage: Stage, problem: Problem) -> bool:
    """It has bits of its own for a gate, which it makes from the residual."""
    if not is_pinned(problem) or stage != "forward":
        return False
    try:
        (first, *_), _ = unfolded(stage, problem, Site())
    except UnsupportedError:  # Lowering raises it, and names the platform.
        return False
    seen = layout.Handover.of(first.problem, first.family).problem
    return first.backend == "cudnn" and first.family.fuses(stage, seen)


def is_pinned(call: Call) -> bool:
    """Whether the settings ask for a particular kernel, which must then get the whole call."""
    implementation, mode = call.settings.implementation, call.settings.mode
    return mode != "auto" if implementation == "auto" else implementation != "xla"


def is_left_to_xla(problem: Problem) -> bool:
    """Whether its statistics are frozen, and no machine would apply them outside XLA."""
    is_raced = problem.settings.autotune and problem.settings.implementation == "auto"
    return problem.norm.frozen and not (is_pinned(problem) or is_raced or problem.layers)


def target_of(device: Any) -> Target:
    """With the name that lowering gives the platform, where the device says just "gpu"."""
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    return Target(platform, (device,))
