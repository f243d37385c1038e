"""Loads a pretrained ResNet-50 into Flax, checks it, and fine-tunes it with frozen statistics.

The weights are `timm/resnet50.a1_in1k` (Wightman, Touvron and Jégou, Apache 2.0), a download of
100 MB. The task is to tell crops of scikit-learn's two sample photographs apart (by danielbuechele
and vultilion, CC BY 2.0).

    python examples/finetune_resnet.py
"""

import argparse
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from flax import traverse_util
from sklearn.datasets import load_sample_images

import jax_cudnn_bn as bn

# The three largest logits for the middle of each photograph, from torchvision 0.28's ResNet-50.
EXPECTED_LOGITS = (
    {698: 1.8844, 449: -1.7626, 663: -2.2610},
    {883: 2.2537, 868: -0.0171, 846: -3.5067},
)


class ResNet(nn.Module):
    """Its layers are Flax's own, and are named as in PyTorch."""

    classes: int = 1000
    dtype: Any = jnp.float32
    norm_dtype: Any = None  # Flax's default, which gives float32.
    depths: tuple[int, ...] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def unit(x: jax.Array, conv: str, norm: str, width: int, side: int, stride: int = 1) -> Any:
            options = {"padding": side // 2, "use_bias": False, "dtype": self.dtype, "name": conv}
            x = nn.Conv(width, (side, side), stride, **options)(x)
            return nn.BatchNorm(use_running_average=True, dtype=self.norm_dtype, name=norm)(x)

        x = nn.relu(unit(x, "conv1", "bn1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                name, width = f"layer{stage + 1}.{block}", 64 << stage
                stride = 2 if stage and not block else 1
                y = nn.relu(unit(x, f"{name}.conv1", f"{name}.bn1", width, 1))
                y = nn.relu(unit(y, f"{name}.conv2", f"{name}.bn2", width, 3, stride))
                y = unit(y, f"{name}.conv3", f"{name}.bn3", 4 * width, 1)
                if not block:
                    x = unit(
                        x, f"{name}.downsample.0", f"{name}.downsample.1", 4 * width, 1, stride
                    )
                x = nn.relu(x + y)
        return nn.Dense(self.classes, dtype=self.dtype, name="fc")(x.mean((1, 2)))


def from_pytorch(state: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Flax's variables, from a `state_dict` of NumPy arrays."""
    flat = {}
    for key, array in state.items():
        layer, kind = key.rsplit(".", 1)
        if kind.startswith("running_"):
            flat["batch_stats", layer, kind.removeprefix("running_")] = array
        elif kind == "weight" and array.ndim > 1:
            flat["params", layer, "kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif kind in ("weight", "bias"):
            flat["params", layer, kind.replace("weight", "scale")] = array
    return jax.device_put(traverse_util.unflatten_dict(flat))


def pretrained() -> dict[str, Any]:
    path = huggingface_hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    return from_pytorch(safetensors.numpy.load_file(path))


def standardised(images: Any) -> np.ndarray:
    return ((np.stack(images) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype("f4")


def crops(rng: np.random.Generator, batch: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Random crops, and the photograph that each comes from."""
    photos, labels = load_sample_images().images, np.arange(batch) % 2
    corners = rng.integers(np.subtract(photos[0].shape[:2], side), size=(batch, 2))
    pairs = zip(labels, corners, strict=True)
    return standardised([photos[n][i : i + side, j : j + side] for n, (i, j) in pairs]), labels


def check_logits(variables: dict[str, Any]) -> None:
    images = standardised([photo[100:324, 208:432] for photo in load_sample_images().images])
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(jax.jit(bn.fuse(ResNet()).apply)(variables, images))
    pairs = zip(logits, EXPECTED_LOGITS, strict=True)
    error = max(abs(row[n] - value) for row, expected in pairs for n, value in expected.items())
    print(f"The logits are within {error:.1e} of PyTorch's.")
    if not error < 0.02:
        raise SystemExit("That is more than rounding explains.")


def finetune(
    model: ResNet, variables: dict[str, Any], steps: int, batch: int, side: int, rate: float
) -> float:
    """Trains every parameter, with a new last layer. Returns the last loss."""
    inputs = len(variables["params"]["fc"]["kernel"])
    head = {"kernel": jnp.zeros((inputs, model.classes)), "bias": jnp.zeros(model.classes)}
    params, stats = variables["params"] | {"fc": head}, variables["batch_stats"]
    model, optimizer = bn.fuse(model), optax.sgd(rate, momentum=0.9)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, stats: Any, images: Any, labels: Any) -> tuple[Any, ...]:
        def loss_fn(params: Any) -> jax.Array:
            logits = model.apply({"params": params, "batch_stats": stats}, images)
            logits = logits.astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    rng, state = np.random.default_rng(0), optimizer.init(params)
    print(bn.report(step, params, state, stats, *crops(rng, batch, side)))
    for number in range(steps):
        params, state, loss = step(params, state, stats, *crops(rng, batch, side))
        print(f"step {number + 1}: loss {loss:.4f}", flush=True)
    return float(loss)


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description="Fine-tune a ResNet-50 with frozen statistics.")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4 if on_cpu else 128)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    variables = pretrained()
    check_logits(variables)
    dtype = jnp.float32 if on_cpu else jnp.bfloat16
    model = ResNet(classes=2, dtype=dtype, norm_dtype=dtype)
    finetune(model, variables, arguments.steps, arguments.batch, side=224, rate=0.02)


if __name__ == "__main__":
    main()
