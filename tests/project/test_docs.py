"""The manual's Python blocks run, page by page, and its links lead somewhere."""

import re
import sys
import types

import pytest

import jax_cudnn_bn as bn
from tests.support.harness import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.default_sizes]

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.name


@pytest.fixture
def run_examples(monkeypatch, tmp_path):
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dataclasses look it up.
    monkeypatch.chdir(tmp_path)

    def run(page):
        text = page.read_text()
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # So tracebacks give the line.
            exec(compile(padding + block[1], page, "exec"), vars(module))

    yield run
    bn.config.reset()


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_the_examples_run(page, run_examples):
    run_examples(page)


def test_the_sample_report_is_what_its_example_prints(run_examples, capsys):
    page = ROOT / "docs/report.md"
    run_examples(page)
    (sample,) = re.findall(r"^```text\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    assert capsys.readouterr().out.startswith(sample + "With fuse")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_local_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
