"""`quantize`, against values worked out by hand."""

import pytest
import torch
from exact import DEVICE, FP4_VALUES, hard_values, needs_gpu, relative_error, same_bits

from cutegemm import quantize

# The relative error on normal data: about 2.7% for E4M3, 1% for INT8 and 10% for FP4.
ERRORS = {"fp8_tensor": 0.03, "fp8_row": 0.03, "fp8_group": 0.03, "fp8_block": 0.03}
ERRORS |= {"int8_tensor": 0.012, "int8_row": 0.009, "mxfp8": 0.035, "mxfp4": 0.125, "nvfp4": 0.1}
ERRORS |= {"int4_group": 0.125, "int8_group": 0.008}


def row(*values, length=32):
    return torch.tensor([[*values, *[0.0] * (length - len(values))]], device=DEVICE)


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_round_trip(format, dtype):
    torch.manual_seed(0)
    x = torch.randn(2, 416, 130, device=DEVICE).to(dtype).mT
    q = quantize(x, format)
    assert (q.format, q.shape, q.data.stride(-1)) == (format, x.shape, 1)
    assert 0 < relative_error(q.dequantize(), x.float()) < ERRORS[format]


@pytest.mark.parametrize("format", ERRORS)
def test_zeros_stay_zeros_and_nan_is_not_hidden(format):
    x = torch.zeros(4, 256, device=DEVICE)
    assert torch.equal(quantize(x, format).dequantize(), x)
    assert quantize(x[:0], format).dequantize().shape == (0, 256)
    x[1, 3] = torch.nan
    assert quantize(x, format).dequantize()[1, 3].isnan()


@pytest.mark.parametrize(("size", "amax"), [(None, [128, 200]), (64, [64, 128, 192, 200])])
def test_group_scales(size, amax):
    q = quantize(torch.arange(1.0, 201, device=DEVICE)[None], "fp8_group", group_size=size)
    assert torch.equal(q.scale.cpu(), torch.tensor([amax]) / 448)
    assert (q.group_size, q.data[0, -1].item()) == (size or 128, 448)
    assert quantize(row(0), "fp8_group").scale.item() == (torch.tensor(1e-10) / 448).item()


def test_block_scales_cover_partial_blocks():
    x = torch.ones(130, 200, device=DEVICE)
    x[129, 0], x[5, 199] = -896, 448
    assert torch.equal(
        quantize(x, "fp8_block").scale.cpu(), torch.tensor([[1, 448], [896, 1]]) / 448
    )


def test_fp4_packs_the_even_value_low_and_rounds_ties_to_even():
    codes = quantize(row(*FP4_VALUES), "mxfp4").data.view(torch.uint8)
    assert codes[0, :8].tolist() == [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    x = row(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9, -0.26, 2.51, 5.01)
    q = quantize(x, "mxfp4", rounding="floor")
    assert q.dequantize()[0, :11].tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, 3, 6]


def test_int4_rounds_ties_to_even_and_packs_the_even_value_low():
    q = quantize(row(16, -16, 1, 3, 5, -5.1), "int4_group", group_size=32)
    assert (q.scale.tolist(), q.zero_point) == ([[2]], None)
    assert q.data[0, :4].tolist() == [0x0F, 0xA8, 0x5A, 0x88]


@pytest.mark.parametrize("sign", [1, -1])
def test_symmetric_int4_uses_all_sixteen_codes(sign):
    x = sign * torch.arange(-8.0, 8, device=DEVICE).repeat(1, 2) * 3
    q = quantize(x, "int4_group", group_size=32)
    assert q.scale.item() == 3 * sign
    assert q.data[0, :8].tolist() == [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    assert torch.equal(q.dequantize(), x)


@pytest.mark.parametrize(("low", "high", "zero_point"), [(-8, 22, 4), (2, 30, 0), (-30, -2, 15)])
def test_an_int4_range_includes_zero(low, high, zero_point):
    x = torch.tensor([[low, high] * 16], device=DEVICE).float()
    q = quantize(x, "int4_group", group_size=32, symmetric=False)
    assert (q.scale.item(), q.zero_point.item()) == (2, zero_point)
    assert torch.equal(q.dequantize(), x)


@pytest.mark.parametrize("size", [1e-25, 3e38])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_takes_tiny_and_huge_values(size, symmetric):
    x = torch.linspace(-1, 1, 200, device=DEVICE)[None] * size
    q = quantize(x, "int4_group", group_size=200, symmetric=symmetric)
    assert (q.group_size, q.scale.shape) == (200, (1, 1))
    assert relative_error(q.dequantize() / size, x / size) < 0.08


def test_mx_scales_that_round_down_let_values_saturate():
    assert quantize(row(1.0), "mxfp8", rounding="floor").scale.item() == 2**-8
    assert quantize(row(7.9), "mxfp4", rounding="floor").scale.item() == 1
    assert quantize(row(511.0), "mxfp8", rounding="floor").dequantize()[0, 0] == 448


@pytest.mark.parametrize("kernel", [None, pytest.param("triton", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("format", "rounding", "last_with_a_scale_of_1"),
    [
        ("mxfp8", None, 448),
        ("mxfp8", "up", 448),
        ("mxfp8", "even", 448 - 2**-15),
        ("mxfp8", "floor", 512 - 2**-15),
        ("mxfp4", None, 7 - 2**-21),
        ("mxfp4", "up", 6),
        ("mxfp4", "even", 7 - 2**-21),
        ("mxfp4", "floor", 8 - 2**-21),
    ],
)
def test_where_each_rounding_takes_the_next_scale(format, rounding, last_with_a_scale_of_1, kernel):
    last = row(last_with_a_scale_of_1)
    x = torch.cat([last, -last.nextafter(2 * last), row(3.4e38), row(torch.inf)])
    q = quantize(x, format, rounding=rounding, kernel=kernel)
    top = 8 if format == "mxfp8" else 2
    assert q.scale.view(torch.uint8).flatten().tolist() == [127, 128, 254 - top, 255]
    assert q.dequantize()[2].isfinite().all()


def test_mxfp8_clips_no_group_of_normal_data():
    x = torch.randn(256, 1024, device=DEVICE)
    amax = x.view(256, -1, 32).abs().amax(-1) / quantize(x, "mxfp8").scale.float()
    assert 224 < amax.min() < amax.max() <= 448


def test_nvfp4_with_one_huge_value():
    x = torch.ones(2, 64, device=DEVICE)
    x[0, 0] = 1e6
    q = quantize(x, "nvfp4")
    assert q.global_scale.item() == (torch.tensor(1e6) / (448 * 6)).item()
    assert q.dequantize().isfinite().all()
    assert q.dequantize()[0, 0].item() == pytest.approx(1e6)


@pytest.mark.parametrize("shape", [(64,), (2, 65, 96)])
def test_swizzled_scales_hold_the_same_values(shape):
    x = torch.randn(shape, device=DEVICE)
    q = quantize(x, "nvfp4", layout="swizzled")
    assert (q.layout, q.scale.dim()) == ("swizzled", 1)
    assert torch.equal(q.dequantize(), quantize(x, "nvfp4").dequantize())


@pytest.mark.parametrize("format", ["fp8_group", "fp8_row", "int8_tensor", "mxfp8", "nvfp4"])
def test_infinity_is_not_hidden(format):
    assert not quantize(row(1.0, torch.inf), format).dequantize()[0, 1].isfinite()


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        (torch.ones(2, 64), "fp4", {}, "mxfp4, nvfp4"),
        (torch.ones(2, 40), "nvfp4", {}, "Pad K with zeros to 48"),
        (torch.ones(2, 64), "fp8_group", {"group_size": 32}, "64 or 128"),
        (torch.ones(2, 64), "fp8_row", {"group_size": 64}, "has no groups"),
        (torch.ones(2, 64), "fp8_row", {"layout": "swizzled"}, 'Use "linear"'),
        (torch.ones(2, 64), "nvfp4", {"rounding": "up"}, "for E8M0 scales"),
        (torch.ones(2, 64), "mxfp4", {"rounding": "down"}, "'up', 'even', 'floor'"),
        (torch.ones(64), "fp8_block", {}, r"x\[None\]"),
        (torch.ones(2, 64).long(), "fp8_row", {}, r"x\.float\(\)"),
    ],
)
def test_refused(x, format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantize(x, format, **options)


@pytest.mark.parametrize("kernel", [None, pytest.param("triton", marks=needs_gpu)])
@pytest.mark.parametrize("name", ["fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "mxfp8"])
def test_e5m2_fills_its_range_with_the_same_bits_on_every_device(name, kernel):
    x = hard_values(torch.bfloat16, 352)[0]
    result = quantize(x, name, dtype=torch.float8_e5m2, kernel=kernel)
    assert (result.format, result.data.dtype) == (name, torch.float8_e5m2)
    assert 28672 <= result.data.float().abs().max() <= 57344
    assert relative_error(result.dequantize(), x.double()) < 0.08
    assert same_bits(result, quantize(x.cpu(), name, dtype=torch.float8_e5m2))


@pytest.mark.parametrize("dtype", [None, torch.float8_e5m2])
def test_a_given_scale_divides_and_saturates(dtype):
    x, top = hard_values(torch.float32, 352), 57344 if dtype else 448
    for scale in 0.037, torch.tensor([0.037], device=DEVICE):
        result = quantize(x, "fp8_tensor", scale=scale, dtype=dtype)
        expected = (x.cpu() / torch.tensor([0.037])).clamp(-top, top).to(result.data.dtype)
        assert torch.equal(result.data.view(torch.uint8).cpu(), expected.view(torch.uint8))
        assert result.scale == torch.tensor(0.037)


@pytest.mark.parametrize(
    "name", ["fp8_row", "fp8_group", "fp8_block", "int8_tensor", "int8_row", "mxfp4", "int4_group"]
)
def test_the_scale_that_was_found_gives_the_same_bits_when_it_is_given(name):
    x = hard_values(torch.bfloat16, 352)
    found = quantize(x, name)
    given = quantize(x, name, scale=found.scale)
    assert same_bits(given, found)
    assert given.scale.data_ptr() != found.scale.data_ptr()


def test_a_scale_or_dtype_that_does_not_fit_is_refused():
    x = torch.ones(4, 256)
    for message, (name, options) in {
        r"must be \[4, 2\]": ("fp8_group", {"scale": torch.ones(4, 1)}),
        "above 0": ("fp8_tensor", {"scale": 0.0}),
        "has no scale": ("fp8", {"scale": 1.0}),
        "cannot be written": ("int8_row", {"dtype": torch.float8_e5m2}),
    }.items():
        with pytest.raises(ValueError, match=message):
            quantize(x, name, **options)
