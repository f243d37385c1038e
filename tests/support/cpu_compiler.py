"""Makes XLA compile faster for the CPU, which is most of what the tests spend their time on."""

import contextlib
from unittest import mock

import jax
from jax._src import compiler

# JAX 0.10 still has the older code generator, which takes a quarter of the time.
_QUICKER = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}


@contextlib.contextmanager
def hurried():
    """Skips the optimiser, so results may round otherwise than they do for users."""
    with contextlib.ExitStack() as stack:
        jax.config.update("jax_disable_most_optimizations", True)
        stack.callback(jax.config.update, "jax_disable_most_optimizations", False)
        if jax.__version_info__ < (0, 11):
            stack.enter_context(_with_options(_QUICKER))
        yield


def one_operation_at_a_time():
    """For the gradient of `jnp.max`, which looks for the elements that equal its result.

    Fusions can compute them a second time and round them differently, so that it finds none.
    """
    # Without fusions, the older code generator gets even programs of plain JAX wrong.
    emitters = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    return _with_options({"xla_disable_hlo_passes": "fusion"} | emitters)


def _with_options(options):
    """XLA reads its flags only once, and JAX takes options only for one `jit` at a time."""
    original = compiler.get_compile_options

    def extended(*args, env_options_overrides=None, **kwargs):
        overrides = options | (env_options_overrides or {})
        return original(*args, env_options_overrides=overrides, **kwargs)

    return mock.patch.object(compiler, "get_compile_options", extended)
