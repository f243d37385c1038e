"""Seeded random cases against the oracle. `--property-cases` sets how many per backend."""

import itertools
import math
import random

from tests.support.cases import Case

_SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 31, 35, 64, 100, 129, 256, 1000)
_MAX_ELEMENTS = 60_000
_DTYPES = ("float16", "bfloat16", "float32")
_OTHER_ACTIVATIONS = ("leaky_relu", "silu", "elu", "hard_swish", "gelu", "exact_gelu", "mish")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--property-cases")))


def random_case(rng):
    def sometimes(chance, *values):
        return rng.choice(values) if rng.random() < chance else None

    rank = rng.choice((2, 2, 3, 4, 4, 5))
    shapes = (tuple(rng.choices(_SIZES, k=rank)) for _ in itertools.count())
    shape = next(shape for shape in shapes if math.prod(shape) <= _MAX_ELEMENTS)
    axes = rng.choice([(-1,), (1,), tuple(rng.sample(range(rank), rng.randint(1, rank - 1)))])
    dtype = sometimes(0.1, "float64") or rng.choice(_DTYPES)
    training = rng.random() < 0.8
    mask = tuple(rng.choice((1, size)) for size in shape)
    padding = tuple(1 if a in axes or a - rank in axes else n for a, n in enumerate(mask))
    return Case(
        shape,
        axes,
        dtype,
        param_dtype=rng.choice(("float32", "float32", dtype, None)),
        out_dtype=sometimes(0.2, "float32", *_DTYPES),
        activation=sometimes(0.4, *_OTHER_ACTIVATIONS)
        or rng.choice((None, "relu", "relu", "relu6")),
        residual=sometimes(0.4, dtype, dtype, dtype, "float32"),
        mask=sometimes(0.3 * training, mask, padding, padding),
        epsilon=rng.choice((1e-5, 1e-3, 0.1)),
        training=training,
        groups=sometimes(0.2, 1, 2, 5),
        mode=sometimes(0.2, "spatial") or "auto",
        kernel_layout=sometimes(0.2, "NHWC", "NCHW") or "auto",
        seed=rng.getrandbits(32),
    )


def test_random_case(backend, seed):
    rng = random.Random(f"{backend} {seed}")
    cases = (random_case(rng) for _ in itertools.count())
    next(case for case in cases if case.runs_on(backend)).check(backend)
