"""`grouped_mm` and its gradients, exactly."""

from itertools import accumulate

import pytest
import torch
from chips import CHIP, INTERPRETED
from exact import (
    DEVICE,
    SCALED_MMA,
    explain,
    guarded,
    integers,
    needs_gpu,
    operand,
    own_plans,
    prepare,
    same_bits,
    stacked,
)

from cutegemm import Quantized, grouped_mm, quantize
from cutegemm.core.gemm import GemmArgs
from cutegemm.dispatch import binding
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.operand import Operand
from cutegemm.tools.cases import format_pair

interpreted = pytest.mark.interpreted
ROWS = [3, 0, 300, 1, 0, 0, 129, 64]  # and then SPARE rows that belong to no group
SPARE = 21
ALONG_K = "sm90.grouped_outer" if CHIP.folder == "sm90" else "triton_fallback.gemm"


def stack(tensors):
    return guarded(torch.stack([as_bytes(x) for x in tensors])).view(tensors[0].dtype)


class Case:
    def __init__(self, formats, rows=ROWS, n=328, k=416, with_bias=True):
        left, right = format_pair(formats)
        self.a, self.values = operand(left, sum(rows) + SPARE, k)
        experts = [operand(right, n, k, seed=3 * e + 1) for e in range(len(rows))]
        self.weights = torch.stack([value for _, value in experts])
        self.b = stack([weight.data for weight, _ in experts])
        if isinstance(experts[0][0], Quantized):
            self.scale = stack(
                [weight.scale.reshape(weight.scale.shape or (1, 1)) for weight, _ in experts]
            )
            if right.startswith("int4"):
                self.b = stacked([weight for weight, _ in experts], len(rows))
            elif "tensor" not in right:
                self.b = Quantized(self.b, self.scale, right)
        self.b, self.rows = self.b.mT, rows
        self.bias = guarded(integers(len(rows), n, top=9).float()) if with_bias else None
        self.offsets = torch.tensor(list(accumulate(rows)), dtype=torch.int32, device=DEVICE)
        self.expected = self.by_loop(self.values, self.weights.mT, self.bias)

    def by_loop(self, a, b, bias):
        *groups, spare = a.split([*self.rows, SPARE])
        parts = [x @ b[e] + (0 if bias is None else bias[e]) for e, x in enumerate(groups)]
        return torch.cat([*parts, spare.new_zeros(SPARE, b.shape[2])])

    def run(self, **options):
        options |= {"bias": self.bias, "out_dtype": torch.float32}
        return grouped_mm(self.a, self.b, self.offsets, **options).double()


@pytest.mark.parametrize("kernel", [None, "triton"][: 1 + (DEVICE == "cuda")])
@pytest.mark.parametrize("rows", [ROWS, [1, 0, 2] * 15], ids=["many rows", "few"])
@pytest.mark.parametrize(
    "formats",
    [
        *("bf16", "fp8_row", "fp8_block", "int8_row", "bf16:mxfp4", "bf16:nvfp4", "mxfp8"),
        *("bf16:int4-128z", "fp8_row:int4-128"),
    ],
)
def test_formats(formats, rows, kernel):
    case = Case(formats, rows)
    assert torch.equal(case.run(kernel=kernel), case.expected)


@pytest.mark.parametrize("kernel", [None, "triton"][: 1 + (DEVICE == "cuda")])
@pytest.mark.parametrize("rows", [[3, 0, 2100, 700], [1, 0, 2] * 15], ids=["many rows", "few"])
@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:mxfp4"])
def test_a_gate_and_a_quantised_result(formats, rows, kernel):
    case = Case(formats, rows, n=768, k=160)
    gate, up = case.expected.chunk(2, -1)
    result = case.run(kernel=kernel, activation="swiglu")
    torch.testing.assert_close(result, torch.nn.functional.silu(gate) * up, rtol=1e-5, atol=1e-5)
    for name in ("fp8_group", "mxfp8"):
        options = {"bias": case.bias, "activation": "swiglu", "out_format": name, "kernel": kernel}
        quantized = grouped_mm(case.a, case.b, case.offsets, **options)
        assert same_bits(quantized, quantize(result.float().cpu(), name))


def test_an_n_whose_rows_are_not_aligned():
    case = Case("bf16", n=131)
    assert torch.equal(case.run(), case.expected)


@pytest.mark.every_chip
@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:mxfp4", *SCALED_MMA[-2:]])
def test_every_config(formats):
    n, k = (328, 544) if CHIP.emulated else (1032, 1184)
    case = Case(formats, [*ROWS, *[5, 0, 140] * 10], n=n, k=k, with_bias=False)
    plans = own_plans(explain(grouped_mm, case.a, case.b, case.offsets).problem, "grouped")
    a = case.a.parts if isinstance(case.a, Quantized) else Operand(FORMATS["bf16"], case.a)
    b = case.b.parts if isinstance(case.b, Quantized) else Operand(FORMATS["bf16"], case.b)
    for plan in plans:
        prepare(plan, plan)
        if DEVICE == "cuda":
            out = guarded(torch.full_like(case.expected, torch.nan, dtype=torch.bfloat16))
            binding.bind(plan, True)(GemmArgs(out, a, b, offsets=case.offsets))
            assert torch.equal(out, case.expected.bfloat16()), plan


@pytest.mark.parametrize("formats", ["fp8_tensor", "fp8_row", "fp8_block", "bf16:mxfp4"])
def test_raw_scales(formats):
    case = Case(formats)
    a, scale_a = case.a.data, getattr(case.a, "scale", None)
    layout = "linear" if "mx" in formats else None
    options = {"bias": case.bias, "out_dtype": torch.float32, "scale_layout": layout}
    out = grouped_mm(a, case.b.data, case.offsets, scale_a, case.scale.mT, **options)
    assert torch.equal(out.double(), case.expected)


@pytest.mark.parametrize("n", [256, 328])
def test_swizzled_scales(n):
    case = Case("bf16", n=n)
    weight, values = operand("nvfp4", len(ROWS) * n, 416, layout="swizzled")
    data = weight.data.view(len(ROWS), n, -1)
    case.b = Quantized(data, weight.scale, "nvfp4", global_scale=2.0, layout="swizzled").mT
    expected = case.by_loop(case.values, 2 * values.view(-1, n, 416).mT, case.bias)
    assert torch.equal(case.run(), expected)


@interpreted
@pytest.mark.parametrize("k_major", [True, False])
def test_gradients_and_an_expert_with_no_rows(k_major):
    case = Case("fp16", [3, 0, 70, 1], *((40, 72) if INTERPRETED else (328, 416)))
    inputs = [case.a, case.b if k_major else guarded(case.b), case.bias]
    inputs = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    dy = integers(*case.expected.shape, seed=2)
    out = grouped_mm(inputs[0], inputs[1], case.offsets, bias=inputs[2])
    assert torch.equal(out, case.expected.half())
    ours = torch.autograd.grad(out, inputs, dy.half())
    for got, right in zip(ours, torch.autograd.grad(case.by_loop(*wide), wide, dy), strict=True):
        assert torch.equal(got.double(), right)
    assert not ours[1][1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_weights_gradient_keeps_each_group_apart(dtype):
    """There are more tiles than SMs, and NaN lies beside the groups."""
    rows = [*ROWS, *[5, 0, 140] * 10]
    a, b = (guarded(integers(sum(rows) + SPARE, n).to(dtype), n + 8) for n in (520, 328))
    a[3:303] = b[-SPARE:] = torch.nan
    offsets = torch.tensor(list(accumulate(rows)), dtype=torch.int32, device=DEVICE)
    plan = explain(grouped_mm, a.T, b, offsets)
    assert plan.kernel == ALONG_K
    prepare(plan)
    groups = zip(*(x[:-SPARE].double().split(rows) for x in (a, b)), strict=True)
    expected = torch.stack([x.T @ y for x, y in groups]).to(dtype)
    result = torch.ops.cutegemm.grouped_outer(a, b, offsets)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_gradient_through_quantised_experts():
    case = Case("bf16:mxfp4", with_bias=False)
    a, dy = case.a.requires_grad_(), integers(*case.expected.shape, seed=2)
    expected = case.by_loop(dy, case.weights, None).bfloat16()
    raw = grouped_mm(a, case.b.data, case.offsets, None, case.scale.mT, scale_layout="linear")
    for out in (grouped_mm(a, case.b, case.offsets), raw):
        assert torch.equal(torch.autograd.grad(out, a, dy.bfloat16())[0], expected)


@interpreted
def test_offsets_that_fall_or_pass_the_end_stay_inside():
    case = Case("fp16", [10, 0, 20], n=40, k=72)
    case.offsets = torch.tensor([10, -5, 10**6], dtype=torch.int32, device=DEVICE)
    out = case.run()
    assert torch.equal(out[:30], case.expected[:30])
    assert torch.equal(out[30:], case.values[30:] @ case.weights[2].T + case.bias[2])


@needs_gpu
def test_one_graph_serves_any_routing():
    case, graph = Case("bf16"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.run()
    case.rows = ROWS[::-1]
    case.offsets.copy_(torch.tensor(list(accumulate(case.rows))))
    graph.replay()
    assert torch.equal(out, case.by_loop(case.values, case.weights.mT, case.bias))


def test_refused():
    case = Case("fp8_row", [3, 4], n=32, k=64)
    a, b, offsets = case.a, case.b, case.offsets
    for message, call in {
        r"\[T, K\] and \[E, K, N\]": lambda: grouped_mm(b, b[0], offsets),
        "int32, not int64": lambda: grouped_mm(a, b, offsets.long()),
        "no leading 0": lambda: grouped_mm(a, b, offsets.repeat(2)[:3]),
        "must be 3-D": lambda: grouped_mm(a, b.data, offsets, None, case.scale[..., 0]),
        "fits when transposed": lambda: grouped_mm(a, b.data, offsets, None, case.scale),
        r"\[E=2, N=32\]": lambda: grouped_mm(a, b, offsets, bias=case.bias[0]),
        r"pass b\.T": lambda: grouped_mm(a, b.mT, offsets),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_groups_of_an_a_that_is_contiguous_along_its_rows():
    case = Case("bf16", [3, 0, 300, 4])
    case.a = case.a.T.contiguous().T
    assert torch.equal(case.run(), case.expected)
