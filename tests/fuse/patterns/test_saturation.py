"""Where a ReLU6 saturates, a maximum after it gets the original's gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn

MAXIMA = {
    "maximum": lambda y: y.max(1),
    "pool": lambda y: nn.max_pool(y, (y.shape[1],)),
    "reshaped": lambda y: y.reshape(-1, 4, *y.shape[2:]).max(1),
}


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", MAXIMA)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_what_rounds_to_six_takes_no_share(dtype, name):
    # Normalised, the first of every four is just below 6, and the second far above it.
    x = jnp.tile(jnp.array([0, 1, 0, -1], dtype)[:, None], (8, 2, 8))
    scale, bias = jnp.full(8, 3.0), jnp.full(8, 6 - 1e-3)

    def function(bias):
        y = nn.relu6(bn.batch_norm_training(x, scale, bias)[0])
        return MAXIMA[name](y).astype("float32").sum(), y

    fused = bn.fuse(function)
    assert fused.report(bias).calls[0].absorbed == ("relu6",)
    for each in function, fused:
        gradient, y = jax.jit(jax.grad(each, has_aux=True))(bias)
        assert (y[:, 0] == 6).all()
        np.testing.assert_array_equal(gradient, 0)
