"""The CuTe quantiser, alone, in front of a GEMM and inside one."""

import pytest
import torch
from chips import CHIP
from exact import DEVICE, explain, guarded, hard_values, integers, needs_gpu, operand

import cutegemm
from cutegemm.core.memory_bound import QuantizeBothWaysProblem
from cutegemm.dispatch import choice
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.quantized import Inputs, as_quantized
from cutegemm.ops.gemm.both_ways import BOTH_WAYS, RECIPES, BothWays
from cutegemm.reference.memory_bound import quantized

pytestmark = needs_gpu

FORMATS = [("fp8_row", {}), ("int8_row", {}), ("fp8_group", {}), ("fp8_group", {"group_size": 64})]
FORMATS += [("mxfp8", {}), ("mxfp8", {"layout": "swizzled"})]


def skip_without_conversion(name):
    if "fp8" in name and not CHIP.gpu.has_fp8:
        pytest.skip("this chip has no instruction that converts to FP8")


@pytest.mark.parametrize(("name", "options"), FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_bits_are_those_of_the_reference(name, options, dtype):
    skip_without_conversion(name)
    format = find_format(name, options.get("group_size"))
    for k in (32, 352, 16384 + 2080):  # the last is longer than one CTA takes at once
        x = hard_values(dtype, k)
        assert explain(cutegemm.quantize, x, name, **options).kernel == f"{CHIP.folder}.quantize"
        result = cutegemm.quantize(x, name, **options).parts
        expected = quantized(x.cpu().contiguous(), format, "layout" in options)
        assert torch.equal(as_bytes(result.scale).cpu(), as_bytes(expected.scale))
        assert torch.equal(as_bytes(result.data).cpu(), as_bytes(expected.data))


@pytest.mark.parametrize(
    ("recipe", "role"), [*(("fp8", role) for role in RECIPES["fp8"]), ("mxfp8", "x")]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_matrix_and_its_transpose_in_one_pass(recipe, role, dtype):
    skip_without_conversion("fp8")
    x, formats = hard_values(dtype, 352)[0], RECIPES[recipe][role]
    problem = QuantizeBothWaysProblem(str(dtype)[6:], *(format.name for format in formats))
    assert choice.choose(problem, CHIP.gpu).kernel == f"{CHIP.folder}.quantize_both_ways"
    sources = x.cpu(), torch.nn.functional.pad(x.cpu().T, (0, 29 if recipe == "mxfp8" else 13))
    expected = [y for each in map(quantized, sources, formats) for y in each[1:3]]
    found = [y for each in BOTH_WAYS.run(BothWays(x, role, recipe)) for y in each[1:3]]
    for y, z in zip(found, expected, strict=True):
        assert torch.equal(as_bytes(y).cpu(), as_bytes(z))


@pytest.mark.parametrize("name", ["fp8_row", "int8_row", "fp8_group", "mxfp8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_stay_in_their_rows(name, value):
    skip_without_conversion(name)
    x = guarded(integers(3, 160).bfloat16(), pitch=176)
    x[1, 130] = value
    result = cutegemm.quantize(x, name, kernel=f"{CHIP.folder}.quantize").dequantize()
    assert result.isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("name", ["fp8_row", "int8_row", "fp8_group", "fp8_tensor"])
def test_a_layer_gives_the_bits_of_the_two_steps(name):
    skip_without_conversion(name)
    weight, _ = operand(name.replace("group", "block"), 136, 384)
    x, amax = integers(2, 15, 384, top=100).bfloat16(), None
    if name == "fp8_tensor":  # calibrated, so that the larger values saturate
        weight.inputs = Inputs(name, amax := torch.tensor(56.0, device=DEVICE))
    plan = explain(cutegemm.linear, x, weight, activations=name)
    assert [each.kernel for each in plan.preceded_by] == [f"{CHIP.folder}.quantize"]
    a = as_quantized(quantized(x, find_format(name), False, amax))
    for _ in range(2):
        assert torch.equal(cutegemm.linear(x, weight, activations=name), cutegemm.mm(a, weight.T))


INSIDE = [("fp8_row", None), ("int8_row", None), ("fp8_tensor", None), ("fp8_group", None)]


@pytest.mark.skipif(CHIP.folder != "sm90", reason="only Hopper's GEMM quantises its input")
@pytest.mark.parametrize(("name", "group"), [*INSIDE, ("fp8_group", 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gemm_that_quantises_few_rows_itself_gives_the_same_bits(name, group, dtype):
    format, amax, fused = find_format(name, group), None, 0
    for n, k in ((136, 352), (328, 8192 + 2080), (40000, 1296)):  # the last has many waves
        weight, _ = operand(name.replace("group", "block"), n, k, group=group)
        if name == "fp8_tensor":
            weight.inputs = Inputs(name, amax := torch.tensor(2.0, device=DEVICE))
        for m in (1, 2, 3, 5, 8):
            x, options = hard_values(dtype, k)[m % 2, :m], {"out_dtype": torch.float32}
            plan = explain(cutegemm.linear, x, weight, activations=name, **options)
            if plan.fused.unquantized_a:
                assert not plan.preceded_by
                a, fused = as_quantized(quantized(x, format, False, amax)), fused + 1
                result = cutegemm.linear(x, weight, activations=name, **options)
                assert torch.equal(result, cutegemm.mm(a, weight.T, **options)), plan
    assert fused >= 4


def test_out_may_be_the_input_that_is_quantised():
    skip_without_conversion("fp8")
    weight, _ = operand("fp8_block", 8192, 8192)
    x = integers(2, 8192, top=100).bfloat16()
    expected = cutegemm.linear(x, weight)
    assert torch.equal(cutegemm.linear(x, weight, out=x), expected)
