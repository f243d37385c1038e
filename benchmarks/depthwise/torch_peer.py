"""PyTorch's convolution alone, channels last. It reads JAX's buffers without a copy."""

from collections.abc import Sequence
from typing import Any

import jax
import torch

from benchmarks.depthwise.cases import Layer
from benchmarks.depthwise.data import Batch, Primals
from benchmarks.ops.peers import synchronise
from benchmarks.timing import Job


def jobs(layer: Layer, batches: Sequence[Batch]) -> tuple[Job, Job]:
    """The forward pass and the whole step."""
    torch.backends.cudnn.benchmark = True
    tensors = [_to_torch(batch) for batch in jax.block_until_ready(batches)]
    padding = [window // 2 for window in tensors[0][1].shape[2:]]

    def forward(repeat: int) -> torch.Tensor:
        x, weights, _ = tensors[repeat % len(tensors)]
        return torch.conv2d(x, weights, None, layer.stride, padding, groups=layer.channels)

    def step(repeat: int) -> tuple[torch.Tensor, ...]:
        x, weights, dy = tensors[repeat % len(tensors)]
        y = forward(repeat)
        return y, *torch.autograd.grad(y, (x, weights), dy)

    return Job(forward, synchronise), Job(step, synchronise)


def to_jax(layer: Layer, y: torch.Tensor, results: Sequence[torch.Tensor]) -> Any:
    """What the two jobs return, in the form that XLA's convolution gives it."""

    def take(tensor: torch.Tensor, shape: tuple[int, ...]) -> jax.Array:
        copy = tensor.detach().reshape(shape).clone(memory_format=torch.contiguous_format)
        synchronise()
        return jax.dlpack.from_dlpack(copy)

    y, step_y, dx = (tensor.movedim(1, -1) for tensor in (y, *results[:2]))
    dweights = take(results[2].movedim(0, -1).float(), (*layer.windows, layer.channels))
    gradients = Primals(take(dx, layer.x_shape), dweights)
    return take(y, layer.y_shape), (take(step_y, layer.y_shape), gradients)


def _to_torch(batch: Batch) -> tuple[torch.Tensor, ...]:
    x, weights, dy = map(torch.from_dlpack, (batch.primals.x, batch.primals.weights, batch.dy))
    if x.ndim == 3:  # Only images can be channels last, so a sequence becomes one row.
        x, weights, dy = x[:, None], weights[None], dy[:, None]
    weights = weights.movedim(-1, 0)[:, None].to(x.dtype)
    weights = weights.clone(memory_format=torch.channels_last)
    return x.movedim(-1, 1).requires_grad_(), weights.requires_grad_(), dy.movedim(-1, 1)
