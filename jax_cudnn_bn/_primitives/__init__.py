"""The JAX primitives, with their rules for lowering, differentiation and vmap."""

from jax_cudnn_bn._primitives import derivatives, vmap  # noqa: F401 (they register the rules)
