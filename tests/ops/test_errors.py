"""Wrong arguments are refused before any launch, with the fix in the message."""

import pytest
import torch
from exact import DEVICE, E4M3, E8M0, FP4, check, operands

import cutegemm
from cutegemm import Quantized, quantize

BF16, U8 = torch.bfloat16, torch.uint8


def t(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


A8, B8 = t(64, 4096, dtype=E4M3), t(512, 4096, dtype=E4M3).T
A16, B16 = t(64, 4096, dtype=BF16), t(512, 4096, dtype=BF16).T
A4, B4 = t(128, 2048, dtype=FP4), t(512, 2048, dtype=FP4).T
AI, BI = t(64, 4096, dtype=torch.int8), t(512, 4096, dtype=torch.int8).T
NV = t(128, 256, dtype=E4M3), t(512, 256, dtype=E4M3).T
SQUARE = t(4096, 4096, dtype=E4M3).T

REFUSED = {
    "weight not transposed": ((A16, B16.T), {}, r"pass b\.T"),
    "scaled one-dimensional a": ((A8[0], B8, 1.0, 1.0), {}, r"a\[None\]"),
    "batches that differ": ((A16.expand(2, -1, -1), B16.expand(3, -1, -1)), {}, "do not broadcast"),
    "a scale with no batch": ((A8, B8.expand(3, -1, -1), 1.0, t(1, 512)), {}, r"\[3, 1, 512\]"),
    "a gate with an odd N": ((A16, B16[:, :7]), {"activation": "swiglu"}, "even N"),
    "residual shape": ((A16, B16), {"residual": t(512)}, r"the result's, \[64, 512\]"),
    "residual before the gate": (
        (A16, B16), {"residual": t(64, 512), "activation": "geglu"}, r"\[64, 256\]",
    ),
    "residual dtype": ((A16, B16), {"residual": t(64, 512, dtype=E4M3)}, "residual must be"),
    "int32 with a residual": ((AI, BI), {"residual": t(64, 512)}, "out_dtype=torch.float32"),
    "unknown out_format": ((A16, B16), {"out_format": "nvfp4"}, "'fp8_group', 'mxfp8'"),
    "out_format with out": ((A16, B16), {"out_format": "mxfp8", "out": t(64, 512)}, "takes no out"),
    "out_format and dtype": ((A16, B16), {"out_format": "mxfp8", "out_dtype": BF16}, "out_dtype"),
    "part of an MX group": ((A16, B16[:, :40]), {"out_format": "mxfp8"}, "multiple of 32"),
    "a list": (([[1.0]], B16), {}, "Tensor or a Quantized, not list"),
    "float64": ((A16.double(), B16.double()), {}, "float64"),
    "mixed floats": ((A16, B16.half()), {}, r"b\.to\(torch.bfloat16\)"),
    "scaled float": ((A16, B16, 2.0), {}, "takes no scale_a"),
    "one scale missing": ((A8, B8, t(64, 1)), {}, "scale_b=1.0"),
    "bare weight": ((A16, B8), {}, "scale_b=1.0"),
    "fp8 with int8": ((A8, BI, 1.0, 1.0), {}, "no legal pair"),
    "quantised a, 16-bit b": ((A8, B16, 1.0), {}, "no legal pair"),
    "fp32 with a quantised b": ((A16.float(), B8, None, 1.0), {}, "bfloat16 or float16"),
    "mx with nvfp4": ((quantize(A16, "mxfp4"), quantize(B16.T, "nvfp4").T), {}, "no legal pair"),
    "uint8 data": ((A4.view(U8), B4, *NV), {}, r"a\.view\(torch.float4_e2m1fn_x2\)"),
    "uint8 scale": ((A4, B4, NV[0].view(U8), NV[1]), {}, r"\.view\(torch.float8_e8m0fnu\)"),
    "fp4 with no scale": ((A4, B4), {}, "scale_a is missing"),
    "float64 scale": ((A8, B8, t(1).double(), 1.0), {}, "float32 or bfloat16"),
    "scale of text": ((A8, B8, "1", 1.0), {}, "tensor or a float"),
    "transposed scale": ((A8, B8, t(64, 32), t(4, 32)), {}, r"pass scale_b\.T"),
    "transposed row scale": ((A8, B8, t(1, 64), 1.0), {}, r"pass scale_a\.T"),
    "raw groups of 64": ((A8, B8, t(64, 64), 1.0), {}, r"\[64, 32\] for fp8_group.*Quantized"),
    "raw blocks of a": ((SQUARE.T, B8, t(32, 32), 1.0), {}, "Quantized"),
    "int8 groups": ((AI, BI, t(64, 32), 1.0), {}, "int8_row"),
    "untransposed block scale": (
        (A8, SQUARE, t(64, 32), t(32, 32)), {}, r'Quantized\(b.T, scale_b, "fp8_block"\).T',
    ),
    "channels or blocks": ((A8, B8[:, :32], 1.0, t(32, 1)), {}, '"fp8_row".*"fp8_block"'),
    "2-D micro scale": ((A4, B4, *NV), {}, 'scale_layout="linear".*scale_layout="swizzled"'),
    "short swizzled scale": ((A4, B4, t(999, dtype=E4M3), NV[1]), {}, "has 32768"),
    "unknown layout": ((A4, B4, *NV), {"scale_layout": "tiled"}, "or a pair"),
    "unused layout": ((A8, B8, 1.0, 1.0), {"scale_layout": "swizzled"}, "leave it out"),
    "part of a group": (
        (A8[:, :48], B8[:48], t(64, 1, dtype=E8M0), t(1, 512, dtype=E8M0)),
        {"scale_layout": "linear"}, "Pad K with zeros to 64",
    ),
    "two scales": ((quantize(A16, "fp8_row"), B8, 1.0, 1.0), {}, "Leave out scale_a"),
    "quantised along N": ((A16, quantize(B16, "fp8_row")), {}, r"\[N, K\] and pass its \.T"),
    "activation": ((A16, B16), {"activation": "tanh"}, "'gelu_tanh', 'silu', 'swiglu'"),
    "accumulate": ((A16, B16), {"accumulate": ["fp32"]}, "'fp32', 'fast', 'fp16'"),
    "bias shape": ((A16, B16), {"bias": t(64)}, r"must be \[512\]"),
    "bias dtype": ((A16, B16), {"bias": t(512, dtype=torch.int32)}, "not int32"),
    "bias device": ((A16, B16), {"bias": torch.zeros(512)}, "bias is on cpu"),
    "int32 with bias": ((AI, BI), {"bias": t(512)}, "out_dtype=torch.float32"),
    "int32 with scales": ((AI, BI, 1.0, 1.0), {"out_dtype": torch.int32}, "unscaled int8"),
    "fp8 output": ((A16, B16), {"out_dtype": E4M3}, "torch.bfloat16"),
    "out shape": ((A16, B16), {"out": t(512, 64)}, r"result is \[64, 512\]"),
    "out dtype": ((A16, B16), {"out": t(64, 512), "out_dtype": BF16}, "Leave out out_dtype"),
    "expanded out": ((A16, B16), {"out": t(1, 512).expand(64, 512)}, "its own elements"),
    "kernel": ((A16, B16), {"kernel": "cublas"}, "sm90.persistent"),
}  # fmt: skip


@pytest.mark.parametrize("call", [cutegemm.mm, cutegemm.explain], ids=["mm", "explain"])
@pytest.mark.parametrize("case", REFUSED)
def test_refused(case, call):
    arguments, options, message = REFUSED[case]
    with pytest.raises((ValueError, TypeError), match=message):
        call(*arguments, **options)


@pytest.mark.parametrize("m", [1, 2, 4, 32, 128, 512, 4096])
def test_no_m_makes_a_valid_call_doubtful(m):
    a = t(m, 4096, dtype=E4M3)
    for scale, format in ((t(m, 32), "fp8_group"), (t(32, m).T, "fp8_group"), (t(m), "fp8_row")):
        found = cutegemm.explain(a, B8, scale, t(4, 32).T).problem.a.format
        assert found == format or (m == 1 and found == "fp8_tensor" and format == "fp8_row")


def test_both_fixes_for_a_square_scale_give_the_right_answer():
    a, b, expected = operands("fp8_block", 8, 256, 256)
    check(expected, a, b.data, None, b.scale)
    check(expected, a, Quantized(b.data.T, b.T.scale, "fp8_block").T)
    lies_as_b = b.scale.contiguous()
    with pytest.raises(ValueError, match="square"):
        cutegemm.mm(a, b.data, None, lies_as_b)
    check(expected, a, Quantized(b.data.T, lies_as_b.T, "fp8_block").T)
    check(expected, a, Quantized(b.data, lies_as_b, "fp8_block"))  # squares serve either way


def test_a_refused_call_leaves_out_untouched():
    a, b, _ = operands("bf16", 8, 64, 64)
    out = torch.full((8, 64), 7.0, device=DEVICE)
    with pytest.raises(ValueError, match=r"sm90\.weight_only: it needs"):
        cutegemm.mm(a, b, out=out, kernel="sm90.weight_only")
    assert (out == 7).all()


def test_a_sum_that_int32_cannot_hold_is_refused():
    a = torch.full((2, 140288), 127, dtype=torch.int8, device=DEVICE)
    with pytest.raises(ValueError, match=r"overflow int32.*torch\.float32"):
        cutegemm.mm(a, a.T)
    result = cutegemm.mm(a, a.T, out_dtype=torch.float32)
    torch.testing.assert_close(
        result, torch.full_like(result, 127.0**2 * 140288), rtol=1e-4, atol=0
    )
