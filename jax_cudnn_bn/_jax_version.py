"""The releases of JAX that the package knows. Importing this refuses one that is too old."""

import jax

OLDEST = (0, 10, 2)
NEWEST_TESTED = (0, 12, 2)

if jax.__version_info__ < OLDEST:
    _oldest = ".".join(map(str, OLDEST))
    raise ImportError(
        f"jax_cudnn_bn needs JAX {_oldest} or later, and this is {jax.__version__}. "
        f'Upgrade it: pip install --upgrade "jax>={_oldest}".'
    )
