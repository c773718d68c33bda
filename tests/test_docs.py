"""Runs the Python in the manual and in docstrings, and follows the manual's links."""

import doctest
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from exact import DEVICE, by_torch, relative_error
from torch.nn.functional import silu

import cutegemm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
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


def mlp(x, gate_up, down):
    gate, up = (x.float() @ gate_up.dequantize().T).chunk(2, -1)
    return (silu(gate) * up) @ down.dequantize().T + x


def lora_rows(x, weight, matrices):
    """The rows that have no dropout."""
    base, (down, up) = x[:150].float() @ weight.dequantize().T, matrices[2:]
    return torch.cat([base[:100] + 0.5 * x[:100].float() @ down.T @ up.T, base[100:]])


def decoded(q, k_cache, v_cache, k_scale, v_scale):
    k, v = (
        x[:, :3].float() * scale[:, :3] for x, scale in ((k_cache, k_scale), (v_cache, v_scale))
    )
    return by_torch(q, k, v)


def shortfall(model, out):
    """How far each new token's logit is below the best, in one pass with torch's attention."""
    model.set_attn_implementation("sdpa")
    logits = model(out[:, :-1]).logits[:, -4:].float()
    return (logits.amax(2) - logits.gather(2, out[:, -4:, None])[..., 0]) / logits.std()


def states(*models):
    return [torch.cat([x.float().flatten() for x in each.parameters()]) for each in models]


def last_gradient(model, x):
    hidden = x @ model[0].weight.T + model[0].bias
    y = hidden @ model[1].weight.T + model[1].bias
    return 2 / y.numel() * y.T @ hidden


def block_scaled(x, w, x_groups, w_blocks):
    w = w.float() * w_blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return x.float() * x_groups.repeat_interleave(128, 1) @ w.T


# By a text that only one block has: its result, what that should be, and the allowed error.
CHECKS = {
    "which kernel, and why": lambda n: (n.y, n.x.float() @ n.w.float().T, 0.05),
    "a whole MLP": lambda n: (n.y, mlp(n.x, n.gate_up, n.down), 0.06),
    "import Quantized, mm": lambda n: (n.y, n.x @ n.weight.dequantize().T, 0.04),
    "kernel=plan": lambda n: (n.out, by_torch(n.q, n.q, n.q, causal=True), 0.005),
    "append_kv": lambda n: (n.out, decoded(n.q, n.k_cache, n.v_cache, n.k_scale, n.v_scale), 0.005),
    "max_new_tokens=8": lambda n: (1 + shortfall(n.model, n.tokens), n.tokens[:, -4:] ** 0, 0.1),
    "Fp8Cache": lambda n: (1 + shortfall(n.model, n.out), torch.ones_like(n.out[:, -4:]), 0.1),
    "save_file": lambda n: (*states(n.again, n.model), 0.0),
    "multi_lora_linear": lambda n: (n.y[:150], lora_rows(n.x, n.weight, n.matrices), 0.01),
    "patch_torch": lambda n: (n.y, torch.full_like(n.y, 64), 0.0),
    "fp8_training=True": lambda n: (n.model[1].weight.grad, last_gradient(n.model, n.x), 0.1),
    "deep_gemm": lambda n: (n.y, block_scaled(n.x, n.w, n.x_groups, n.w_blocks), 0.005),
}


@pytest.mark.parametrize("code", [block for block in BLOCKS if block not in DOWNLOADING])
def test_the_code_gives_the_right_values(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    (check,) = (check for text, check in CHECKS.items() if text in code)
    exec(code.replace('"cuda"', repr(DEVICE)), names := {})
    with torch.no_grad():
        result, expected, tolerance = check(SimpleNamespace(**names))
        assert relative_error(result, expected.double()) <= tolerance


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
