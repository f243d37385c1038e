"""The steps that run a pass. Lowering, tuning, `explain` and `fuse` all ask here."""

import dataclasses
from typing import Any, NamedTuple

from jax_cudnn_bn._backends import BACKENDS, cuda, cuda_pool
from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._routing import layout, linear_rule, rules
from jax_cudnn_bn._routing.rules import Choice, UnsupportedError
from jax_cudnn_bn._spec.call import SPLIT, Call, Pass, Replicas
from jax_cudnn_bn._spec.problem import Problem


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a pass runs.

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


class Step(NamedTuple):
    """One pass on one backend.

    Attributes:
      layer_refusal: why XLA runs the linear layer or the activation before the norm. The problem
        is then that of the norm.
      repeats_layer: whether backward then runs it again, rather than keep its result.
    """

    pass_: Pass
    problem: Problem
    choice: Choice
    layer_refusal: str | None = None
    repeats_layer: bool = False

    @property
    def backend(self) -> str:
        return self.choice.backend


def route(pass_: Pass, problem: Problem, site: Site) -> list[Step]:
    """One fused step if a kernel takes it, or else the two split ones.

    Raises:
      UnsupportedError: a named implementation cannot run a step.
    """
    if problem.inputs is not None:
        return _route_linear(pass_, problem, site)
    if problem.norm.input_activation:
        return _route_activated(pass_, problem, site)
    if problem.norm.pool:
        return _route_pooled(pass_, problem, site)
    if pass_ == "backward" and problem.saved.reserve_bytes:
        # A reserve is of use only to the backend that filled it.
        first, *_ = route("forward", problem, site)
        if not _reserve_bytes(first):
            problem = problem.with_saved(reserve_bytes=0)

    def step(part: Pass) -> Step:
        # What follows the moments must not make a backend refuse them, or force a cast on x.
        own = problem.bare(problem.dtype) if part == "moments" else problem
        if part == "moments" and not site.is_alone:  # Nor does XLA fuse across a collective.
            own = own.with_neighbours(reader="memory")
        return Step(part, own, rules.choose(part, own, site.target))

    if pass_ not in SPLIT:
        return [step(pass_)]
    if site.is_alone and (fused := step(pass_)).backend != "xla":
        return [fused]
    reduce, apply = SPLIT[pass_]
    first = step(reduce)
    # XLA fuses an elementwise pass with its own reduction; a kernel there would only add a trip.
    return [first, Step(apply, problem, first.choice) if first.backend == "xla" else step(apply)]


def _route_linear(pass_: Pass, problem: Problem, site: Site) -> list[Step]:
    if reason := linear_rule.refusal(problem, site.target):
        steps = route(pass_, problem.without_layer(), site)
        repeats = linear_rule.repeats_layer(problem, site.target)
        return [step._replace(layer_refusal=reason, repeats_layer=repeats) for step in steps]
    choice = Choice("cuda", dict.fromkeys(("cudnn", "xla"), "it cannot take in the layer"))
    return [
        Step(part, problem.bare(problem.dtype) if part == "moments" else problem, choice)
        for part in SPLIT.get(pass_, (pass_,))
    ]


def _route_activated(pass_: Pass, problem: Problem, site: Site) -> list[Step]:
    steps = route(pass_, problem.without_layer(), site)
    reason = cuda.input_activation_refusal(layout.transposed(problem))
    if steps[0].pass_ not in SPLIT or steps[0].backend != "cuda":
        reason = "the norm does not run as one kernel of ours"
    if reason:
        return [step._replace(layer_refusal=reason) for step in steps]
    return [steps[0]._replace(problem=problem)]


def _route_pooled(pass_: Pass, problem: Problem, site: Site) -> list[Step]:
    seen = layout.transposed(problem)
    plain = problem.with_norm(pool=None).with_neighbours(reader="memory")
    reason = (
        rules.choose("normalise", plain, site.target).reasons.get("cuda")
        or cuda_pool.refusal(seen)
        or rules.site_refusal(problem, cuda_pool.workspace_bytes(seen))
    )
    if site.is_automatic:
        reason = reason or "XLA may shard this call across the pool's windows"
    if pass_ in SPLIT["backward"]:
        reason = reason or "the pool kernels run the two backward passes only together"
    choice = Choice("cuda", dict.fromkeys(("cudnn", "xla"), "cuda takes in the pool"))
    if reason:
        choice = Choice("xla", {"cuda": reason, "cudnn": "it cannot take in the pool"})
    last = SPLIT.get(pass_, (pass_,))
    first = route("moments", problem.bare(problem.dtype), site) if pass_ == "forward" else []
    return first + [Step(part, problem, choice) for part in last[len(first) :]]


def for_backward(pass_: Pass, problem: Problem) -> Problem:
    """The problem of a forward pass that saves what its backward pass will need.

    This is settled while tracing, before the platform and the sharding are known.
    """
    gate_axis = layout.choose_gate_axis(problem) if problem.norm.may_have_gate else None
    problem = problem.with_saved(is_wanted=True, gate_axis=gate_axis)
    if pass_ != "forward" or not all(isinstance(size, int) for size in problem.shape):
        return problem
    try:
        first, *_ = route(pass_, problem, Site())
    except UnsupportedError:  # Lowering raises it, and names the platform.
        return problem
    return problem.with_saved(reserve_bytes=_reserve_bytes(first))


def is_pinned(call: Call) -> bool:
    """Whether the settings ask for a particular kernel, which must then get the whole call."""
    implementation, mode = call.settings.implementation, call.settings.mode
    return mode != "auto" if implementation == "auto" else implementation != "xla"


def may_take_a_kernel(problem: Problem) -> bool:
    """Whether any machine would normalise by given statistics outside XLA."""
    is_raced = problem.settings.autotune and problem.settings.implementation == "auto"
    return is_pinned(problem) or is_raced or route("normalise", problem, Site())[0].backend != "xla"


def target_of(device: Any) -> Target:
    """With the name that lowering gives the platform, where the device says just "gpu"."""
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    return Target(platform, (device,))


def _reserve_bytes(step: Step) -> int:
    if step.pass_ != "forward":
        return 0
    seen = layout.Handover.of(step.problem, step.backend).problem
    return BACKENDS[step.backend].reserve_bytes(seen)
