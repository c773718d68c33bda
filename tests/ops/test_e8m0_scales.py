"""FP8 in groups or blocks whose scales are powers of two, as under `scale_fmt: ue8m0`."""

import pytest
import torch
from attention_cases import on_each_backend
from chips import CHIP
from exact import DEVICE, E8M0, explain, relative_error, same_bits
from moe_cases import by_loop, layer, noise

import cutegemm
from cutegemm.core.gpu import NAMED
from cutegemm.formats.quantized import as_quantized
from cutegemm.nn.prepare import prepare_weight

pytestmark = pytest.mark.every_chip
BLACKWELL = CHIP.gpu.capability >= 100


@pytest.mark.parametrize("group_size", [64, 128])
@pytest.mark.parametrize("format", ["fp8_group", "fp8_block"])
@on_each_backend
def test_quantize_rounds_each_scale_up(format, group_size, kernel):
    x = (noise(200, 384) * 2.0 ** noise(200, 1, seed=1).mul(4).round()).bfloat16()
    found = cutegemm.quantize(x, format, group_size=group_size, rounding="up", kernel=kernel)
    usual = cutegemm.quantize(x, format, group_size=group_size)
    assert (found.format, found.scale.dtype) == (format, E8M0)
    assert torch.equal(found.scale.float(), usual.scale.log2().ceil().exp2())
    on_cpu = cutegemm.quantize(x.cpu(), format, group_size=group_size, rounding="up")
    assert same_bits(found, on_cpu.to(DEVICE))
    assert relative_error(found.dequantize(), x) < 0.03


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize("gpu", ["B200", "RTX5090", "H100"])
def test_a_layer_reaches_blackwells_block_scaled_mma(gpu, m):
    powers = cutegemm.quantize(noise(256, 512), "fp8_block", rounding="up")
    stored = cutegemm.Quantized(powers.data, powers.scale.float(), "fp8_block")
    weight = as_quantized(prepare_weight(stored.parts, "auto", NAMED[gpu]))
    assert torch.equal(weight.dequantize(), stored.dequantize())
    x = noise(m, 512).bfloat16()
    for options in ({}, {"norm": (x[0], 1e-6)}):
        plan = cutegemm.explain(cutegemm.linear, x, weight, gpu=gpu, **options)
        assert bool(plan.builds()[-1].spec.block_scaled_mma) == (gpu != "H100")
        assert all(x.builds() for x in plan.preceded_by)


def test_other_scales_are_left_as_they_are():
    weight = cutegemm.quantize(noise(256, 512), "fp8_block").parts
    assert prepare_weight(weight, "auto", NAMED["B200"]) is weight


@pytest.mark.parametrize("m", [3, 140])
def test_linear_is_quantize_and_then_mm(m):
    x, gain = noise(m, 512).bfloat16(), noise(512, seed=2).bfloat16()
    weight = cutegemm.quantize(noise(256, 512, seed=1), "fp8_block", rounding="up")
    plan = explain(cutegemm.linear, x, weight, activations="fp8_group")
    assert plan.problem.has_e8m0_scales == BLACKWELL
    rounding = "up" if BLACKWELL and (DEVICE == "cuda" or CHIP.builds) else None
    for norm in (None, (gain, 1e-6)):
        given = cutegemm.rms_norm(x, *norm) if norm else x
        expected = cutegemm.mm(cutegemm.quantize(given, "fp8_group", rounding=rounding), weight.T)
        result = cutegemm.linear(x, weight, activations="fp8_group", norm=norm)
        assert relative_error(result, expected) < (1e-3 if DEVICE == "cuda" else 0.05)


@pytest.mark.parametrize("sizes", [{}, {"tokens": 3, "experts": 40}], ids=str)
def test_experts(sizes):
    x, *stacks, ids, weights = layer("bf16", **sizes)
    inputs = x, *(cutegemm.quantize(w, "fp8_block", rounding="up") for w in stacks), ids, weights
    plan = explain(cutegemm.moe, *inputs, activations="fp8_group")
    assert plan.problem.has_e8m0_scales == BLACKWELL
    assert relative_error(cutegemm.moe(*inputs, activations="fp8_group"), by_loop(*inputs)) < 0.08
