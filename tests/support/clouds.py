"""The last layer of a PointNet, and clouds for it."""

import flax.linen as nn

from tests.support import products
from tests.support.layer_cases import normal

_BOTH = {"cuda_maximum_marks": 1, "cuda_maximum_gradients": 1}
_LINEAR = {"cuda_linear_gradient_sums": 1, "cuda_linear_input_gradient": 1}
LAUNCHES = {
    "training": {"cuda_maximum_moments": 1} | _BOTH | _LINEAR,
    "frozen": {"cuda_maximum_peaks": 1} | _BOTH,
}


def pointnet(x, parameters, axis_name=None, kind="training", activation=nn.relu, axes=1, **options):
    weights, vectors = parameters
    z = products.convolve(x, weights[(None,) * (x.ndim - 2)], **options)
    return activation(products.norm(z, vectors, kind, axis_name)).max(axes)


def draw(shape, channels, seed):
    """The scales have every sign. A cloud is padded with copies of its points, which tie."""
    x, vectors = normal(seed, shape), products.vectors((seed, 2), channels)
    if copies := shape[-2] // 3:
        x[..., -copies:, :] = x[..., :copies, :]
    vectors["scale"][1::7], vectors["bias"][1] = 0, 0.5
    return x, (products.weights((seed, 1), shape[-1], channels), vectors)
