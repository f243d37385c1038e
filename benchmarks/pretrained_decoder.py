"""Compares a pretrained decoder that has group norms with itself, with `fuse` and without.

The weights are `stabilityai/sd-vae-ft-mse` (Stability AI, MIT licence), without the attention in
the decoder's middle. The latents are smooth noise. Errors are against float64.

    python -m benchmarks.pretrained_decoder diffusion_pytorch_model.safetensors
"""

import argparse
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from safetensors.numpy import load_file

import jax_cudnn_bn as bn
from benchmarks.accuracy import error
from benchmarks.models.linen_diffusion import LATENT_CHANNELS, Decoder
from benchmarks.ops.report import table

_LATENT_DEVIATION = 5.5


def parameters(weights: dict[str, np.ndarray], latents: np.ndarray) -> Any:
    """Flax's, from Diffusers' names and layouts."""

    def of(path: tuple[str, ...], _: Any) -> np.ndarray:
        array = weights[
            ".".join(["decoder", *path[:-1], "bias" if path[-1] == "bias" else "weight"])
        ]
        return array.transpose(2, 3, 1, 0) if path[-1] == "kernel" else array

    shapes = jax.eval_shape(Decoder().init, jax.random.key(0), latents)["params"]
    return traverse_util.path_aware_map(of, shapes)


def results(wrap: Callable[[Any], Any], dtype: Any, params: Any, latents: Any) -> dict[str, Any]:
    """The image, and the gradients of a loss that owes nothing to its rounding."""
    model = wrap(Decoder(dtype=dtype))

    @jax.jit
    def step(params: Any, latents: jax.Array) -> Any:
        image, pullback = jax.vjp(lambda p, z: model.apply({"params": p}, z), params, latents)
        return image, *pullback(np.random.default_rng(1).normal(size=image.shape).astype(dtype))

    lowered = step.lower(params, latents)
    if wrap is bn.fuse and "cuda_group_backward" not in lowered.as_text():
        raise SystemExit(f"The kernels do not run:\n{bn.report(step, params, latents)}")
    image, dparams, dlatents = jax.device_get(lowered.compile()(params, latents))
    flat = traverse_util.flatten_dict(dparams)
    return {"image": image, "dlatents": dlatents} | {
        f"d{kind}": np.concatenate([a.ravel() for path, a in flat.items() if path[-1] == kind])
        for kind in ("kernel", "scale", "bias")
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Check group norm on a trained model.")
    parser.add_argument("weights", type=pathlib.Path, help="the model's safetensors file")
    parser.add_argument(
        "--side", type=int, default=8, help="of the latents; images have 8 times it"
    )
    arguments = parser.parse_args(argv)
    noise = jax.random.normal(jax.random.key(0), (1, 4, 4, LATENT_CHANNELS))
    shape = 1, arguments.side, arguments.side, LATENT_CHANNELS
    latents = _LATENT_DEVIATION * np.asarray(jax.image.resize(noise, shape, "cubic"))
    given = parameters(load_file(arguments.weights), latents), latents
    with jax.enable_x64(True):
        exact = results(lambda model: model, np.float64, *jax.tree.map(np.float64, given))
    rows, is_right = [], True
    for dtype in "float32", "bfloat16":
        both = [results(wrap, dtype, *given) for wrap in (lambda model: model, bn.fuse)]
        pairs = [[error(found[name], exact[name]) for found in both] for name in exact]
        rows.append([dtype, *(f"{stock:.1e} / {fused:.1e}" for stock, fused in pairs)])
        is_right &= all(fused <= 2 * stock for stock, fused in pairs)
    print(table(["Flax / fused", *exact], rows))
    if not is_right:
        raise SystemExit("A result has more than twice Flax's error.")


if __name__ == "__main__":
    main()
