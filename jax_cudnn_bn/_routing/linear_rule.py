"""What becomes of a linear layer before a norm. `benchmarks/layers.py` measures the choices."""

from jax_cudnn_bn._backends import cuda, cuda_linear
from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._routing import layout, rules
from jax_cudnn_bn._spec.call import SPLIT
from jax_cudnn_bn._spec.problem import Problem

# With more inputs, the kernels' repeated products cost more than the trips that they save.
_MOST_PAYING_INPUTS = 128
# A product that widens this much takes no longer to repeat than its result takes to write.
_LEAST_REPEATED_WIDENING = 4
_LEAST_REPEATED_BYTES = 24 << 20


def refusal(problem: Problem, target: Target | None) -> str | None:
    """Why XLA runs the layer, and not the linear kernels, or None."""
    return _why_they_cannot(problem, target) or _why_it_does_not_pay(problem)


def repeats_layer(problem: Problem, target: Target | None) -> bool:
    """Whether, where XLA runs the layer, backward repeats it so that its result is not kept."""
    (channels,), rows, inputs = problem.stats_shape, problem.rows, problem.inputs or 0
    return (
        _why_they_cannot(problem, target) is None
        and problem.neighbours.reader != "sum"
        and channels >= _LEAST_REPEATED_WIDENING * inputs
        and (not isinstance(rows, int) or 2 * rows * channels >= _LEAST_REPEATED_BYTES)
    )


def _why_they_cannot(problem: Problem, target: Target | None) -> str | None:
    settings = problem.settings
    if settings.implementation not in ("auto", "cuda"):
        return f"implementation is {settings.implementation!r}"
    if settings.implementation == "auto" and settings.mode != "auto":
        return "a named mode puts the norm on cuDNN"
    if settings.kernel_layout == "NCHW":
        return "the linear kernels run channels last, and kernel_layout is 'NCHW'"
    if problem.rows == 0:
        return "x is empty, so there is nothing to launch"
    seen = layout.transposed(problem)
    needed = max(cuda_linear.workspace_bytes(p, seen) for passes in SPLIT.values() for p in passes)
    return (
        cuda_linear.refusal(seen)
        or (target and cuda.absence(target))
        or rules.site_refusal(problem, needed)
    )


def _why_it_does_not_pay(problem: Problem) -> str | None:
    """The kernels save trips of the result through memory, for more of the input, and launches.

    Where one block cannot hold all channels, backward saves fewer, and needs one more launch.
    """
    (channels,), rows, inputs = problem.stats_shape, problem.rows, problem.inputs or 0
    if inputs > _MOST_PAYING_INPUTS:
        return f"the linear kernels are slower with more than {_MOST_PAYING_INPUTS} inputs"
    in_one_block = cuda_linear.fits_one_block(problem, planes=1, repeats_product=True)
    saved, least = (channels - inputs, 2**22) if in_one_block else (channels - 2 * inputs, 2**24)
    if saved <= 0:
        return f"it takes {inputs} channels to {channels}, which widens too little to pay"
    if isinstance(rows, int) and rows * saved < least:
        return f"it has {rows} rows, which at these widths are too few to pay"
    if problem.neighbours.reader == "sum":
        return "only a sum reads y, which XLA then never writes"
    return None
