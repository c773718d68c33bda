"""`grouped_mm` along K, between two stacks and with counts of rows, exactly."""

from itertools import accumulate, pairwise

import pytest
import torch
from chips import CHIP, INTERPRETED
from exact import (
    DEVICE,
    batches,
    explain,
    guarded,
    integers,
    operand,
    operands,
    prepare,
    skip_unless_tested_here,
)

from cutegemm import grouped_mm
from cutegemm.formats.numeric import as_bytes

ENDS = [3, 3, 130, 131, 512, 640, 640, 1001]  # and then some values of K that are in no group
K = 1056
COUNTS = [5, 0, 200, -3, 999, 129]
KERNELS = pytest.mark.parametrize("kernel", [None, "triton"][: 1 + (DEVICE == "cuda")])
FP32 = {"out_dtype": torch.float32}


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def along_k(a, b, ends=ENDS):
    return torch.stack([a[:, i:j] @ b[i:j] for i, j in pairwise([0, *ends])])


def run(kernel, *inputs, runs, **options):
    plan = explain(grouped_mm, *inputs, kernel=kernel, **options)
    skip_unless_tested_here(plan)
    assert plan.kernel.startswith("triton" if kernel or CHIP.folder == "triton" else runs)
    prepare(plan, kernel)
    return grouped_mm(*inputs, kernel=kernel, **options)


ALONG_K = "sm90.grouped_outer" if CHIP.folder == "sm90" else "triton"


@pytest.mark.interpreted
@KERNELS
@pytest.mark.parametrize("formats", ["fp16", "fp8_row", "fp8_group:fp8_block", "int8_row"])
def test_groups_along_k(formats, kernel):
    m, n = (24, 40) if INTERPRETED else (300, 520)
    left, _, right = formats.partition(":")
    (a, a_values), (b, b_values) = operand(left, m, K), operand(right or left, n, K, seed=7)
    as_bytes(a.data).view(torch.uint8)[:, -16:] = 0xFF
    result = run(kernel, a, b.T, indices(ENDS), runs=ALONG_K, **FP32)
    assert torch.equal(result.double(), along_k(a_values, b_values.T))


@pytest.mark.parametrize("formats", ["mxfp8", "nvfp4", "bf16:int4-32z"])
def test_groups_along_k_that_cut_packed_values(formats):
    left, _, right = formats.partition(":")
    (a, a_values), (b, b_values) = operand(left, 40, K), operand(right or left, 72, K, seed=7)
    result = grouped_mm(a, b.T, indices(ENDS), **FP32)
    assert torch.equal(result.double(), along_k(a_values, b_values.T))


@KERNELS
def test_each_group_of_k_may_have_its_own_scales(kernel):
    (a, a_values), (b, b_values) = operand("fp8", 136, K), operand("fp8", 264, K, seed=7)
    scales = [2 ** integers(len(ENDS), *x, top=1).float() for x in ((136, 1), (1, 264))]
    result = run(kernel, a, b.T, indices(ENDS), *scales, runs=ALONG_K, **FP32)
    assert torch.equal(result.double(), along_k(a_values, b_values.T) * scales[0] * scales[1])


def test_gradients_along_k():
    wide = [integers(*x, top=1).requires_grad_() for x in ((24, K), (K, 40))]
    inputs, dy = [x.detach().half().requires_grad_() for x in wide], integers(len(ENDS), 24, 40)
    ours = torch.autograd.grad(grouped_mm(*inputs, indices(ENDS)), inputs, dy.half())
    for found, expected in zip(ours, torch.autograd.grad(along_k(*wide), wide, dy), strict=True):
        assert torch.equal(found.double(), expected)


def is_valid(m):
    return torch.arange(m, device=DEVICE)[:, None] < indices(COUNTS)[:, None, None]


@pytest.mark.every_chip
@pytest.mark.interpreted
@KERNELS
@pytest.mark.parametrize("formats", ["fp16", "fp8_block", "fp16:mxfp4"])
def test_only_the_counted_rows_are_multiplied(formats, kernel):
    m, n, k = (20, 24, 64) if INTERPRETED else (200, 328, 416)
    a, b, product = batches(formats, [len(COUNTS)], [len(COUNTS)], m, n, k)
    a.data.view(torch.uint8).masked_fill_(~is_valid(m), 0xFF)
    bias, options = integers(len(COUNTS), n).float(), {"counts": indices(COUNTS)}
    options |= {"bias": bias, "runs": f"{CHIP.folder}.grouped"}
    expected = product + bias[:, None]
    assert torch.equal(run(kernel, a, b, **options, **FP32).double(), expected * is_valid(m))
    out = guarded(torch.full_like(expected, 7.0, dtype=torch.float32))
    assert run(kernel, a, b, out=out, **options) is out
    assert torch.equal(out.double(), expected.where(is_valid(m), 7.0))


def test_counted_rows_with_a_gate_and_a_quantised_result():
    a, b, product = batches("fp8_block", [len(COUNTS)], [len(COUNTS)], 200, 512, 256)
    result = grouped_mm(a, b, counts=indices(COUNTS), activation="swiglu", out_format="fp8_group")
    gate, up = product.chunk(2, -1)
    expected = torch.nn.functional.silu(gate) * up * is_valid(200)
    assert (result.dequantize() - expected).norm() < 0.04 * expected.norm()
    assert not (result.dequantize() * ~is_valid(200)).any()


def test_gradients_of_counted_rows():
    shapes = (len(COUNTS), 20, 64), (len(COUNTS), 64, 24), (len(COUNTS), 24)
    a, b, bias = wide = [integers(*x, top=1).requires_grad_() for x in shapes]
    inputs, dy = [x.detach().half().requires_grad_() for x in wide], integers(len(COUNTS), 20, 24)
    inputs[0].data.masked_fill_(~is_valid(20), torch.nan)
    result = grouped_mm(*inputs[:2], counts=indices(COUNTS), bias=inputs[2])
    expected = torch.autograd.grad((a @ b + bias[:, None]) * is_valid(20), wide, dy)
    for found, right in zip(torch.autograd.grad(result, inputs, dy.half()), expected, strict=True):
        assert torch.equal(found.double(), right)


def test_two_stacks():
    a, b, product = batches("fp8_row", [3], [3], 40, 72, 128)
    bias = integers(3, 72).float()
    assert torch.equal(grouped_mm(a, b, **FP32).double(), product)
    assert torch.equal(grouped_mm(a, b, bias=bias, **FP32).double(), product + bias[:, None])


@pytest.mark.parametrize("layout", ["dense", "padded rows", "permuted"])
def test_out(layout):
    def like(x):
        x = torch.empty_like(x, dtype=torch.float32)
        if layout == "permuted":
            return x.transpose(0, 1).contiguous().transpose(0, 1)
        return guarded(x, x.shape[-1] + 8 * (layout == "padded rows"))

    a, b, rows = integers(40, K), integers(K, 24), [7, 0, 33]
    out = like(expected := along_k(a, b))
    assert grouped_mm(a.half(), b.half(), indices(ENDS), out=out) is out
    assert torch.equal(out.double(), expected)
    experts = integers(3, K, 24)
    out = like(expected := torch.cat([x @ y for x, y in zip(a.split(rows), experts, strict=True)]))
    assert grouped_mm(a.half(), experts.half(), indices(list(accumulate(rows))), out=out) is out
    assert torch.equal(out.double(), expected)


def test_compiled():
    a, b, stack = integers(24, K).half(), integers(K, 40).half(), integers(6, 24, 24).half()
    ends, counts = indices(ENDS), indices(COUNTS)

    def both(a, b, stack):
        return grouped_mm(a, b, ends), grouped_mm(stack, stack, counts=counts)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(a, b, stack), both(a, b, stack)))


def test_refused():
    (a, b, _), ends = operands("fp8", 16, 32, K), indices(ENDS)
    stack, scale = integers(6, 8, 8).half(), torch.ones(3, 16, 1, device=DEVICE)
    for message, call in {
        "needs offsets": lambda: grouped_mm(a, b),
        "take no bias": lambda: grouped_mm(a, b, ends, activation="relu"),
        "3 matrices, but there are 8 groups": lambda: grouped_mm(a, b, ends, scale, 1.0),
        "pass counts": lambda: grouped_mm(stack, stack, ends),
        "one for each expert": lambda: grouped_mm(stack, stack, counts=ends),
        "out overlaps a": lambda: grouped_mm(stack, stack + 1, counts=indices(COUNTS), out=stack),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
