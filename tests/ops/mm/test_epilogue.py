"""Gates, the residual and quantised results."""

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
    operands,
    run,
    same_bits,
)
from torch.nn.functional import gelu, silu

import cutegemm

BF16 = torch.bfloat16
GATES = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: (
        gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)
    ),
}
FORMATS = "bf16", "fp8_row", "fp8_block", "int8_tensor", "nvfp4", "bf16:mxfp4", "bf16:fp8_block"


def gated(product, name="swiglu"):
    return GATES[name](*product.chunk(2, -1))


def is_fused(*arguments, **options):
    return all(stage.fused for stage in explain(*arguments, **options).stages)


@on_each_backend("fp16")
@pytest.mark.parametrize("name", [*GATES, "gelu_tanh", "relu2"])
def test_each_activation_on_values_from_minus_12_to_12(formats, backend, name):
    a, b, product = operands(formats, 37, 272, 16)
    a, bias = a / 2, integers(272, top=16).float() / 8
    x = product / 2 + bias
    plain = {"gelu_tanh": gelu(x, approximate="tanh"), "relu2": x.clamp(min=0) ** 2}
    expected = plain[name] if name in plain else gated(x, name)
    check(expected, a, b, bias=bias, activation=name, rtol=1e-5, **forced(backend))


@on_each_backend(*FORMATS)
def test_a_gate_takes_each_half_with_its_own_scales_and_bias(formats, backend):
    a, b, product = operands(formats, 141, 768, 416)
    options = {"bias": guarded(integers(768, top=9).half()), "activation": "swiglu"}
    check(gated(product + options["bias"]), a, b, rtol=1e-5, **options, **forced(backend))
    assert is_fused(a, b, kernel=backend, **options)


@pytest.mark.parametrize(
    ("formats", "shape", "options"),
    [
        ("bf16:nvfp4", (3, 80, 512), {}),
        ("fp8_block", (141, 384, 256), {"group": 64}),
        ("mxfp8", (141, 512, 256), {"layout": "swizzled"}),
        ("fp8_row", (9, 336, 8192), {}),
    ],
)
def test_a_gate_with_few_rows_small_blocks_swizzled_scales_or_split_k(formats, shape, options):
    a, b, product = operands(formats, *shape, **options)
    assert is_fused(a, b, activation="geglu")
    check(gated(product, "geglu"), a, b, activation="geglu", rtol=1e-5)


@pytest.mark.parametrize("case", ["a block across the halves", "halves of 12", "b along N"])
def test_a_gate_that_cannot_be_fused_is_a_second_step(case):
    formats, n = ("fp8_block", 384) if "block" in case else ("bf16", 24 if "12" in case else 64)
    a, b, product = operands(formats, 20, n, 256)
    b, residual = guarded(b) if case == "b along N" else b, integers(20, n // 2).float()
    options = {"activation": "swiglu", "residual": residual, "rtol": 1e-5}
    check(gated(product) + residual, a, b, **options)
    assert not is_fused(a, b, activation="swiglu")
    check(gated(product) + residual, a, b, **options, **forced("triton_fallback"))


@pytest.mark.parametrize("backend", [CHIP.folder, "triton_fallback"])
def test_the_clamps_keep_nan(backend):
    a, b, _ = operands("bf16", 4, 32, 16)
    bias = torch.zeros(32, device=DEVICE)
    bias[[3, 16 + 5]] = torch.nan
    result = run(a, b, bias=bias, activation="swiglu_oai", **forced(backend))
    assert result.isnan().all(0).nonzero().flatten().tolist() == [3, 5]


@on_each_backend("bf16", "fp8_block", "bf16:nvfp4")
@pytest.mark.parametrize(
    ("n", "dtype", "out_dtype"),
    [(264, BF16, BF16), (264, torch.float32, torch.float32), (131, torch.float16, BF16)],
)
def test_the_residual_is_added_before_the_one_rounding(formats, backend, n, dtype, out_dtype):
    a, b, product = operands(formats, 141, n, 416)
    residual = guarded((integers(141, n, top=100) / 4).to(dtype))
    options = {"activation": "relu", "residual": residual, "out_dtype": out_dtype}
    check(product.relu() + residual, a, b, **options, **forced(backend))


@on_each_backend("fp8_row")
def test_a_residual_that_is_out_accumulates_in_place(formats, backend):
    a, b, product = operands(formats, 141, 264, 4096)
    total = guarded(torch.zeros(141, 264, device=DEVICE), pitch=272)
    for _ in range(3):
        assert run(a, b, residual=total, out=total, **forced(backend)) is total
    assert torch.equal(total.double(), 3 * product)


def test_a_residual_may_have_any_strides():
    a, b, product = operands("bf16", 24, 64, 128)
    values = integers(64, 24, top=9).float()
    for residual in (values.T, values.T[:1].expand(24, 64), guarded(values.T, offset=1)):
        for _ in range(2):  # the second call is warm
            check(product + residual, a, b, residual=residual)
    assert "residual" in copied(explain(a, b, residual=values.T))
    total = values.clone().T
    run(a, b, residual=total, out=total, runs="triton_fallback")
    assert torch.equal(total, product + values.T)


def test_any_other_overlap_with_the_residual_is_refused():
    a, b, _ = operands("bf16", 64, 64, 64)
    memory = torch.ones(65, 64, device=DEVICE)
    for residual in (memory[1:], memory[:64].T):
        with pytest.raises(ValueError, match="out overlaps residual"):
            cutegemm.mm(a, b, residual=residual, out=memory[:64])
    assert (memory == 1).all()


def test_a_wide_a_that_is_dequantised_in_batches_keeps_each_rows_residual():
    a, b, product = operands("mxfp4", 4000, 64, 8192)
    residual = integers(4000, 64, top=99).float()
    check(product + residual, a, b, residual=residual)


@on_each_backend("bf16", "fp8_block", "bf16:nvfp4")
@pytest.mark.parametrize("out_format", ["fp8_group", "mxfp8"])
def test_out_format_has_the_bits_of_quantize(formats, backend, out_format):
    a, b, product = operands(formats, 141, 384, 416)
    residual = guarded((integers(141, 384, top=100) / 4).bfloat16())
    result = run(a, b, residual=residual, out_format=out_format, **forced(backend))
    assert same_bits(result, cutegemm.quantize((product + residual).float().cpu(), out_format))


@pytest.mark.parametrize("out_format", ["fp8_group", "mxfp8"])
@pytest.mark.parametrize("n", [512, 576])
def test_out_format_after_a_gate_with_zeros_and_nan(out_format, n):
    a, b, _ = operands("bf16", 2100, n, 64)
    a[0], a[1, 0] = 0, torch.nan
    a = a.view(3, 700, 64)
    result = run(a, b, activation="swiglu", out_format=out_format)
    in_fp32 = run(a, b, activation="swiglu", out_dtype=torch.float32)
    expected = cutegemm.quantize(in_fp32.cpu(), out_format).dequantize()
    torch.testing.assert_close(result.dequantize().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(CHIP.stands_in, reason="needs Hopper's dispatch")
def test_explain_says_whether_the_tile_quantises():
    def stages(m):
        a, weight = (torch.empty(rows, 4096, dtype=BF16, device="meta") for rows in (m, 8192))
        options = {"activation": "swiglu", "out_format": "fp8_group", "gpu": "H100"}
        return cutegemm.explain(a, weight.T, **options).stages

    assert stages(4096) == [("Gate", True), ("QuantizeOutput", True)]
    assert stages(1) == [("Gate", True), ("QuantizeOutput", False)]


@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 128), (5, 0, 128), (5, 64, 0)])
def test_empty_dimensions(m, n, k):
    a, b, _ = operands("bf16", m, n, k)
    residual = integers(m, n // 2).float()
    options = {"activation": "swiglu", "residual": residual, "out_format": "fp8_group"}
    assert same_bits(cutegemm.mm(a, b, **options), cutegemm.quantize(residual, "fp8_group"))
