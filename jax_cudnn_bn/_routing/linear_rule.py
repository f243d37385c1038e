"""Whether the linear kernels take a layer together with its norm."""

from jax_cudnn_bn._backends import cuda, cuda_linear
from jax_cudnn_bn._routing import layout, rules
from jax_cudnn_bn._spec.call import SPLIT
from jax_cudnn_bn._spec.problem import Problem

# The kernels save trips of the layer's result through memory. They pay with more trips of its
# input, more arithmetic and more launches.
LEAST_WIDENING = 3
LEAST_ELEMENTS = 2**22


def refusal(problem: Problem, platform: str | None) -> str | None:
    """Why the layer runs apart from the norm, or None."""
    settings = problem.settings
    if settings.implementation not in ("auto", "cuda"):
        return f"implementation is {settings.implementation!r}"
    if settings.implementation == "auto" and settings.mode != "auto":
        return "a named mode puts the norm on cuDNN"
    if settings.kernel_layout == "NCHW":
        return "the linear kernels run channels last, and kernel_layout is 'NCHW'"
    seen = layout.transposed(problem)
    needed = max(cuda_linear.workspace_bytes(p, seen) for passes in SPLIT.values() for p in passes)
    return (
        cuda_linear.refusal(seen)
        or _why_it_does_not_pay(problem)
        or (platform and cuda.absence(platform))
        or rules.site_refusal(problem, needed)
    )


def _why_it_does_not_pay(problem: Problem) -> str | None:
    (channels,), rows = problem.stats_shape, problem.rows
    assert problem.inputs is not None
    if channels < LEAST_WIDENING * problem.inputs:
        return f"it widens {problem.inputs} channels to {channels}, which is too little to pay"
    if isinstance(rows, int) and rows * channels < max(LEAST_ELEMENTS, 1):
        return f"its result has {rows * channels} elements, which is too few to pay"
    if problem.neighbours.reader == "sum":
        return "only a sum reads y, which XLA then never writes"
    return None
