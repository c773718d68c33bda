"""The Triton kernels as other GPUs get them, run here: on a GPU, or else in the interpreter.

The interpreter gets BF16 and FP8 arithmetic wrong, so it shows only indexing and masks.
"""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from chips import INTERPRETED
from exact import DEVICE, E4M3, hard_values, integers, operand, operands, same_bits, stacked
from sequence_cases import by_formula, by_torch, convolution_inputs, delta_inputs, with_gradients

from cutegemm import Quantized
from cutegemm.core.gpu import NAMED
from cutegemm.core.memory_bound import (
    Conv1dArgs,
    Conv1dBackwardArgs,
    CopyArgs,
    GatedDeltaArgs,
    QuantizeArgs,
    QuantizeBothWaysArgs,
)
from cutegemm.formats.descriptors import FORMATS, find_format
from cutegemm.formats.layouts import swizzle
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import as_quantized
from cutegemm.ops.gemm.product import output_stages
from cutegemm.reference import memory_bound as reference
from cutegemm.tools.cases import check_mm, gemm_args
from cutegemm.triton_fallback import device
from cutegemm.triton_fallback.gemm import host as gemm
from cutegemm.triton_fallback.quantize import host as quantize
from cutegemm.triton_fallback.sequence import host as sequence

pytestmark = pytest.mark.interpreted
runs_triton = pytest.mark.skipif(DEVICE == "cpu" and not INTERPRETED, reason="needs a GPU")


GEMMS = [("MI300X", name) for name in ("fp16", "int8_row", "fp16:nvfp4", "fp16:mxfp4")]
GEMMS += [("MI355X", "fp32"), ("A10", "fp16:fp8_block")]
GEMMS += [("MI300X", "fp16:int4-32z"), ("MI355X", "fp16:int4-K"), ("A100", "fp16:int8-64z")]
if DEVICE == "cuda":  # Hopper runs `tl.dot_scaled` in software
    GEMMS += [("A100", "fp8_block"), ("MI355X", "fp8_row"), ("MI355X", "mxfp8:mxfp4")]
    GEMMS += [("RTX5090", "mxfp4"), ("H100", "bf16"), ("H100", "fp8_row")]


@runs_triton
@pytest.mark.parametrize(("gpu", "formats"), GEMMS)
def test_every_config_of_another_gpu(gpu, formats, monkeypatch):
    gpu, kernel = NAMED[gpu], gemm.TritonGemm()
    options = gemm.compiler_options
    monkeypatch.setattr(gemm, "compiler_options", lambda config, _: options(config, NAMED["H100"]))
    a, b, expected = operands(
        formats, 261, 328, 416, layout="swizzled" if "nv" in formats else "linear"
    )
    bias = integers(328, top=50).float()
    checked = check_mm(a, b, bias=bias, out_dtype=torch.float32)
    configs = kernel.candidates(checked.problem, gpu)
    for config in [*configs[: 2 if INTERPRETED else None], replace(configs[1], split_k=3)]:
        out = torch.full_like(expected, torch.nan, dtype=torch.float32)
        kernel.bind(checked.problem, config, gpu)(gemm_args(out, a, b, bias))
        assert torch.equal(out.double(), expected + bias), config


@runs_triton
@pytest.mark.parametrize("count", [0, 3], ids=["split K", "a batch"])
def test_a_gate_and_a_residual(count):
    each = [operand("int8_row", 72, 416, seed=i) for i in range(count or 1)]
    weights, values = (stacked(x, *[count] * bool(count)) for x in zip(*each, strict=True))
    a, a_values = operand("int8_row", 70, 416, seed=9)
    gate, up = (a_values @ values.mT).chunk(2, -1)
    residual = integers(*gate.shape, top=9).float()
    after = output_stages(None, "swiglu", residual)
    checked = check_mm(a, weights.mT, after=after, out_dtype=torch.float32)
    kernel, gpu = gemm.TritonGemm(), NAMED["A10"]
    config = replace(kernel.candidates(checked.problem, gpu)[0], split_k=1 if count else 2)
    out = torch.full_like(residual, torch.nan)
    kernel.bind(checked.problem, config, gpu)(
        gemm_args(out.flatten(0, -2), a, weights.mT)._replace(after=after)
    )
    torch.testing.assert_close(out, (gate * gate.sigmoid() * up + residual).float())


@runs_triton
@pytest.mark.parametrize("names", [("fp8_group", "fp8_block"), ("fp8_block", "fp8_group")])
def test_quantising_both_ways_agrees_with_the_reference_bit_for_bit(names):
    x, formats = hard_values(torch.float32, 331)[0], [FORMATS[name] for name in names]
    sources = x, torch.nn.functional.pad(x.T, (0, 13))
    results = list(map(Operand.empty_like, sources, formats))
    launch(quantize.quantize_both_ways, QuantizeBothWaysArgs(*results, x), NAMED["A100"])
    for result, source in zip(results, sources, strict=True):
        expected = reference.quantized(source.cpu(), result.format)
        assert same_bits(*map(as_quantized, (result, expected)))


@runs_triton
def test_a_long_sum_of_int8_does_not_wrap():
    a = torch.full((2, 140288), 127, dtype=torch.int8, device=DEVICE)
    a = Quantized(a, torch.ones(2, 1, device=DEVICE), "int8_row")
    checked, kernel = check_mm(a, a.T, out_dtype=torch.float32), gemm.TritonGemm()
    config = kernel.candidates(checked.problem, NAMED["A10"])[0]
    for splits in (1, 2):
        out = torch.full((2, 2), torch.nan, device=DEVICE)
        kernel.bind(checked.problem, replace(config, split_k=splits), NAMED["A10"])(
            gemm_args(out, a, a.T)
        )
        torch.testing.assert_close(out, torch.full_like(out, 127.0**2 * 140288), rtol=1e-4, atol=0)


@runs_triton
def test_values_far_above_a_calibrated_amax_are_clamped():
    x = torch.tensor([[3e38, -torch.inf, torch.nan, 1.0]], device=DEVICE)
    result = Operand.empty_like(x, FORMATS["fp8_tensor"])
    launch(quantize.quantize, QuantizeArgs(result, x, x.new_tensor(7.0)), NAMED["A100"])
    expected = x.new_tensor([[448, -448, torch.nan, 64]])
    torch.testing.assert_close(result.data.float(), expected, equal_nan=True, rtol=0, atol=0)


@runs_triton
def test_a_copy_pads_and_transposes():
    x = integers(3, 131, 70).float()
    for source in (x, x.mT):
        out = torch.full((*source.shape[:2], 160), torch.nan, device=DEVICE)
        launch(gemm.copy, CopyArgs(out, source), NAMED["H100"])
        assert torch.equal(out, torch.nn.functional.pad(source, (0, 160 - source.shape[2])))


@triton.jit
def halve(out, x):
    every = tl.arange(0, 256)
    tl.store(out + every, device.halve_as_fnuz(tl.load(x + every)))


@runs_triton
def test_every_e4m3_byte_keeps_its_value_on_fnuz_hardware():
    """No gfx942 is at hand, so torch's fnuz type stands in for its MFMA."""
    stored = torch.arange(256, device=DEVICE).to(torch.uint8)
    read = torch.empty_like(stored)
    halve[(1,)](read, stored)
    values = 2 * read.cpu().view(torch.float8_e4m3fnuz).float()
    torch.testing.assert_close(
        values, stored.cpu().view(E4M3).float(), rtol=0, atol=0, equal_nan=True
    )
    assert values[0x80] == 0


def launch(prepare, args, gpu):
    prepare(args, gpu)(args)


NARROW = [(name, None) for name, format in FORMATS.items() if format.dtypes[0].itemsize == 1]


@runs_triton
@pytest.mark.parametrize(("name", "group"), [*NARROW, ("fp8_group", 64), ("fp8_block", 64)])
@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [("A100", torch.float32), ("H100", torch.bfloat16), ("H100", torch.float16)][
        : 1 if INTERPRETED else None
    ],
)
def test_quantisers_agree_with_the_reference_bit_for_bit(name, group, gpu, dtype, monkeypatch):
    format = find_format(name, group)
    monkeypatch.setattr(quantize, "MAX_BLOCK_K", 128)
    x = hard_values(dtype, 352 if format.microscaled else 331 * format.packing)
    expected = reference.quantized(x.cpu().contiguous(), format)
    for swizzled in (False, True)[: 1 + format.microscaled]:
        parts = Operand.empty_like(x, format, swizzled)
        launch(quantize.quantize, QuantizeArgs(parts, x), NAMED[gpu])
        scale = swizzle(expected.scale.flatten(0, 1)) if swizzled else expected.scale
        wanted = expected.data, scale, expected.global_scale
        for got, right in zip(parts[1:4], wanted, strict=True):
            assert (got is None and right is None) or torch.equal(
                as_bytes(got).cpu(), as_bytes(right)
            )


@runs_triton
@pytest.mark.parametrize(("group", "symmetric"), [(32, False), (-1, False), (-1, True)])
@pytest.mark.parametrize("name", ["int4_group", "int8_group"])
def test_the_integer_quantiser_agrees_with_the_reference_bit_for_bit(name, group, symmetric):
    format, x = find_format(name, group), hard_values(torch.float16, 2102)[:, :9]
    parts = Operand.empty_like(x := x.contiguous(), format, symmetric=symmetric)
    launch(quantize.quantize, QuantizeArgs(parts, x), NAMED["A100"])
    expected = reference.quantized(x.cpu(), format, symmetric=symmetric)
    assert same_bits(*map(as_quantized, (parts, expected)))


@pytest.mark.skipif(not INTERPRETED, reason="test_sequence.py runs these on a GPU")
@pytest.mark.parametrize("last", [False, True])
def test_the_indexing_of_the_sequence_kernels(last):
    inputs = convolution_inputs(5, torch.float32, last, (2, 35, 70))
    outer = integers(2, 35, 70, seed=3).float()
    gpu, d_parameters = NAMED["MI300X" if last else "H100"], torch.empty(35, 6)
    y, dx = torch.empty_like(inputs[0]), torch.empty_like(inputs[0])
    launch(sequence.conv1d, Conv1dArgs(y, *inputs, None), gpu)
    launch(
        sequence.conv1d_backward, Conv1dBackwardArgs(dx, d_parameters, outer, *inputs, None), gpu
    )
    ours = y, dx, d_parameters[:, :5], d_parameters[:, 5]
    assert all(map(torch.equal, ours, with_gradients(by_torch, inputs, outer)))
    inputs = delta_inputs(torch.float32, 70, 40, 72)
    result = torch.empty(inputs[2].shape)
    launch(sequence.gated_delta_chunk_output, GatedDeltaArgs(result, *inputs, 0.5), gpu)
    torch.testing.assert_close(result.double(), by_formula(*inputs, 0.5), rtol=1e-4, atol=1e-4)
