"""`Quantized`: construction, views and slices."""

import copy

import pytest
import torch
from exact import DEVICE, E4M3, E8M0, FP4, check, operand, swizzled

from cutegemm import Quantized, quantize
from cutegemm.formats.layouts import swizzle

KINDS = [(name, "linear") for name in ("fp8_tensor", "int8_row", "fp8_group", "fp8_block", "mxfp8")]
KINDS += [("mxfp4", "swizzled"), ("nvfp4", "linear"), ("nvfp4", "swizzled")]


@pytest.mark.parametrize(("format", "layout"), KINDS)
def test_value_views_and_slices(format, layout):
    q, value = operand(format, 300, 416, layout=layout)
    assert (q.shape, q.T.shape, q.T.T.shape) == ((300, 416), (416, 300), (300, 416))
    assert torch.equal(q.dequantize(torch.float64), value)
    assert torch.equal(q.T.to("cpu").dequantize().double(), value.T.cpu())
    assert torch.equal(copy.copy(q).dequantize(), q.dequantize())
    s = slice
    for index in (s(128, None), (s(128, 256), s(256, None)), (..., s(128)), s(128, 128)):
        assert torch.equal(q[index].dequantize(torch.float64), value[index])
        assert torch.equal(q.T[index].dequantize(torch.float64), value.T[index])


def test_leading_dimensions_take_integers():
    q = quantize(torch.randn(3, 256, 256, device=DEVICE), "fp8_block")
    assert torch.equal(q[1].dequantize(), q.dequantize()[1])
    assert torch.equal(q.T[-1, :, 128:].dequantize(), q.dequantize().mT[-1, :, 128:])


@pytest.mark.parametrize(
    ("format", "index", "message"),
    [
        ("fp8_block", slice(64, 128), "multiples of 128"),
        ("nvfp4", (slice(None), slice(8, 32)), "multiples of 16"),
        ("fp8_row", (slice(None), slice(0, 8, 2)), "step of 1"),
        ("fp8_row", 3, "3:4"),
    ],
)
def test_slices_that_would_misread_a_scale_are_refused(format, index, message):
    with pytest.raises(ValueError, match=message):
        operand(format, 256, 256)[0][index]


def test_shards_of_a_weight_multiply_in_place():
    (a, x), (weight, w) = operand("bf16", 8, 512), operand("nvfp4", 256, 512)
    check(x[:, 256:] @ w[128:, 256:].T, a[:, 256:], weight[128:, 256:].T)


def test_changes_in_place_are_seen():
    (a, x), (weight, w) = operand("bf16", 8, 512), operand("fp8_row", 64, 512)
    check(x @ w.T, a, weight.T)
    weight.scale.mul_(2)
    check(2 * x @ w.T, a, weight.T)


def test_a_tensor_whose_memory_is_swapped_is_looked_at_again():
    (a, x), (weight, w) = operand("bf16", 8, 512), operand("fp8_row", 64, 512)
    check(x @ w.T, a, weight.T)
    weight.scale.data = torch.cat([weight.scale * 2] * 3, 1)[:, :1]  # other strides too
    check(2 * x @ w.T, a, weight.T)


def test_swizzle_follows_the_formula():
    scale = torch.randint(0, 255, (130, 22), dtype=torch.uint8, device=DEVICE)
    expected = swizzled(scale)
    assert torch.equal(swizzle(scale), expected.masked_fill(expected == 0xFF, 0))


def test_what_the_constructor_infers():
    data = torch.zeros(8, 256, dtype=torch.uint8)
    packed = Quantized(data, torch.zeros(8, 16, dtype=torch.uint8), "mxfp4")
    assert (packed.data.dtype, packed.scale.dtype, packed.shape) == (FP4, E8M0, (8, 512))
    assert Quantized(data.view(E4M3), torch.ones(8, 4), "fp8_group").group_size == 64
    assert Quantized(data.view(E4M3), torch.ones(8), "fp8_row").scale.shape == (8, 1)
    assert Quantized(data.view(E4M3), 0.5, "fp8_tensor").scale.item() == 0.5


@pytest.mark.parametrize(
    ("dtype", "scale", "format", "options", "message"),
    [
        (torch.uint8, torch.ones(8, 2), "fp8_group", {}, r"\.view\(torch.float8_e4m3fn\)"),
        (E4M3, torch.ones(2, 8), "fp8_group", {}, r"Pass scale\.T"),
        (E4M3, torch.ones(8, 3), "fp8_group", {}, r"needs \[8, 2\]"),
        (E4M3, torch.ones(8, 8), "mxfp8", {}, "float8_e8m0fnu"),
        (E4M3, torch.ones(1024).to(E8M0), "mxfp8", {}, 'layout="swizzled"'),
        (E4M3, torch.ones(8), "fp8_row", {"layout": "swizzled"}, 'Use "linear"'),
        (E4M3, torch.ones(8), "fp8_row", {"global_scale": torch.ones(2)}, "one float"),
        (E4M3, torch.ones(8, device="meta"), "fp8_row", {}, "scale is on meta"),
        (E4M3, 1.0, "fp8", {}, "has no scale"),
    ],
)
def test_the_constructor_refuses(dtype, scale, format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Quantized(torch.zeros(8, 256).to(dtype), scale, format, **options)
