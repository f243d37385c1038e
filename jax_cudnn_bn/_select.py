"""Pickles from the first release look for these classes here."""

from jax_cudnn_bn._routing.rules import Choice, UnsupportedError

__all__ = ["Choice", "UnsupportedError"]
