"""The package as installed: its extension, its imports, its types and its self-check."""

import ast
import importlib.metadata
import importlib.resources
import pathlib
import platform
import re

import jax
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn import __main__ as self_check
from jax_cudnn_bn import _extension
from jax_cudnn_bn._backends import xla
from tests import harness

PACKAGE = importlib.resources.files("jax_cudnn_bn")


@pytest.mark.skipif(platform.system() != "Linux", reason="the extension is built only on Linux")
class TestExtension:
    def test_it_loaded_and_every_target_has_a_version(self):
        assert _extension.failure() is None
        assert len(_extension.target_names()) >= 9
        for name in _extension.target_names():
            assert re.fullmatch(r"jax_cudnn_bn_(cuda|cudnn)_\w+_v\d+", name)

    def test_the_stub_lists_what_it_exports(self):
        stub = ast.parse((PACKAGE / "_native.pyi").read_text()).body
        declared = {node.name for node in stub if isinstance(node, ast.FunctionDef)}
        declared |= {node.target.id for node in stub if isinstance(node, ast.AnnAssign)}
        assert declared == {name for name in dir(_extension.native()) if name[0] != "_"}
        assert (PACKAGE / "py.typed").is_file()

    def test_importing_starts_no_backend_and_loads_no_framework_or_cuda_library(self):
        script = (
            "import sys, jax\n"
            "loaded = lambda: {*sys.modules, *open('/proc/self/maps').read().split()}\n"
            "before = loaded()\n"
            "import jax_cudnn_bn\n"
            "jax.config.update('jax_num_cpu_devices', 3)  # Raises once a backend has started.\n"
            "print('', *loaded() - before, '')"
        )
        loaded = harness.output_of(harness.start_python("-c", script))
        assert pathlib.Path(_extension.native().__file__).name in loaded
        assert not re.findall(r" flax | equinox |libcudnn\.so|libcuda\.so", loaded)


def test_the_self_check_passes_or_says_why_a_backend_is_missing(capsys):
    assert self_check.main() == 0
    report = capsys.readouterr().out
    native = "self-check passed" if harness.has_gpu() else "unavailable: it runs on NVIDIA GPUs"
    for backend, state in {"cuda": native, "cudnn": native, "xla": "self-check passed"}.items():
        assert re.search(rf"^  {backend} +{state}", report, re.MULTILINE)


def test_the_self_check_notices_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(xla, "inverse_deviation", lambda problem, var: 1 / var)
    jax.clear_caches()
    try:
        assert self_check.main() == 1
    finally:
        jax.clear_caches()
    assert re.search(r"xla +self-check FAILED", capsys.readouterr().out)


def test_the_self_check_reports_a_misspelt_setting(capsys, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_BN_MODE", "spacial")
    assert self_check.main() == 1
    assert "Did you mean 'spatial'?" in capsys.readouterr().out


def test_the_version_is_the_distributions():
    assert re.fullmatch(r"\d+\.\d+\.\d+", bn.__version__)
    for distribution in importlib.metadata.distributions(name="jax-cudnn-bn"):
        assert distribution.version == bn.__version__
