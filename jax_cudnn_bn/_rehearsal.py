"""Finds out on import whether this JAX still has the private parts that the primitives use."""

import warnings

import jax
import jax.numpy as jnp

from jax_cudnn_bn import _api, _compat, _fuse, _jax_version


def check_jax() -> None:
    """If it has not, everything runs as ordinary JAX from then on. Starts no backend."""
    if not _compat.faults and jax.__version_info__ > _jax_version.NEWEST_TESTED:
        try:
            _trace_a_training_step()
        except ValueError:  # The user's settings or mesh: their own calls will report any fault.
            pass
        except Exception as error:  # JAX's private parts may change in any way.
            _compat.faults.append(f"{type(error).__name__}: {error}")
    if failure := _compat.failure():
        message = f"jax_cudnn_bn runs no kernels, and fuse has no effect, because {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _trace_a_training_step() -> None:
    """Lowering it would start a backend, so `_compat` lists what lowering reads."""

    @jax.checkpoint
    def block(x: jax.Array) -> jax.Array:
        y, _ = _api.batch_norm_training(x, axis=-1, implementation="xla")
        return jax.nn.relu(x + y)

    def loss(x: jax.Array) -> jax.Array:
        return jnp.sum(jax.vmap(_fuse.Fused(jax.jit(block)))(x))

    jax.jit(jax.grad(loss)).trace(jax.ShapeDtypeStruct((2, 4, 8), jnp.float32))
