"""The manual's Python blocks run, page by page, and its links lead somewhere."""

import re
import sys
import types

import pytest

import jax_cudnn_bn as bn
from tests.harness import ROOT

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_the_examples_run(page, monkeypatch, tmp_path):
    text = page.read_text()
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dataclasses look it up.
    monkeypatch.chdir(tmp_path)
    try:
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # So tracebacks give the line.
            exec(compile(padding + block[1], page, "exec"), vars(module))
    finally:
        bn.config.reset()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_local_links_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
