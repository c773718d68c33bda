"""`warmup` builds every kernel that a model can ask for."""

import random
import subprocess
import sys

import pytest
import torch
from exact import needs_gpu
from tiny import TOKENS, llama

import cutegemm
from cutegemm.core.build import torch_cuda
from cutegemm.core.gpu import NAMED
from cutegemm.formats.quantized import as_quantized
from cutegemm.jit import cache
from cutegemm.models import warmup
from cutegemm.nn import Linear, LoRALinear
from cutegemm.nn.prepare import prepare_weight


@pytest.fixture
def built(monkeypatch):
    builds = set()
    monkeypatch.setattr(warmup, "build_all", lambda wanted, *_, **__: builds.update(wanted))
    return builds


@pytest.mark.parametrize(
    ("gpu", "format", "n", "k"),
    [
        ("H100", "fp8_block", 4096, 4096),
        ("H100", "nvfp4", 1536, 576),
        ("RTX4090", "fp8_row", 576, 1536),
        ("B200", "mxfp8", 14336, 4096),
    ],
)
@torch.no_grad()
def test_any_number_of_tokens_needs_only_what_was_built(gpu, format, n, k, built):
    layer = Linear(k, n, False, "meta", torch.bfloat16, format=format)
    assert cutegemm.warmup(layer, gpu=gpu)
    draw, weight = (
        random.Random(0).uniform,
        as_quantized(prepare_weight(layer.operand.parts, "auto", NAMED[gpu])),
    )
    for m in [*range(1, 70), *(int(2 ** draw(6, 18)) for _ in range(150))]:
        x = torch.empty(m, k, device="meta", dtype=torch.bfloat16)
        plan = cutegemm.explain(cutegemm.linear, x, weight, gpu=gpu)
        assert plan.builds()
        assert {x for step in (*plan.preceded_by, plan) for x in step.builds()} <= built, m


def test_a_fused_adapter_is_covered(built):
    layer = LoRALinear(Linear(512, 512, device="meta", dtype=torch.bfloat16, format="nvfp4"), 16)
    assert "sm90.low_rank" in {plan.kernel for plan in cutegemm.warmup(layer, gpu="H100")}


def test_the_builders_do_not_run_the_users_script_again(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import sys
sys.path = {sys.path}
import torch, cutegemm
from cutegemm.jit.pool import build_all
print("started")
plan = cutegemm.explain(cutegemm.quantize, torch.empty(8, 512).bfloat16(), "fp8_row", gpu="H100")
print(build_all(plan.builds(), {torch_cuda()}, 1))
""")
    command = ["env", f"CUTEGEMM_CACHE_DIR={tmp_path / 'cache'}", sys.executable, script]
    assert subprocess.check_output(command, text=True).splitlines() == ["started", "(1, 0)"]


@needs_gpu
@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_generating_builds_nothing_more(format, monkeypatch):
    model = cutegemm.quantize_model(llama(), format)
    warmed, ensure = {x for plan in cutegemm.warmup(model) for x in plan.builds()}, cache.ensure
    assert warmed

    def ensure_warmed(build, *rest):
        assert build in warmed
        return ensure(build, *rest)

    monkeypatch.setattr(cache, "ensure", ensure_warmed)
    for batch, length in (1, 1), (3, 7), (4, 24), (32, 100):
        prompt = TOKENS.repeat(8, 5)[:batch, :length]
        tokens = model.generate(prompt, max_new_tokens=2, min_new_tokens=2)
        assert tokens.shape == (batch, length + 2)
