"""Integer weights in groups, and FP8 activations on 4-bit weights, exactly."""

import pytest
import torch
from chips import CHIP
from exact import (
    DEVICE,
    E4M3,
    E5M2,
    E8M0,
    GEMV,
    PLAIN,
    check,
    explain,
    forced,
    integers,
    needs_gpu,
    on_each_backend,
    operand,
    operands,
    relative_error,
    run,
    stacked,
)

from cutegemm import Quantized, mm, quantize
from cutegemm.dispatch import choice
from cutegemm.dispatch.registry import KERNELS

SCALE_DTYPES = {"128": torch.float32, "128z": torch.float16, "64": torch.bfloat16}
SCALE_DTYPES |= {"32z": torch.float32, "K": torch.float16, "Kz": torch.bfloat16}
VARIANTS = [f"{a}:int4-{b}" for a, b in zip(["bf16", "fp16"] * 3, SCALE_DTYPES, strict=True)]
on_hopper = pytest.mark.skipif(CHIP.folder != "sm90", reason="needs Hopper's dispatch")
has_gemv = GEMV in KERNELS and KERNELS[GEMV].is_native(CHIP.gpu)
with_gemv = pytest.mark.skipif(not has_gemv, reason="this chip has no GEMV")


def int4_operands(formats, *shape):
    return operands(formats, *shape, scale_dtype=SCALE_DTYPES[formats.partition("-")[2]])


@on_each_backend(*VARIANTS)
def test_each_group_and_scale(formats, backend):
    a, b, expected = int4_operands(formats, 21, 328, 2336)
    check(expected, a, b, **forced(backend))


@on_each_backend(*(x.replace("int4", "int8") for x in VARIANTS), "bf16:int8-128z")
@pytest.mark.parametrize("m", [7, 150])
def test_each_group_and_scale_in_8_bits(m, formats, backend):
    a, b, expected = int4_operands(formats, m, 328, 2336)
    check(expected, a, b, **forced(backend))


@needs_gpu
@on_hopper
def test_rounded_weights_beside_mx_activations():
    a, b, expected = operands("mxfp4", 24, 128, 256)
    default = explain(a, b, out_dtype=torch.bfloat16)
    plan = next(x for x in choice.plans(default.problem, default.gpu) if x.config.rounded)
    assert torch.equal(mm(a, b, kernel=plan), expected.bfloat16())


@on_each_backend("bf16:int8_row", "fp16:int8_row")
def test_every_signed_8_bit_code_is_exact(formats, backend):
    codes = torch.arange(-128, 128, device=DEVICE).to(torch.int8).view(16, 16).repeat(4, 8)
    a = torch.eye(128, dtype=PLAIN[formats[:4]], device=DEVICE)
    b = Quantized(codes, torch.ones(64, 1, device=DEVICE), "int8_row").T
    check(codes.T.double(), a, b, **forced(backend))


@with_gemv
@pytest.mark.parametrize("m", [5, 13])
@pytest.mark.parametrize("formats", [*VARIANTS, "bf16:int4-128z", "fp16:int4-128"])
def test_the_gemv(formats, m):
    a, b, expected = int4_operands(formats, m, 328, 2432)
    check(expected, a, b, **forced(GEMV))


@with_gemv
@pytest.mark.parametrize("shape", [(8, 328, 2432), (16, 328, 2432), (3, 17000, 640)])
@pytest.mark.parametrize("formats", ["fp16:mxfp4", "bf16:mxfp4", "fp16:nvfp4", "bf16:nvfp4"])
def test_each_tile_of_the_gemv_on_fp4(formats, shape):
    a, b, expected = operands(formats, *shape)
    check(expected, a, b, **forced(GEMV))


@with_gemv
@pytest.mark.parametrize("m", [5, 13])
@pytest.mark.parametrize(
    ("formats", "options"),
    [
        ("bf16:int4-32", {}),
        ("bf16:int4-64z", {"scale_dtype": torch.bfloat16}),
        ("fp16:mxfp4", {"layout": "swizzled"}),
    ],
)
def test_each_config_of_the_gemv_on_small_groups(formats, options, m):
    """Each warp has several chunks, so its addresses of the scales must move on with them."""
    a, b, expected = operands(formats, m, 328, 4480, **options)
    default = explain(a, b, out_dtype=torch.bfloat16, kernel=GEMV)
    plans = choice.plans(default.problem, default.gpu, GEMV)
    assert any(plan.builds()[-1].spec.promote_k in (32, 64) for plan in plans)
    for plan in plans:
        check(expected, a, b, out_dtype=torch.bfloat16, kernel=plan)


@on_each_backend("fp8_row:int4-128", "fp8_tensor:int4-32z", "fp8_group:int4-64z", "fp8_row:int4-K")
def test_fp8_activations_on_int4(formats, backend):
    a, b, expected = operands(formats, 21, 328, 2336, fp8=E5M2 if "tensor" in formats else E4M3)
    check(expected, a, b, **forced(backend))


@on_each_backend("fp8_row:mxfp4", "fp8_group:mxfp4")
def test_fp8_activations_on_mxfp4_whose_scales_are_far_apart(formats, backend):
    """Each row of `a` picks one value, so that no sum hides a small one."""
    n, k, left = 136, 288, formats.partition(":")[0]
    weight, value = operand("mxfp4", n, k)
    powers = (
        integers(n, 1, top=90)
        + integers(n, k // 32, top=5)
        + (torch.arange(k // 32) % 2).to(DEVICE)
    )
    value = value / weight.scale.double().repeat_interleave(32, 1)
    weight = Quantized(weight.data, (2**powers).float().to(E8M0), "mxfp4")
    ones = torch.ones(k, 3 if "group" in left else 1, device=DEVICE)
    a = Quantized(torch.eye(k, device=DEVICE).to(E4M3), ones, left)
    check((value * 2 ** powers.repeat_interleave(32, 1)).T, a, weight.T, **forced(backend))


@pytest.mark.parametrize("m", [3, 21])
@on_each_backend("bf16:int4-128z", "fp16:int4-128z")
def test_tiny_huge_and_unrounded_scales(formats, backend, m):
    """No 16-bit float holds these scales, or their products with a code."""
    n, k, dtype = 136, 384, torch.bfloat16 if "bf16" in formats else torch.float16
    weight, value = operand("int4-128z", n, k)
    scale = ((1 + 2.0**-15) * 2 ** integers(n, 3, top=100)).float()
    value = value * (scale.double() / weight.scale).repeat_interleave(128, 1)
    weight = Quantized(weight.data, scale, "int4_group", zero_point=weight.zero_point)
    a = torch.eye(k, device=DEVICE, dtype=dtype)[torch.arange(m) * 131 % k]
    is_gemv = m <= 8 and backend.startswith("sm") and has_gemv
    check(a.double() @ value.T, a, weight.T, **forced(GEMV if is_gemv else backend))


@on_hopper
@pytest.mark.parametrize("formats", [*VARIANTS[:4], "fp16:int4-128", "bf16:mxfp4", "fp16:mxfp4"])
def test_rounded_weights_take_tiny_huge_and_nan_scales(formats):
    """The scales of a row rise and fall along K, which rescales its accumulators on the way."""
    m, n, k = 2176, 2056, 2176
    left, right = formats.split(":")
    dtype = E8M0 if right == "mxfp4" else SCALE_DTYPES[right.partition("-")[2]]
    weight, value = operand(right, n, k)
    groups = weight.scale.shape[1]
    powers = integers(n, 1, top=7 if dtype == torch.float16 else 100) + integers(n, groups, top=5)
    scale = (1.2345 * 2**powers).float().to(dtype)
    scale.view(torch.uint8)[5, -dtype.itemsize :] = 0xFF
    value = value * (scale.double() / weight.scale.double()).repeat_interleave(k // groups, 1)
    value[5] = torch.nan
    b = Quantized(weight.data, scale, weight.format, zero_point=weight.zero_point).T
    a, options = torch.eye(m, device=DEVICE, dtype=PLAIN[left]), {"out_dtype": torch.bfloat16}
    default = explain(a, b, **options)
    plan = next(x for x in choice.plans(default.problem, default.gpu) if x.config.rounded)
    for exact in ({"out_dtype": torch.float32}, {"batch_invariant": True, **options}):
        with pytest.raises(ValueError, match=r"rounded.* cannot serve"):
            explain(a, b, kernel=plan, **exact)
    result = run(a, b, runs="sm90.weight_only", kernel=plan, **options).double()
    torch.testing.assert_close(result, value.T, rtol=2**-7, atol=0, equal_nan=True)


@on_hopper
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_group", "int8-64z"])
def test_an_8_bit_weight_takes_its_scale_with_one_rounding(format, gated):
    m, n, k = 640, 768, 640
    weight, value = operand(format, n, k)
    weight.scale.mul_(1.2345)
    a, options = torch.eye(m, device=DEVICE, dtype=torch.bfloat16), {}
    expected = value.T * float(torch.tensor(1.2345))
    if gated:
        options["activation"], (gate, up) = "swiglu", expected.bfloat16().double().chunk(2, -1)
        expected = torch.nn.functional.silu(gate) * up
    default = explain(a, weight.T, **options)
    plan = next(x for x in choice.plans(default.problem, default.gpu) if x.config.rounded)
    result = run(a, weight.T, runs="sm90.weight_only", kernel=plan, **options).double()
    assert relative_error(result, expected) < (2**-7 if gated else 2**-8)


@on_hopper
@pytest.mark.parametrize("format", ["int4-128", "int4-32z"])
def test_fast_sums_round_int4_weights_to_e4m3(format):
    m, n, k = 2176, 264, 2176
    weight, value = operand(format, n, k)
    groups = weight.scale.shape[1]
    factors = (1 + integers(n, groups, top=50) / 128) * 2 ** integers(n, 1, top=60)
    factors *= 1 - 2 * (integers(n, groups, seed=3) > 0) * (weight.zero_point is None)
    weight.scale.mul_(factors)
    value = value * factors.repeat_interleave(k // groups, 1)
    a = Quantized(torch.eye(m, device=DEVICE).to(E4M3), torch.ones(m, 1, device=DEVICE), "fp8_row")
    options = {"accumulate": "fast", "out_dtype": torch.float32}
    assert explain(a, weight.T, **options).config.rounded
    result = run(a, weight.T, runs="sm90.weight_only", **options).double()
    torch.testing.assert_close(result, value.T, rtol=2**-4 + 2**-9, atol=0)


@on_hopper
def test_fast_sums_take_mxfp4_scales_relative_to_the_largest_in_their_row():
    m, n, k = 2176, 2056, 2176
    weight, value = operand("mxfp4", n, k)
    powers = integers(n, 1, top=115) + integers(n, k // 32, top=3)
    powers += (torch.arange(k // 32, device=DEVICE) // 32) * integers(n, 1, top=2)
    scale = (2**powers).float().to(E8M0)
    value = value * (scale.double() / weight.scale.double()).repeat_interleave(32, 1)
    scale.view(torch.uint8)[5, 40], value[5] = 0xFF, torch.nan
    a = Quantized(torch.eye(m, device=DEVICE).to(E4M3), torch.ones(m, 1, device=DEVICE), "fp8_row")
    b, options = Quantized(weight.data, scale, "mxfp4").T, {"out_dtype": torch.float32}
    plan = explain(a, b, accumulate="fast", **options)
    for promoted in ({}, {"accumulate": "fast", "batch_invariant": True}):
        with pytest.raises(ValueError, match=r"rounded.* cannot serve"):
            explain(a, b, kernel=plan, **promoted, **options)
    result = run(a, b, runs="sm90.weight_only", kernel=plan, accumulate="fast", **options)
    torch.testing.assert_close(result.double(), value.T, rtol=0, atol=0, equal_nan=True)


@on_each_backend("bf16:int4-128z")
def test_a_batch_and_scales_in_gptqs_orientation(formats, backend):
    each, values = zip(*(operand("int4-128z", 136, 384, seed=i) for i in range(3)), strict=True)
    weights, (a, a_values) = stacked(each, 3), operand("bf16", 21, 384)
    scale, zeros = (x.mT.contiguous().mT for x in (weights.scale, weights.zero_point))
    for zero_point in (zeros, weights.zero_point):
        b = Quantized(weights.data, scale, "int4_group", zero_point=zero_point).mT
        check(a_values @ torch.stack(values).mT, a, b, **forced(backend))


@on_hopper
@pytest.mark.parametrize("kernel", ["sm90.gemv", "sm90.weight_only"])
def test_a_gate_with_16_bit_scales(kernel):
    a, b, product = int4_operands("bf16:int4-128z", 5, 768, 1280)
    gate, up = product.chunk(2, -1)
    expected = torch.nn.functional.silu(gate) * up
    check(expected, a, b, rtol=1e-5, activation="swiglu", **forced(kernel))


@with_gemv
def test_the_gemv_keeps_an_infinity_near_the_end_of_k():
    x, weight = torch.ones(1, 160, device=DEVICE).bfloat16(), torch.ones(16, 160, device=DEVICE)
    x[0, 150] = torch.inf
    check(x.new_full((1, 16), torch.inf), x, quantize(weight, "mxfp4").T, **forced(GEMV))


@pytest.mark.parametrize("m", [1, 24, 600])
@pytest.mark.parametrize(
    ("left", "power", "options"),
    [
        ("fp8_row", 12, {}),
        ("fp8_row", 14, {"accumulate": "fast"}),
        ("fp16", 26, {"out_dtype": torch.float16}),
        ("bf16", 120, {"out_dtype": torch.bfloat16}),
    ],
)
def test_a_group_of_zeros_with_a_huge_scale_hides_no_neighbour(left, power, options, m):
    n, k = 1024, 512
    codes = operand("mxfp4", n, k)[0].data.view(torch.uint8).clone()
    codes[:, 16:32] = 0
    scale = torch.full((n, k // 32), 0.125, device=DEVICE)
    scale[:, 1] *= 2.0**power
    weight = Quantized(codes, scale.to(E8M0), "mxfp4")
    picks = torch.eye(k, device=DEVICE)[torch.arange(m, device=DEVICE) * 7 % k]
    a = picks.to(options.get("out_dtype", E4M3))
    a = Quantized(a, torch.ones(m, 1, device=DEVICE), left) if left == "fp8_row" else a
    check(picks.double() @ weight.dequantize(torch.float64).T, a, weight.T, **options)


@needs_gpu
def test_scales_that_drift_apart_after_a_call_are_seen():
    a, b, _ = operands("fp8_row:mxfp4", 24, 136, 256)
    run(a, b)
    b.T.data.view(torch.uint8)[:, :16] = 0
    b.T.scale.view(torch.uint8)[:, 0] += 20
    check(a.dequantize(torch.float64) @ b.dequantize(torch.float64), a, b)


def test_a_zero_point_above_15_is_refused_on_any_device():
    weight = operand("int4-32z", 16, 128)[0]
    with pytest.raises(ValueError, match="from 0 to 15"):
        Quantized(weight.data, weight.scale, "int4_group", zero_point=weight.zero_point | 200)
