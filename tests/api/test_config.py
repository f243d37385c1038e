"""The settings: precedence, threads, jit's cache and misspellings."""

import concurrent.futures

import jax
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import harness

X = np.ones((2, 3, 4), np.float32)


@pytest.fixture(autouse=True)
def restore_settings():
    yield
    bn.config.reset()


def test_defaults():
    assert bn.config.current() == bn.config.Settings(
        "auto", "auto", "NHWC", "auto", False, None, False
    )


def test_argument_beats_override_beats_update_beats_environment(monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_BN_IMPLEMENTATION", "xla")
    assert bn.config.current().implementation == "xla"
    bn.config.update(implementation="cudnn")
    assert bn.config.current().implementation == "cudnn"
    with bn.config.override(implementation="cuda"):
        bn.config.update(implementation="auto", mode="spatial")
        assert bn.config.current() == bn.config.Settings("cuda", "spatial")
        assert bn.config.current(implementation="xla").implementation == "xla"
    assert bn.config.current().implementation == "auto"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("mode", "Spatial", "spatial"),
        ("layout", "ncl", "NCHW"),
        ("kernel_layout", "NHWC", "NHWC"),
        ("autotune", "1", True),
        ("forward_mode", "false", False),
        ("workspace_limit", "4096", 4096),
        ("workspace_limit", "", None),
    ],
)
def test_the_environment(monkeypatch, name, text, value):
    monkeypatch.setenv(f"JAX_CUDNN_BN_{name.upper()}", text)
    assert getattr(bn.config.current(), name) == value


def test_none_lifts_an_outer_workspace_limit():
    bn.config.update(workspace_limit=0)
    with bn.config.override(workspace_limit=None):
        assert bn.config.current().workspace_limit is None


def test_a_change_reaches_jitted_functions_and_the_right_threads():
    channels = jax.jit(lambda x: bn.moments(x).mean)

    def here_and_elsewhere():
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            return channels(X).size, other.submit(channels, X).result().size

    assert here_and_elsewhere() == (4, 4)
    with bn.config.override(layout="NCHW"):
        assert here_and_elsewhere() == (3, 4)
    bn.config.update(layout="NCHW")
    assert here_and_elsewhere() == (3, 3)
    assert bn.moments(X, axis=-1).mean.size == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"implmentation": "xla"},
            "'implmentation' is not a setting.*Did you mean 'implementation'",
        ),
        ({"mode": "persistant"}, "got 'persistant'. Did you mean 'persistent'"),
        ({"kernel_layout": None}, "kernel_layout must be one of"),
        ({"autotune": "maybe"}, "autotune must be True or False; got 'maybe'"),
        ({"workspace_limit": -1}, "workspace_limit must be None or a whole number"),
        ({"workspace_limit": True}, "workspace_limit must be None or a whole number"),
    ],
)
def test_a_misspelt_setting_raises_and_changes_nothing(settings, message):
    with pytest.raises(ValueError, match=message):
        bn.config.update(layout="NCHW", **settings)
    with pytest.raises(ValueError, match=message), bn.config.override(layout="NCHW", **settings):
        pass
    assert bn.config.current() == bn.config.Settings()


def test_a_misspelt_environment_value_raises_until_it_is_overruled(monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_BN_MODE", "spacial")
    with pytest.raises(ValueError, match=r"JAX_CUDNN_BN_MODE must be.*Did you mean 'spatial'"):
        bn.batch_norm_training(X)
    bn.config.update(mode="auto")
    assert bn.batch_norm_training(X)[0].shape == X.shape


def test_a_misspelt_environment_variable_warns():
    script = "import sys; sys.stderr = sys.stdout; import jax_cudnn_bn"
    output = harness.output_of(harness.start_python("-c", script, JAX_CUDNN_BN_AUTOTUN="1"))
    assert "JAX_CUDNN_BN_AUTOTUN is ignored" in output
    assert "Did you mean 'AUTOTUNE'" in output
