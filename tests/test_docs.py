"""Runs the Python in the manual and in docstrings, and follows the manual's links."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch
from exact import DEVICE

import cutegemm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]
DOWNLOADING = [block for block in BLOCKS if "SmolLM2" in block.values[0]]


@pytest.mark.parametrize("code", DOWNLOADING)
def test_the_code_generates_with_a_pretrained_model(code, capsys):
    pytest.importorskip("transformers", "5")
    exec(code, names := {})
    assert cutegemm.summary(names["model"]).formats == {"fp8_block": 210}
    assert "The capital of France is Paris" in capsys.readouterr().out


@pytest.mark.parametrize("code", [block for block in BLOCKS if block not in DOWNLOADING])
def test_the_code_runs_and_gives_numbers(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code.replace('"cuda"', repr(DEVICE)), names)
    results = [names[name] for name in ("y", "out") if name in names]
    assert all(x.isfinite().all() and x.any() for x in results or names["again"].parameters())


PUBLIC = {
    name: getattr(module, name)
    for module in (cutegemm, cutegemm.nn)
    for name in module.__all__
    if name not in ("nn", "KernelUnavailableError")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_gives_each_argument_and_an_example_that_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = PUBLIC[name].__doc__
    assert all(f"{x}: " in text for x in inspect.signature(PUBLIC[name]).parameters)
    assert ">>> " in text
    names, runner = {"torch": torch, "cutegemm": cutegemm, **PUBLIC}, doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs=names):
        assert not runner.run(test).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, _, anchor in re.findall(
        r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text("utf-8")
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
