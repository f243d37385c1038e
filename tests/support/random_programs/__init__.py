"""Seeded random programs, in which `fuse(f)` is compared with `f`."""

import contextlib
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from tests.support import cpu_compiler, harness
from tests.support.random_programs import steps

SHAPE = (8, 6, 6, steps.CHANNELS)
_MOST_NUDGES = 64
_PARTS = harness.HOST_DEVICES
_SCHEMES = ["plain"] * 6 + ["vmap", "named vmap", "shard_map", "synchronised", "Auto", "Explicit"]


def _on_what_it_changes(transform, function):
    """A real function returns only what it computes, so the rest of the state passes around it."""

    def step(state):
        leaves, tree = jax.tree.flatten(state)
        found = {}

        def inner(leaves):
            results, found["tree"] = jax.tree.flatten(function(tree.unflatten(leaves)))
            places = {id(leaf): index for index, leaf in enumerate(leaves)}
            found["sources"] = [places.get(id(leaf)) for leaf in results]
            return [leaf for leaf in results if id(leaf) not in places]

        computed = iter(transform(inner)(leaves))
        results = (next(computed) if i is None else leaves[i] for i in found["sources"])
        return found["tree"].unflatten(results)

    return step


def _scanned(function):
    return lambda xs: [y[1] for y in lax.scan(lambda *_: ((), function(xs)), (), length=2)[1]]


def _branched(function):
    def other(xs):
        return [-y for y in function(xs)]

    return lambda xs: lax.cond(xs[0].sum() > -6e4, function, other, xs)


_NESTINGS = [jax.jit, jax.jit, jax.checkpoint, jax.checkpoint, _scanned, _branched]


def _nested(rng, chain, depth=0):
    """One step that runs a chain of them, with transformations around random stretches."""
    while len(chain) > 1 and depth < 3 and rng.random() < 0.55:
        start = rng.randrange(len(chain))
        end = rng.randint(start + 1, min(start + 4, len(chain)))
        inner = _nested(rng, chain[start:end], depth + 1)
        chain = [*chain[:start], _on_what_it_changes(rng.choice(_NESTINGS), inner), *chain[end:]]
        depth += 1
    return lambda state: functools.reduce(lambda state, step: step(state), chain, state)


@dataclasses.dataclass
class Program:
    seed: int

    def __post_init__(self):
        rng = random.Random(self.seed)
        self.scheme = rng.choice(_SCHEMES)
        self.dtype = rng.choice(["float32", "float32", "bfloat16", "float16"])
        self.implementation = rng.choice(["auto", "auto", "auto", "cuda", "xla"])
        self.fuses_inside, self.checks_types = rng.random() < 0.5, rng.random() < 0.7
        chain = [step for _ in range(rng.choice([1, 1, 2, 3])) for step in steps.block(rng)]
        self._step = _nested(rng, chain)
        is_on_cpu = self._is_sharded or not harness.has_gpu()
        is_fragile = is_on_cpu and any(step in steps.EXTREMES for step in chain)
        self._compiler = (
            cpu_compiler.one_operation_at_a_time if is_fragile else contextlib.nullcontext
        )
        values = np.random.default_rng(self.seed)
        self.x = np.asarray(values.normal(0.4, 1.7, SHAPE), self.dtype).astype(np.float32)
        self.parameters = jax.tree.map(np.float32, steps.parameters(values))

    def __str__(self):
        return f"program {self.seed} ({self.scheme}, {self.dtype}, {self.implementation})"

    def local(self, x, parameters, dtype=None):
        """The program on one example, shard or whole batch."""
        axis_name = "part" if self.scheme in ("named vmap", "synchronised") else None
        h = x.astype(dtype or self.dtype)
        known = parameters | {"data": lax.stop_gradient(x[:, ::-1]), "unit": jnp.ones((), h.dtype)}
        state = self._step(steps.State(h, h, (), known, axis_name))
        return [state.h, *state.side]

    def function(self, wrap, dtype=None):
        def local(x, parameters):
            return self.local(x, parameters, dtype)

        if self.fuses_inside:
            return self._spread(wrap(local))
        return wrap(self._spread(local))

    def report(self, platform):
        with self._context():
            spread = self._spread(lambda x, parameters: self.local(x, parameters))
            return bn.report(bn.fuse(spread), *self._arguments(self.x), platform=platform)

    def runner(self, wrap, dtype=None):
        """A compiled function from x to the results and the gradients."""

        def with_gradients(x, parameters):
            results, pullback = jax.vjp(self.function(wrap, dtype), x, parameters)
            cotangents = [
                jnp.zeros_like(y) + np.random.default_rng(i).normal(size=y.shape).astype(y.dtype)
                for i, y in enumerate(results)
            ]
            # Frozen norms take other ways where nothing is differentiated.
            return results + self.function(wrap, dtype)(x, parameters), pullback(cotangents)

        with self._context(), self._compiler():
            lowered = jax.jit(with_gradients).lower(*self._arguments(self.x))
            program = lowered.compile({"xla_backend_optimization_level": 0})

        def run(x):
            with self._context():
                return jax.device_get(program(*self._arguments(x)))

        return run

    def check(self):
        original = self.runner(lambda f: f)
        unfused, actual = original(self.x), self.runner(bn.fuse)(self.x)
        types = jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), (unfused, actual))
        assert types[0] == types[1], self
        if (
            self.dtype == "float16"
            and not np.isfinite(np.concatenate(_grouped(unfused), None)).all()
        ):
            self.dtype = "bfloat16"  # The original overflows, and so is no yardstick.
            return self.check()
        eps = float(jnp.finfo(self.dtype).eps)
        expected, floor = unfused, 2e-4
        if self.dtype != "float32":
            expected, floor = self.runner(lambda f: f, "float32")(self.x), eps**0.5
            # Rounding can make a channel constant, where the original's own gradient is NaN.
            expected = jax.tree.map(
                lambda wide, own: np.where(np.isfinite(own), wide, np.nan), expected, unfused
            )
        # Rounding now and then moves a value across a kink, which changes a gradient by far more
        # than itself. The yardstick is what the last bit of x can do to the original.
        errors, noise = _errors(actual, expected), _errors(unfused, expected)
        rng = np.random.default_rng(self.seed)
        for _ in range(_MOST_NUDGES):
            if np.all(errors <= 3 * noise + floor):
                return
            nudged = self.x * rng.choice(np.float32([1 - eps, 1, 1 + eps]), SHAPE)
            noise = np.maximum(noise, _errors(original(nudged), expected))
        if self.dtype == "float32":  # The original itself may have cancelled its digits away.
            with jax.enable_x64(True):
                exact = self.runner(lambda f: f, "float64")(self.x)
            if np.all(_errors(actual, exact) <= 2 * _errors(unfused, exact) + floor):
                return
        raise AssertionError(f"{self}: the errors are {errors}, against the original's {noise}")

    @functools.cached_property
    def _mesh(self):
        kind = AxisType.Explicit if self.scheme == "Explicit" else AxisType.Auto
        return jax.make_mesh((_PARTS,), ("part",), (kind,), devices=jax.devices("cpu"))

    @property
    def _is_sharded(self):
        return self.scheme in ("shard_map", "synchronised", "Auto", "Explicit")

    @contextlib.contextmanager
    def _context(self):
        mesh = jax.set_mesh(self._mesh) if self._is_sharded else contextlib.nullcontext()
        settings = bn.config.override(implementation=self.implementation)
        with mesh, settings, jax.default_matmul_precision("highest"):
            yield

    def _arguments(self, x):
        parameters = dict(self.parameters)
        if self.scheme == "Explicit":  # Or JAX cannot differentiate a convolution by them.
            parameters["filters"] = jax.device_put(parameters["filters"], P())
        return jax.device_put(x, P("part") if self._is_sharded else None), parameters

    def _spread(self, local):
        if self.scheme in ("shard_map", "synchronised"):
            specs = {"in_specs": (P("part"), P()), "out_specs": P("part")}
            return jax.shard_map(local, **specs, check_vma=self.checks_types)
        if self.scheme in ("vmap", "named vmap"):
            mapped = jax.vmap(local, (0, None), axis_name="part")
            return lambda x, parameters: mapped(x.reshape(_PARTS, -1, *SHAPE[1:]), parameters)
        return local


def _grouped(outcome):
    """Each result, x's gradient, and the parameters' gradients as one."""
    results, (dx, dparameters) = outcome
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(dparameters)])
    return [np.asarray(array, np.float64) for array in (*results, dx, flat)]


def _errors(actual, expected):
    """Wherever the yardstick is finite. A root's gradient is not, on a constant channel."""
    errors = []
    for a, b in zip(_grouped(actual), _grouped(expected), strict=True):
        a, b = a[np.isfinite(b)], b[np.isfinite(b)]
        errors.append(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-2 * max(b.size, 1) ** 0.5))
    return np.array(errors)
