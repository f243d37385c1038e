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
from jax_cudnn_bn._kernels import extension
from jax_cudnn_bn._ops import norm
from tests.support import harness

pytestmark = pytest.mark.slow

PACKAGE = importlib.resources.files("jax_cudnn_bn")


@pytest.mark.skipif(platform.system() != "Linux", reason="the extension is built only on Linux")
class TestExtension:
    def test_it_loaded_and_every_target_has_a_version(self):
        assert extension.failure() is None
        assert len(extension.target_names()) >= 9
        for name in extension.target_names():
            assert re.fullmatch(r"jax_cudnn_bn_(cuda|cudnn)_\w+_v\d+(_uncaptured)?", name)

    def test_the_stub_lists_what_it_exports(self):
        stub = ast.parse((PACKAGE / "_native.pyi").read_text()).body
        declared = {node.name for node in stub if isinstance(node, ast.FunctionDef)}
        declared |= {node.target.id for node in stub if isinstance(node, ast.AnnAssign)}
        assert declared == {name for name in dir(extension.native()) if name[0] != "_"}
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
        assert pathlib.Path(extension.native().__file__).name in loaded
        assert not re.findall(r" flax | equinox |libcudnn\.so|libcuda\.so", loaded)


def test_the_self_check_passes_or_says_why_a_backend_is_missing(capsys):
    assert self_check.main() == 0
    report = capsys.readouterr().out
    native = "self-check passed" if harness.has_gpu() else "unavailable: it runs on NVIDIA GPUs"
    for backend, state in {"cuda": native, "cudnn": native, "xla": "self-check passed"}.items():
        assert re.search(rf"^  {backend} +{state}", report, re.MULTILINE)


def test_the_self_check_notices_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(norm, "inverse_deviation", lambda problem, var: 1 / var)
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


# Each may import only those after it.
LAYERS = ["_fuse", "_primitives", "_running", "_kernels", "_ops"]


def test_dependencies_point_one_way_and_only_one_file_reaches_into_jax():
    root = pathlib.Path(str(PACKAGE))
    for path in root.rglob("*.py"):
        text, layer = path.read_text(), path.relative_to(root).parts[0]
        private = re.findall(r"jax\._src|\.ctx\.|module_context|call_wrapped|debug_info", text)
        assert path.name == "_compat.py" or not private, path
        if layer in LAYERS:
            used = set(re.findall(r"from jax_cudnn_bn(?:\.| import )(\w+)", text))
            assert used <= {*LAYERS[LAYERS.index(layer) :], "_compat", "_version", "config"}, path
