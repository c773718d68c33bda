"""Scales and values that other libraries have misread."""

import pytest
import torch
from exact import (
    DEVICE,
    E4M3,
    E5M2,
    E8M0,
    FP4,
    check,
    forced,
    on_each_backend,
    operands,
    relative_error,
    run,
)

from cutegemm import Quantized


def filled(value, *shape, dtype=torch.float32):
    return torch.full(shape, value, device=DEVICE).to(dtype)


def byte(value, *shape, dtype):
    return filled(value, *shape, dtype=torch.uint8).view(dtype)


def assert_same(result, expected):
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@on_each_backend("fp8_block")
def test_float_scales_are_not_rounded_to_powers_of_two(formats, backend):
    a = Quantized(filled(1, 128, 128, dtype=E4M3), filled(1.5, 128, 1), "fp8_group")
    b = Quantized(filled(1, 128, 128, dtype=E4M3), filled(1.5, 1, 1), "fp8_block").T
    check(filled(288, 128, 128), a, b, **forced(backend))


@on_each_backend("mxfp8", "mxfp4", "nvfp4", "fp16:mxfp4", "fp16:nvfp4")
@pytest.mark.parametrize("k", [640, 608])
def test_swizzled_scales_with_nan_in_their_padding(formats, backend, k):
    a, b, expected = operands(formats, 130, 200, k, layout="swizzled")
    check(expected, a, b, **forced(backend))
    check(expected, a.data, b.data, getattr(a, "scale", None), b.scale, **forced(backend))


def test_a_swizzled_scale_in_two_dimensions_and_a_pair_of_layouts():
    a, _, expected = operands("nvfp4", 130, 256, 640)
    _, b, _ = operands("nvfp4", 130, 256, 640, layout="swizzled")
    for scale in (b.scale.view(256, 40), b.scale.view(256, 40).T):
        check(expected, a.data, b.data, a.scale, scale, scale_layout=["linear", "swizzled"])


@on_each_backend("mxfp8")
def test_e8m0_bytes_0_and_255(formats, backend):
    ones = filled(1, 16, 32, dtype=E4M3)
    tiny, huge, nan = (Quantized(ones, byte(n, 16, 1, dtype=E8M0), formats) for n in (0, 247, 255))
    check(filled(32 * 2.0**-7, 16, 16), tiny, huge.T, **forced(backend))
    check(filled(32 * 2.0**-7, 16, 16), huge, tiny.T, **forced(backend))
    assert run(huge, nan.T, out_dtype=torch.float32, **forced(backend)).isnan().all()
    assert run(nan, tiny.T, out_dtype=torch.float32, **forced(backend)).isnan().all()


@on_each_backend("bf16:nvfp4", "fp16:nvfp4")
def test_every_e4m3_scale_byte(formats, backend):
    scale = torch.arange(256, device=DEVICE).to(torch.uint8).view(E4M3)[:, None]
    assert scale[1].item() == 2**-9
    weight = Quantized(byte(0x71, 256, 16, dtype=FP4), scale.expand(256, 2), "nvfp4")  # 0.5 and 6
    a = filled(1, 8, 32, dtype=torch.bfloat16 if formats.startswith("bf16") else torch.float16)
    result = run(a, weight.T, out_dtype=torch.float32, **forced(backend))
    assert_same(result, 16 * 6.5 * scale.double().T.expand(8, 256))


@on_each_backend("bf16:fp8_tensor", "fp16:fp8_tensor")
@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.int8])
def test_every_weight_byte(formats, backend, dtype):
    weight = torch.zeros(256, 32, dtype=torch.uint8, device=DEVICE)
    weight[:, 5] = torch.arange(256)
    a = filled(1, 8, 32, dtype=torch.bfloat16 if formats.startswith("bf16") else torch.float16)
    result = run(a, weight.view(dtype).T, None, 1.0, out_dtype=torch.float32, **forced(backend))
    assert_same(result, weight.view(dtype)[:, 5].double().expand(8, 256))


@on_each_backend("fp8_tensor")
def test_long_sums_of_positive_fp8_stay_accurate(formats, backend):
    torch.manual_seed(0)
    a, b = (torch.rand(rows, 16384, device=DEVICE).to(E4M3) for rows in (128, 256))
    result = run(a, b.T, 1.0, 1.0, out_dtype=torch.float32, **forced(backend))
    expected = a.double() @ b.double().T
    assert relative_error(result, expected) < 1e-3


def test_a_long_sum_of_int8_does_not_wrap():
    a, k = filled(-128, 2, 2**17 + 2**13, dtype=torch.int8), 2**17 + 2**13
    check(filled(k * 4.0, 2, 2), a, a.T, 2.0**-6, 2.0**-6, runs="triton_fallback")
