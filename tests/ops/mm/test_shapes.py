"""Awkward shapes, strides and addresses."""

import pytest
import torch
from chips import CHIP
from exact import (
    DEVICE,
    check,
    copied,
    explain,
    forced,
    guarded,
    integers,
    on_each_backend,
    operand,
    operands,
    run,
)

import cutegemm
from cutegemm import Quantized


@pytest.mark.skipif(CHIP.emulated, reason="too large to emulate")
@pytest.mark.parametrize("backend", [CHIP.folder, "triton_fallback"])
def test_an_output_past_2_to_the_31_elements(backend):
    a, b = integers(32769, 16).to(torch.int8), integers(65536, 16, seed=1).to(torch.int8).T
    if DEVICE == "cpu":  # 8 GiB is too much there, so only the plan and the shape are checked
        assert run(a.to("meta"), b.to("meta"), **forced(backend)).shape == (32769, 65536)
        return
    result = run(a, b, **forced(backend))
    for rows in (slice(0, 64), slice(16352, 16416), slice(-64, None)):
        assert torch.equal(result[rows], (a[rows].double() @ b.double()).int())


@pytest.mark.parametrize("formats", ["bf16", "fp8_row", "fp8_block", "nvfp4"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 128), (5, 0, 128), (5, 64, 0), (0, 0, 0)])
def test_empty_dimensions(formats, m, n, k):
    a, b, _ = operands(formats, m, n, k)
    bias = integers(n, top=9).float()
    check(bias.expand(m, n), a, b, bias=bias, runs="triton_fallback")


@on_each_backend("fp8_block")
@pytest.mark.parametrize("shape", [(1, 576, 1024), (257, 128, 128), (130, 8, 1040)])
def test_partial_blocks(formats, backend, shape):
    a, b, expected = operands(formats, *shape)
    check(expected, a.data, b.data, a.scale, b.scale, **forced(backend))


@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:mxfp4"])
@pytest.mark.parametrize("size", [64, 192, 576, 2112, 2880])
def test_tensor_parallel_shards_run_on_a_cute_kernel(formats, size):
    for shape in ((7, size, 512), (300, 512, size)):
        a, b, expected = operands(formats, *shape)
        check(expected, a, b, out_dtype=torch.bfloat16)


@on_each_backend("bf16", "fp8_row")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_odd_sizes_in_padded_buffers(formats, backend, dtype):
    a, b, expected = operands(formats, 67, 136, 101)
    scales = (a.scale, b.scale) if formats == "fp8_row" else ()
    a, b = guarded(a.data, pitch=112), guarded(b.data.T, pitch=128).T
    check(expected, a, b, *scales, out_dtype=dtype, pitch=144, **forced(backend))


@on_each_backend("bf16", "bf16:nvfp4")
@pytest.mark.parametrize(("dtype", "pitch"), [(torch.float32, 144), (torch.bfloat16, None)])
def test_an_odd_n_writes_nothing_beside_its_rows(formats, backend, dtype, pitch):
    a, b, expected = operands(formats, 67, 131, 128)
    check(expected, a, b, out_dtype=dtype, pitch=pitch, **forced(backend))


@pytest.mark.parametrize("formats", ["bf16", "fp8_block"])
def test_large_operands_that_tma_cannot_read_are_copied(formats):
    a, b, expected = operands(formats, 300, 521, 1028)
    for _ in range(2):  # the second call is warm, and must copy again
        check(expected, a, b, out_dtype=torch.bfloat16)
    assert copied(explain(a, b))[:2] == ["a", "b"]


def test_a_large_8_bit_b_that_is_contiguous_along_n_is_transposed():
    a, b, expected = operands("fp8_row", 300, 520, 1024)
    check(expected, a, guarded(b.data), None, b.scale)


@pytest.mark.parametrize("formats", ["bf16", "fp8_block"])
def test_sizes_that_tma_cannot_take(formats):
    a, b, expected = operands(formats, 3, 50257, 100)
    check(expected, a, b, runs="triton_fallback")


def test_a_view_that_starts_at_an_odd_byte():
    a, b, expected = operands("fp8_row", 33, 64, 128)
    check(expected, a.data, b.data, a.scale, b.scale)
    check(expected, guarded(a.data, offset=1), b.data, a.scale, b.scale, runs="triton_fallback")


@on_each_backend("bf16:nvfp4")
def test_a_scale_that_starts_at_an_odd_byte(formats, backend):
    a, b, expected = operands(formats, 33, 64, 512)
    scale = guarded(b.scale.T, offset=1).T
    check(expected, a, b.data, None, scale, scale_layout="linear", **forced(backend))


@on_each_backend("fp8_block")
def test_views_match_their_contiguous_copies(formats, backend):
    a, b, expected = operands(formats, 70, 384, 512)
    wide, scale_a, scale_b = guarded(a.data, pitch=1024), guarded(a.scale.T).T, guarded(b.scale)
    check(expected, wide, b.data, scale_a, scale_b, **forced(backend))


def test_a_size_1_dimension_may_have_any_stride():
    a, b, expected = operands("bf16", 1, 64, 128)
    check(expected, a.as_strided((1, 128), (3, 1)), b)
    a, b, expected = operands("bf16", 16, 1, 128)
    check(expected, a, b.as_strided((128, 1), (1, 7)), runs="triton_fallback")


@pytest.mark.parametrize("formats", ["bf16", "fp8", "int8"])
def test_any_strides_give_the_right_answer(formats):
    a, b, _ = operands(formats, 40, 96, 128)
    for left, right in ((a[::2, ::2], b[::2, ::3]), (a[:1].expand(9, -1), b[:, :1].expand(-1, 8))):
        check(left.double() @ right.double(), left, right, runs="triton_fallback")


def test_fp4_whose_bytes_are_not_contiguous_along_k():
    a, b, expected = operands("bf16:mxfp4", 9, 64, 128)
    check(expected, a, guarded(b.data), None, b.scale, scale_layout="linear", runs="triton")


@pytest.mark.parametrize("format", ["fp8_row", "fp8_group", "mxfp8"])
def test_leading_dimensions(format):
    a, b, expected = operands(format, 24, 64, 256)
    data, scale = a.data.view(2, 3, 4, 256), a.scale.view(2, 3, 4, -1)
    expected = expected.view(2, 3, 4, 64)
    check(expected, data, b, scale, scale_layout="linear")
    for _ in range(2):  # the second call is warm, and must copy again
        swapped = Quantized(data.transpose(0, 1), scale.transpose(0, 1), format)
        check(expected.transpose(0, 1), swapped, b)
    assert "a" in copied(cutegemm.explain(swapped, b))


def test_blocks_of_a_that_end_between_batches():
    (first, x), (second, y) = (operand("fp8_block", 130, 256, seed=seed) for seed in (1, 2))
    data = torch.stack([first.data.float(), second.data.float()]).to(first.data.dtype)
    a = Quantized(data, torch.stack([first.scale, second.scale]), "fp8_block")
    weight, w = operand("fp8_block", 64, 256)
    check(torch.stack([x, y]) @ w.T, a, weight.T)


def test_outputs_of_any_strides():
    a, b, expected = operands("bf16", 24, 64, 128)
    out = torch.full((64, 24), torch.nan, device=DEVICE).T
    assert torch.equal(run(a, b, out=out, runs="triton_fallback").double(), expected)
    out = torch.full((6, 4, 64), torch.nan, device=DEVICE).transpose(0, 1)
    assert run(a.view(4, 6, 128), b, out=out) is out
    assert torch.equal(out.double(), expected.view(4, 6, 64))


def test_an_output_that_overlaps_an_input_is_refused_on_warm_calls_too():
    a, b, expected = operands("bf16", 64, 64, 64)
    check(expected, a, b, out_dtype=torch.bfloat16)
    before = a.clone()
    with pytest.raises(ValueError, match="out overlaps a"):
        cutegemm.mm(a, b, out=a)
    with pytest.raises(ValueError, match="out overlaps b"):
        cutegemm.mm(a, b, out=b.T)
    assert torch.equal(a, before)


def test_an_output_may_be_other_columns_of_an_inputs_buffer():
    a, b, expected = operands("bf16", 16, 64, 64)
    wide = torch.cat([a, a], 1)
    run(wide[:, :64], b, out=wide[:, 64:])
    assert torch.equal(wide, torch.cat([a, expected.bfloat16()], 1))
    with pytest.raises(ValueError, match="out overlaps a"):
        cutegemm.mm(wide[:, :64], b, out=wide[:, 56:120])


def test_a_wide_a_is_widened_in_batches():
    a, b, expected = operands("mxfp4", 4000, 64, 8192, layout="swizzled")
    assert 24.0 in [round(x.nbytes / 2**20, 1) for x in cutegemm.explain(a, b, gpu="H100").copies]
    check(expected, a, b)
