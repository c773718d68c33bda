"""Every legal pair of formats and every option, on each kernel that serves it."""

import pytest
import torch
from chips import CHIP
from exact import (
    DEVICE,
    E5M2,
    E8M0,
    check,
    forced,
    guarded,
    integers,
    needs_gpu,
    on_each_backend,
    operand,
    operands,
    run,
)

from cutegemm import Quantized

M, N, K = 141, 328, 416  # ragged against every tile and every block

SAME = ["fp32", "bf16", "fp16", "fp8", "int8", "fp8_tensor", "fp8_row", "fp8_group", "fp8_block"]
SAME += ["int8_tensor", "int8_row", "mxfp8", "mxfp4", "nvfp4"]
MIXED = ["fp8_row:fp8_block", "fp8_group:fp8_tensor", "fp8_block:fp8_row", "fp8_block:fp8_block"]
MIXED += ["fp8_tensor:fp8_group", "int8_row:int8_tensor", "mxfp8:mxfp4", "mxfp4:mxfp8"]
WEIGHTS = ["fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "int8_tensor", "int8_row"]
WEIGHTS += ["mxfp8", "mxfp4", "nvfp4"]
WEIGHT_ONLY = [f"{a}:{b}" for a in ("bf16", "fp16") for b in WEIGHTS]


@on_each_backend(*SAME, *MIXED, *WEIGHT_ONLY)
def test_every_pair(formats, backend):
    a, b, expected = operands(formats, M, N, K)
    check(expected, a, b, **forced(backend))


@on_each_backend("fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "int8_row", "mxfp4", "nvfp4")
def test_raw_tensors_and_scales(formats, backend):
    a, b, expected = operands(formats, M, N, K)
    check(expected, a.data, b.data, a.scale, b.scale, scale_layout="linear", **forced(backend))


@on_each_backend("fp8_row")
def test_other_spellings_of_raw_scales(formats, backend):
    a, b, expected = operands(formats, M, N, K)
    check(expected, a.data, b.data, a.scale[:, 0], b.scale[0], **forced(backend))
    plain = a.data.double() @ b.data.double()
    check(plain * 1.5, a.data, b.data, 0.5, 3, **forced(backend))
    check(plain * 0.5, a.data, b.data, 0.25, 2.0, **forced(backend))  # not the last call's
    check(plain * 4, a.data, b.data, torch.full((1, 1), 2.0, device=DEVICE), 2.0, **forced(backend))


@on_each_backend("fp8_row", "fp8_block")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_scales(formats, backend, dtype):
    a, b, expected = operands(formats, M, N, K, scale_dtype=dtype)
    check(expected, a, b, **forced(backend))


@on_each_backend("fp8_block", "bf16:fp8_block")
@pytest.mark.parametrize("option", [{"scale_dtype": E8M0}, {"group": 64}], ids=["e8m0", "64"])
def test_other_block_scales(formats, backend, option):
    a, b, expected = operands(formats, M, N, K, **option)
    check(expected, a, b, **forced(backend))


@on_each_backend("fp8_block")
def test_groups_of_64_with_blocks_of_128_and_e5m2_with_e4m3(formats, backend):
    a, a_value = operand("fp8_group", M, K, group=64, fp8=E5M2)
    weight, weight_value = operand("fp8_block", N, K)
    check(a_value @ weight_value.T, a, weight.T, **forced(backend))


@on_each_backend("fp8_row", "bf16:fp8_row", "mxfp8")
def test_e5m2(formats, backend):
    a, b, expected = operands(formats, M, N, K, fp8=E5M2)
    check(expected, a, b, **forced(backend))


@on_each_backend("nvfp4", "fp8_block", "fp8_row")
def test_global_scales(formats, backend):
    a, b, expected = operands(formats, M, N, K)
    a = Quantized(a.data, a.scale, a.format, global_scale=0.75)
    b = Quantized(b.T.data, b.T.scale, b.format, global_scale=torch.tensor([4.0])).T
    check(expected * 3, a, b, **forced(backend))


@on_each_backend("bf16")
@pytest.mark.parametrize(("a_by_rows", "b_by_rows"), [(0, 0), (0, 1), (1, 1)])
def test_other_operand_layouts(formats, backend, a_by_rows, b_by_rows):
    a, b, expected = operands(formats, 136, N, K)
    a, b = a if a_by_rows else guarded(a.T).T, guarded(b) if b_by_rows else b
    check(expected, a, b, **forced(backend))


@on_each_backend("fp16", "fp8_block", "int8_row", "bf16:nvfp4")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bias_relu_and_16_bit_output(formats, backend, dtype):
    a, b, product = operands(formats, M, N, K)
    bias = guarded(integers(N, 2, top=50).to(dtype))[:, 0]
    expected = (product + bias).relu()
    check(expected, a, b, bias=bias, activation="relu", out_dtype=dtype, **forced(backend))


@on_each_backend("fp8_tensor")
@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_smooth_activations(formats, backend, activation):
    a, b, product = operands("fp8", M, N, K)
    bias = integers(N).float()
    options = {"bias": bias, "activation": activation, "out_dtype": torch.float32}
    result = run(a, b, 0.25, 0.25, **options, **forced(backend))
    expected = getattr(torch.nn.functional, activation)(product / 16 + bias)
    torch.testing.assert_close(result.double(), expected, rtol=1e-5, atol=1e-6)


@on_each_backend("int8")
def test_int32_output_keeps_every_bit(formats, backend):
    a, b = (integers(rows, 4096, top=9).add(118).to(torch.int8) for rows in (M, N))
    expected = a.double() @ b.double().T
    assert expected.min() > 2**25  # beyond FP32's integers
    check(expected, a, b.T, out_dtype=torch.int32, **forced(backend))


@on_each_backend("fp8_row")
@pytest.mark.parametrize("accumulate", ["fast", "fp16"])
def test_other_accumulations(formats, backend, accumulate):
    a, b, expected = operands(formats, M, N, K)
    check(expected, a, b, accumulate=accumulate, **forced(backend))


@needs_gpu
def test_fp32_follows_torchs_tf32_setting(monkeypatch):
    a, b = torch.full((64, 64), 1 + 2**-16, device=DEVICE), torch.eye(64, device=DEVICE).T
    for precision, expected in (("ieee", 1 + 2**-16), ("tf32", 1), ("ieee", 1 + 2**-16)):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        runs = "sm90" if precision == "tf32" and CHIP.folder == "sm90" else "triton"
        assert (run(a, b, runs=runs) == expected).all()


@needs_gpu
@pytest.mark.skipif(CHIP.folder != "sm90", reason="only Hopper's GEMM has TF32")
@pytest.mark.parametrize("m", [5, 1100])
def test_tf32_rounds_to_nearest(monkeypatch, m):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    a, b, expected = operands("fp32", m, 1032, 420)
    check(expected, a * (1 - 2**-16), b)  # truncation would lose a step of each value
    if m > 1000:
        check(expected, a, guarded(b))


@on_each_backend("fp16")
@pytest.mark.parametrize("k", [K, 2048])
def test_fp16_sums(formats, backend, k):
    a, b, expected = operands(formats, 24, N, k)
    assert expected.abs().max() < 1024  # FP16 holds integers up to 2048
    check(expected, a, b, accumulate="fp16", **forced(backend))


@pytest.mark.parametrize(
    ("formats", "dtype"),
    [
        ("bf16", torch.bfloat16),
        ("fp16:nvfp4", torch.float16),
        ("int8", torch.int32),
        ("int8_row", torch.bfloat16),
        ("fp8", torch.bfloat16),
    ],
)
def test_default_output_dtype(formats, dtype):
    a, b, expected = operands(formats, M, N, K)
    result = run(a, b)
    assert result.dtype == dtype
    assert torch.equal(result, expected.to(dtype))
