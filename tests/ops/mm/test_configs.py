"""Every config that dispatch can choose gives the exact result."""

from dataclasses import replace

import pytest
import torch
from chips import CHIP
from exact import (
    DEVICE,
    E8M0,
    SCALED_MMA,
    check,
    explain,
    forced,
    guarded,
    integers,
    operand,
    operands,
    prepare,
    skip_unless_tested_here,
)

from cutegemm.dispatch import choice
from cutegemm.dispatch.launch_cache import clear_caches

FORMATS = ["bf16", "fp8_row", "fp8_block", "int8_row", "bf16:nvfp4", "bf16:mxfp4"]
FORMATS += ["bf16:fp8_block", "fp16:mxfp4", "bf16:int4-128z", "fp8_row:mxfp4"]
FORMATS += ["fp16:nvfp4"] * bool(SCALED_MMA)  # Blackwell has a `cvt` for it
ONLY_HOPPER_FOLDS = ["fp8_row:int4-128", "fp8_row:int4-32z"] * (CHIP.folder == "sm90")
SHAPES = {
    "more tiles than SMs": (1093, 9224, 1184),
    "split K": (77, 328, 4384),
    "one step": (300, 520, 32),
}


@pytest.fixture
def shape(request, monkeypatch, formats):
    size = SHAPES[request.param]
    if request.param == "more tiles than SMs" and CHIP.emulated:
        # Fewer SMs make the same point sooner. K spans more steps than any kernel has stages.
        monkeypatch.setattr(CHIP, "gpu", replace(CHIP.gpu, sms=4))
        size = 300, 520, 3104 if "fp4" in formats else 800 if "16" in formats else 1568
    yield size
    clear_caches()  # they were planned for that number of SMs


every_shape = pytest.mark.parametrize("shape", SHAPES, indirect=True)


def check_every_config(expected, a, b, rtol=0.0, **options):
    default = explain(a, b, out_dtype=torch.bfloat16, **options)
    skip_unless_tested_here(default)
    plans = choice.plans(default.problem, default.gpu, CHIP.folder)
    assert len(plans) > 2
    for plan in plans if DEVICE == "cuda" else plans[:1]:  # the CPU would repeat the same sum
        check(expected, a, b, out_dtype=torch.bfloat16, rtol=rtol, kernel=plan, **options)
    for plan in plans:
        prepare(plan, plan)


@every_shape
@pytest.mark.parametrize("formats", FORMATS + SCALED_MMA)
def test_every_config(formats, shape):
    a, b, expected = operands(formats, *shape)
    check_every_config(expected, a, b)


@every_shape
@pytest.mark.parametrize("formats", ["fp8_row:mxfp4", *ONLY_HOPPER_FOLDS])
def test_every_config_with_fast_sums(formats, shape):
    """Most of `a` is zero, so that the sums fit in the 14 bits of Hopper's accumulators."""
    (a, values), (weight, value) = map(operand, formats.split(":"), shape[:2], [shape[2]] * 2)
    kept = integers(*values.shape, top=20, seed=1) == 0
    a.data.view(torch.uint8).mul_(kept)
    check_every_config(values * kept @ value.T, a, weight.T, accumulate="fast")


@every_shape
@pytest.mark.skipif(not SCALED_MMA, reason="this chip has no block-scaled MMA")
@pytest.mark.parametrize("formats", SCALED_MMA or [None])
def test_every_config_with_swizzled_scales_and_a_bias(formats, shape):
    a, b, product = operands(formats, *shape, layout="swizzled")
    bias = integers(shape[1], top=50).float()
    check_every_config(product + bias, a, b, bias=bias)


@pytest.mark.parametrize("shape", ["more tiles than SMs", "split K"], indirect=True)
@pytest.mark.skipif(not SCALED_MMA, reason="this chip has no block-scaled MMA")
@pytest.mark.parametrize("formats", SCALED_MMA or [None])
def test_every_config_with_scales_that_tma_loads(formats, shape):
    """K is an odd number of words of MX scales, and 13 rows fit every tile."""
    m, n, k = shape
    a, b, expected = operands(
        formats, m if m > 77 else 13, n, k // 256 * 256 + 128, layout="swizzled"
    )
    assert explain(a, b).builds()[-1].spec.tma_scales
    check_every_config(expected, a, b)


@pytest.mark.skipif(not SCALED_MMA, reason="this chip promotes them")
@pytest.mark.parametrize("group", [64, 128])
def test_every_config_gives_e8m0_block_scales_to_the_mma(group):
    a, b, expected = operands("fp8_block", 300, 520, 1184, scale_dtype=E8M0, group=group)
    assert explain(a, b).builds()[-1].spec.block_scaled_mma
    check_every_config(expected, a, b)


@pytest.mark.parametrize(
    "formats", ["bf16", "fp8_block", "bf16:nvfp4", "bf16:int4-128z", *SCALED_MMA[-1:]]
)
def test_every_config_with_a_gate_and_a_residual(formats):
    a, b, product = operands(formats, 300, 768, 1184)
    bias, residual = integers(768, top=50).float(), guarded(integers(300, 384, top=50).bfloat16())
    gate, up = (product + bias).chunk(2, -1)
    expected = torch.nn.functional.silu(gate) * up + residual
    check_every_config(expected, a, b, 2**-7, bias=bias, activation="swiglu", residual=residual)


@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_every_split_of_k_starts_on_a_whole_word_of_scales(layout):
    """Steps of 64 hold half a word of MX scales, and 14 of them do not split evenly."""
    a, b, expected = operands("bf16:mxfp4", 77, 328, 896, layout=layout)
    check_every_config(expected, a, b)


def test_every_config_with_operands_that_are_contiguous_along_their_rows():
    a, b, expected = operands("bf16", 300, 520, 200)
    check_every_config(expected, guarded(a.T, pitch=304).T, guarded(b))


@pytest.mark.parametrize("formats", ["fp8_row", "bf16:nvfp4"])
def test_bias_is_added_once_when_k_is_split(formats):
    a, b, product = operands(formats, 17, 328, 8192)
    bias = integers(328, top=50).float()
    options = {"bias": bias, "out_dtype": torch.float32}
    skip_unless_tested_here(explain(a, b, **options))
    assert explain(a, b, **options).config.split_k > 1
    check(product + bias, a, b, **options)


@pytest.mark.skipif(CHIP.folder != "sm90", reason="needs Hopper's dispatch")
@pytest.mark.parametrize("guest", ["sm80", "sm120"])
@pytest.mark.parametrize(
    "formats", ["fp16", "fp8_block", "bf16:nvfp4", "bf16:int4-32z", "fp8_row:mxfp4"]
)
def test_another_back_end_can_be_forced_on_hopper(formats, guest):
    a, b, expected = operands(formats, 141, 328, 416)
    check(expected, a, b, **forced(guest))
