"""The model benchmarks compare what they claim to. Their speed is not tested."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from benchmarks import critics, equal_training
from benchmarks.models import __main__ as command
from benchmarks.models import results
from benchmarks.models.case import Case, Data

pytestmark = pytest.mark.slow


def traced(model):
    apply = jax.make_jaxpr(lambda *arguments: model.apply(*arguments, True))
    return apply(model.params, model.stats, model.input_type(2, 32))


def calls_in(jaxpr):
    for eqn in jaxpr.eqns:
        yield from [eqn.params["call"]] if eqn.primitive.name.startswith("batch_norm") else []
        yield from calls_in(eqn.params["jaxpr"]) if "jaxpr" in eqn.params else []


@pytest.mark.parametrize(
    ("name", "activations", "residuals"),
    [
        ("resnet50", 7, 2),
        ("resnet50_default_dtype", 7, 2),
        ("mobilenet_v2", 7, 1),
        ("mobilenet_v3", 7, 2),
        ("efficientnet_b0", 7, 1),
        ("resnet18", 5, 2),
        ("densenet121", 9, 0),
        ("unet", 6, 0),
        ("resnet50_float32", 7, 2),
        ("resnet18_module", 5, 2),
        ("small_resnet", 5, 2),
        ("yolo", 8, 0),
    ],
)
def test_every_activation_and_shortcut_is_fused(name, activations, residuals):
    original, fused = (command.MODELS[name](variant, True) for variant in ("original", "fused"))
    for part in "params", "stats":
        assert jax.tree.leaves(getattr(fused, part)) == jax.tree.leaves(getattr(original, part))

    def calls(model):
        return list(calls_in(traced(model)))

    found = calls(fused)
    assert not calls(original)
    assert sum(call.norm.activation is not None for call in found) == activations
    assert sum(call.norm.has_residual for call in found) == residuals
    assert not any(call.surroundings.reader == "unknown" for call in found)
    assert found[-1].surroundings.reader == ("memory" if name == "unet" else "sum")


@pytest.mark.parametrize(
    ("name", "norms"), [("resnet50_group_norm", 6), ("diffusion_unet", 15), ("latent_decoder", 5)]
)
def test_the_group_norms_are_fused(any_layer_pays, name, norms):
    """All but the ResNet's last, which XLA fuses with the mean after it."""
    found = calls_in(traced(command.MODELS[name]("stock", True)))
    assert sum(call.norm.is_per_example and bool(call.norm.activation) for call in found) == norms


@pytest.mark.parametrize("name", [name for name in command.MODELS if "float" in name])
def test_a_model_computes_in_the_type_of_its_name(name):
    program = str(traced(command.MODELS[name]("original", True)))
    assert ("bf16[" in program, ":f16[" in program) == ("bfloat16" in name, "_float16" in name)


def test_the_conformer_has_its_stated_size_and_only_its_batch_norms_are_fused():
    model = command.MODELS["conformer"]("stock", False)
    assert model.input_type(128, 224) == jax.ShapeDtypeStruct((64, 500, 512), "bfloat16")
    activations = [call.norm.activation for call in calls_in(traced(model))]
    assert [activation.name for activation in activations if activation] == ["silu"] * 4


def test_the_split_variant_runs_the_kernels_of_shared_statistics(kernels):
    model = command.MODELS["small_resnet"]("stock", True)
    for split in False, True:
        case = Case("", "", "training", lambda: model, {"split": split}, Data.make(model, 2, 8))
        case.lower()
        text = case.lowered.as_text()
        assert ("cuda_input_gradient" in text, "cuda_backward" in text) == (split, not split)


def test_a_failed_or_wrong_variant_is_reported():
    model = command.MODELS["resnet18"]("swapped", True)
    data = Data.make(model, 2, 8)
    group = [
        Case("resnet18", "good", "training", lambda: model, {}, data),
        Case("resnet18", "bad", "training", lambda: model, {"mode": "misspelt"}, data),
    ]
    command.compile_all(group)
    command.measure(group, rounds=1, steps=1)
    good, bad = group
    assert good.record["losses"][-1] < good.record["losses"][0]
    assert "misspelt" in bad.record["error"] and "| bad | failed |" in results.table([group])

    bad.checked = good.checked * 1.05
    results.compare(bad, good)
    assert not bad.record["matches"]


def test_the_critics_are_timed_only_if_they_train_alike(monkeypatch):
    assert [*critics.measure(batch=16, width=8, steps=3)] == [
        "original",
        "stock",
        "swapped",
        "fused",
    ]
    monkeypatch.setattr(critics.bn, "fuse", lambda apply: lambda state, x: apply(state, x**2))
    with pytest.raises(AssertionError, match="stock"):
        critics.measure(batch=16, width=8, steps=3)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("bottleneck", "linear"),
        ("mobile", "depthwise"),
        ("dense", "projection"),
        ("group", "group"),
    ],
)
def test_each_model_for_equal_training_takes_its_kernels(any_layer_pays, name, kernel):
    model = bn.fuse(equal_training.MODELS[name](nn.BatchNorm, jnp.bfloat16))
    x = jax.ShapeDtypeStruct((64, 8, 8, 1), "float32")
    variables = jax.eval_shape(lambda x: model.init(jax.random.key(0), x, False), x)
    forward = jax.jit(lambda *arguments: model.apply(*arguments, True, mutable=True))
    lowered = forward.trace(variables, x).lower(lowering_platforms=("cuda",))
    assert any(kernel in call for call in equal_training.custom_calls(lowered))


@pytest.mark.parametrize(("shift", "equal"), [(0.01, True), (0.5, False)])
def test_equal_training_is_judged_by_the_spread_between_seeds(shift, equal):
    losses, mistakes = np.array([[2.0, 1.0], [2.2, 1.1]]), [7, 4]
    curves = {
        "original": {"loss": losses, "mistakes": mistakes},
        "fused": {"loss": losses + shift, "mistakes": mistakes},
    }
    assert equal_training.summarise(curves)[1] is equal
