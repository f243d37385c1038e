"""Runs the examples as a user would."""

import re

import jax
import numpy as np
import pytest
from flax import traverse_util

from examples import finetune_resnet as example
from examples import train_digits
from tests.support import harness
from tests.support.comparison import assert_close

pytestmark = pytest.mark.slow


def start(script, *arguments, platforms="cpu"):
    # As users run them. Untuned, cuDNN takes half a second for each step that the demo times.
    environment = {"PYTHONPATH": str(harness.ROOT), "JAX_PLATFORMS": platforms, "XLA_FLAGS": ""}
    return harness.start_python(f"examples/{script}.py", *arguments, **environment)


def accuracies(output):
    return [float(text) for text in re.findall(r"accuracy ([\d.]+)%", output)]


def test_the_demo_reaches_its_accuracy():
    output = harness.output_of(start("train_digits", "--epochs", 6, "--implementation", "xla"))
    assert "batch norm backend: xla" in output
    assert accuracies(output)[-1] >= 97


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "cudnn"])
def test_the_demo_reaches_its_accuracy_on_the_kernels(name):
    flags = "--implementation", name, "--require-kernels"
    output = harness.output_of(start("train_digits", *flags, platforms="cuda,cpu"))
    assert re.search(rf"batch norm backend: {name} \(\d+ custom calls\)\n", output)
    assert "With fuse, on NVIDIA" in output
    assert accuracies(output)[-1] >= 97


def test_the_demo_compares_the_fused_step_with_flaxs_own(capsys):
    train_digits.compare_with_flax(train_digits.load()[0], "float32", enlargement=1)
    output = capsys.readouterr().out
    assert float(re.search(r"speed +([\d.]+)", output)[1]) > 0
    assert 0 < float(re.search(r"difference +([^,]+),", output)[1]) < 1e-2


def test_the_demo_can_insist_on_kernels():
    process = start("train_digits", "--implementation", "xla", "--require-kernels")
    with pytest.raises(AssertionError, match="holds no custom call"):
        harness.output_of(process)


def test_both_ways_of_data_parallelism_learn_alike():
    output = harness.output_of(start("data_parallel", "--epochs", 3))
    with_jit, with_shard_map = map(float, re.findall(r"loss ([\d.]+)", output))
    assert with_shard_map == pytest.approx(with_jit, rel=0.05)
    assert min(accuracies(output)) > 85


def test_every_member_of_the_ensemble_learns():
    output = harness.output_of(start("ensemble", "--members", 2, "--epochs", 3))
    assert len(accuracies(output)) == 3 and min(accuracies(output)) > 85


def test_a_pytorch_checkpoint_loads_and_fine_tunes():
    """On a small model of random weights, so that nothing is downloaded."""
    model = example.ResNet(classes=2, depths=(1,))
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 32, 32, 3)))
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    state = {"bn1.num_batches_tracked": np.array(9)}
    for (_, layer, kind), array in traverse_util.flatten_dict(variables).items():
        order = {4: (3, 2, 0, 1), 2: (1, 0), 1: (0,)}[array.ndim]
        state[f"{layer}.{names.get(kind, kind)}"] = np.transpose(array, order)
    loaded = example.from_pytorch(state)
    assert_close(loaded, variables, 0)
    assert example.finetune(model, loaded, steps=30, batch=8, side=32, rate=0.003) < 0.5
