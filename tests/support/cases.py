"""One call with random operands and cotangents, checked against the oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_bn as bn
from tests.support import harness, oracle

_UNITS_OF_ARITHMETIC = 16
_UNITS_OF_STORAGE = 2


@dataclasses.dataclass(frozen=True)
class Case:
    """`mask` is the mask's shape, `residual` its type, and `groups` the size of a vmap."""

    shape: tuple
    axes: tuple = (-1,)
    dtype: str = "float32"
    param_dtype: str | None = "float32"
    out_dtype: str | None = None
    activation: str | None = None
    residual: str | None = None
    mask: tuple | None = None
    epsilon: float = 1e-5
    training: bool = True
    groups: int | None = None
    mode: str = "auto"
    kernel_layout: str = "auto"
    seed: int = 0

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = [f.name for f in fields if getattr(self, f.name) != f.default]
        return "-".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")

    @property
    def stats_dtype(self):
        return "float64" if self.dtype == "float64" else "float32"

    def runs_on(self, backend):
        if backend == "cudnn" or self.mask is None:
            return self.mask is None and (backend, self.dtype) != ("cuda", "float64")
        mask = (1,) * (len(self.shape) - len(self.mask)) + self.mask
        return backend == "xla" or (
            self.dtype != "float64" and all(mask[a] == 1 for a in self.axes)
        )

    def expect(self, arrays, cotangents):
        options = {"axes": self.axes, "epsilon": self.epsilon, "activation": self.activation}
        return oracle.batch_norm(arrays, cotangents, **options)

    def tolerance(self, name, sizes):
        units = _UNITS_OF_ARITHMETIC * float(jnp.finfo(self.stats_dtype).eps) * sizes["condition"]
        if name not in ("mean", "var"):
            stored = [self.dtype, self.out_dtype, self.residual, self.param_dtype]
            units += _UNITS_OF_STORAGE * max(float(jnp.finfo(t).eps) for t in stored if t)
        return units * sizes[name]

    def draw(self, group=0):
        """The operands, and cotangents for the results."""
        rng = np.random.default_rng((self.seed, group))
        axes = sorted(axis % len(self.shape) for axis in self.axes)
        channels = tuple(self.shape[axis] for axis in axes)
        reduced = tuple(axis for axis in range(len(self.shape)) if axis not in axes)
        centre, deviation = rng.normal(0, 3, channels), rng.uniform(0.3, 4, channels)
        x = rng.normal(
            np.expand_dims(centre, reduced), np.expand_dims(deviation, reduced), self.shape
        )
        arrays = {"x": np.array(x, self.dtype)}
        cotangents = {"y": np.array(rng.normal(size=self.shape), self.out_dtype or self.dtype)}
        if self.param_dtype:
            scale = rng.normal(0, 2, channels) * (rng.random(channels) > 0.1)
            arrays["scale"] = np.array(scale, self.param_dtype)
            arrays["bias"] = np.array(rng.normal(1, 2, channels), self.param_dtype)
        if self.residual:
            arrays["residual"] = np.array(rng.normal(size=self.shape), self.residual)
        if self.mask is not None:
            arrays["mask"] = np.array(rng.random(self.mask) < 0.7)
            arrays["x"][~arrays["mask"] & (rng.random(self.shape) < 0.2)] = np.nan
        if self.training:
            for name in ("mean", "var"):
                cotangents[name] = np.array(rng.normal(size=channels), self.stats_dtype)
        else:
            arrays["mean"] = np.array(centre + 0.5, self.stats_dtype)
            arrays["var"] = np.array(2 * deviation**2, self.stats_dtype)
        if self.activation:  # Next to a kink, rounding decides the slope.
            values, sizes = self.expect(arrays, cotangents)
            gap = oracle.distance_to_kink(values["z"], self.activation)
            cotangents["y"][gap <= self.tolerance("y", sizes)] = 0
        return arrays, cotangents

    def results(self, arrays, **keywords):
        keywords |= {"axis": self.axes, "epsilon": self.epsilon, "activation": self.activation}
        keywords |= {"scale": None, "bias": None, "dtype": self.out_dtype} | arrays
        if not self.training:
            return {"y": bn.batch_norm_inference(**keywords)}
        y, batch = bn.batch_norm_training(**keywords)
        return {"y": y, "mean": batch.mean, "var": batch.var, "count": batch.count}

    def step(self, arrays, cotangents, call=None):
        """Results and gradients, under the oracle's names."""
        moving = {name: array for name, array in arrays.items() if name != "mask"}
        results, pullback = jax.vjp(lambda m: (call or self.results)(arrays | m), moving)
        if self.training:
            cotangents = cotangents | {"count": jnp.zeros_like(results["count"])}
        return results | {f"d{name}": g for name, g in pullback(cotangents)[0].items()}

    def verify(self, actual, arrays, cotangents):
        expected, sizes = self.expect(arrays, cotangents)
        dtypes = {f"d{name}": array.dtype for name, array in arrays.items()}
        dtypes["y"] = self.out_dtype or self.dtype
        for name, got in actual.items():
            dtype = np.dtype(dtypes.get(name, self.stats_dtype))
            assert (got.shape, got.dtype) == (expected[name].shape, dtype), name
            limit, size = self.tolerance(name, sizes), sizes[name]
            if got.ndim != len(self.shape):
                limit, size = limit.reshape(got.shape), size.reshape(got.shape)
            error = abs(np.asarray(got, np.float64) - expected[name])
            may_overflow = size > float(jnp.finfo(dtype).max) / 2
            right = (error <= limit + float(jnp.finfo(dtype).smallest_subnormal)) | may_overflow
            assert right.all(), f"{name} is off by {np.max(error / limit):.3g} tolerances in {self}"

    def check(self, backend):
        """Compiles one program, and checks its results and that it ran on `backend`."""
        draws = [self.draw(group) for group in range(self.groups or 1)]
        step, operands = self.step, draws[0]
        if self.groups:
            step = functools.partial(self.step, call=jax.vmap(self.results))
            operands = jax.tree.map(lambda *leaves: np.stack(leaves), *draws)
        wide = "float64" in (self.dtype, self.param_dtype, self.out_dtype)
        settings = bn.config.override(mode=self.mode, kernel_layout=self.kernel_layout)
        with jax.enable_x64(wide), settings:
            outcome = harness.run(step, *operands)
            actual = jax.device_get(outcome.result)
        if self.training:
            assert outcome.launches == harness.fused(backend)
        assert outcome.backends == {backend}
        for group, draw in enumerate(draws):
            own = {name: a[group] for name, a in actual.items()} if self.groups else actual
            self.verify(own, *draw)
