"""Drawn shapes, strides, offsets and splits of K give the exact result on every back end.

Each set of options is a kernel to build, so those come in two presets, each on one tile.
"""

from dataclasses import replace

import pytest
import torch
from chips import CHIP
from drawn import for_drawn_cases, sizes
from exact import DEVICE, batches, check, explain, guarded, integers, operands, run, same_bits
from hypothesis import assume
from hypothesis import strategies as st

from cutegemm import Quantized, quantize
from cutegemm.dispatch import choice
from cutegemm.dispatch.registry import KERNELS, matching
from cutegemm.formats.quantized import as_quantized

FORMATS = ["bf16", "fp16", "int8_row", "fp8_row", "fp8_block", "mxfp8"]
FORMATS += ["bf16:nvfp4", "bf16:fp8_block", "bf16:int4-128", "fp16:int4-32z"]
FORMATS += ["fp8_row:int4-128z", "fp8_row:mxfp4"]
FOLDERS = ["sm90", "sm80", "sm120"] if CHIP.folder == "sm90" else [CHIP.folder]


def moved(x, draw, grain):
    """`[rows, K]` in a wider buffer, from further in. `grain` is in bytes."""
    data = x.data if isinstance(x, Quantized) else x
    pad, offset = (draw(st.integers(0, 3)) * max(grain // data.itemsize, 1) for _ in range(2))
    data = guarded(data, data.shape[1] + pad, offset)
    return as_quantized(x.parts._replace(data=data)) if isinstance(x, Quantized) else data


def drawn_plan(draw, a, b, folder, index, **options):
    """One tile of one of the back end's kernels, with any split of K."""
    problem = explain(a, b, **options).problem
    names = [x for x in matching(folder, "gemm") if not KERNELS[x].refusal(problem, CHIP.gpu)]
    assume(names)
    name = names[-1 if names[-1].endswith("gemv") else index]
    tile = replace(KERNELS[name].candidates(problem, CHIP.gpu)[0], split_k=1)
    plans = choice.plans(problem, CHIP.gpu, name)
    plan = draw(st.sampled_from([x for x in plans if replace(x.config, split_k=1) == tile]))
    return {"kernel": plan, "runs": name}


on_each_back_end = pytest.mark.parametrize("folder", dict.fromkeys([*FOLDERS, "triton"]))


@pytest.mark.parametrize("is_fancy", [False, True], ids=["plain", "with options"])
@on_each_back_end
@pytest.mark.parametrize("formats", FORMATS)
def test_mm_is_exact(formats, folder, is_fancy, request):
    is_free, is_micro = folder == "triton", "mx" in formats or "fp4" in formats
    steps = (1, 1, 32 if is_micro else 2 if "int4" in formats else 1) if is_free else (1, 8, 32)

    def one_case(draw):
        m, n, k = sizes(draw, steps, (300, 400, 1600))
        m = draw(st.sampled_from([m, m % 8 + 1]))
        layout = "swizzled" if is_fancy and is_micro and "row" not in formats else "linear"
        a, b, expected = operands(formats, m, n, k, layout=layout)
        a, b = moved(a, draw, 1 if is_free else 16), moved(b.T, draw, 1 if is_free else 16).T
        options = {"out_dtype": torch.bfloat16}
        if is_fancy:
            bias = integers(n, top=50).float()
            options = {"out_dtype": torch.float32, "bias": bias, "activation": "relu"}
            expected = (expected + bias).relu()
            b = guarded(b) if isinstance(b, torch.Tensor) else b
        plan, pitch = drawn_plan(draw, a, b, folder, -is_fancy, **options), draw(st.integers(0, 2))
        check(expected, a, b, pitch=n + steps[1] * pitch, **plan, **options)

    for_drawn_cases(request, one_case, is_free)


@on_each_back_end
@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:int4-128z"])
def test_a_batch_with_a_gate_and_a_residual(formats, folder, request):
    def one_case(draw):
        steps = 1, 1, 256 if formats == "fp8_block" else 16, 32
        count, m, n, k = sizes(draw, steps, (4, 200, 768, 800))
        a, b, product = batches(formats, [draw(st.sampled_from([1, count]))], [count], m, n, k)
        bias, residual = integers(n, top=9).float(), integers(count, m, n // 2, top=9).bfloat16()
        gate, up = (product + bias).chunk(2, -1)
        options = {"bias": bias, "activation": "swiglu", "residual": guarded(residual)}
        plan = drawn_plan(draw, a, b, folder, 0, out_dtype=torch.float32, **options)
        check(torch.nn.functional.silu(gate) * up + residual, a, b, rtol=1e-4, **plan, **options)

    for_drawn_cases(request, one_case, folder == "triton")


@on_each_back_end
@pytest.mark.parametrize(("formats", "out_format"), [("bf16", "mxfp8"), ("fp8_row", "fp8_group")])
def test_a_quantised_result_has_the_bits_of_quantize(formats, out_format, folder, request):
    def one_case(draw):
        a, b, product = operands(formats, *sizes(draw, (1, 128, 32), (300, 640, 800)))
        plan = drawn_plan(draw, a, b, folder, 0, out_format=out_format)
        expected = quantize(product.float().cpu(), out_format)
        assert same_bits(run(a, b, out_format=out_format, **plan), expected)

    for_drawn_cases(request, one_case, folder == "triton")


@pytest.mark.skipif(CHIP.folder != "sm90", reason="needs a Hopper GPU")
@pytest.mark.parametrize("formats", ["bf16", "fp8_row", "fp8_block"])
def test_stream_k_is_exact(formats, request):
    def one_case(draw):
        most = (2300, 2900, 6400) if DEVICE == "cuda" else (300, 400, 1600)
        a, b, expected = operands(formats, *sizes(draw, (1, 8, 32), most))
        plans = choice.plans(explain(a, b, out_dtype=torch.bfloat16).problem, CHIP.gpu, "sm90")
        plan = draw(st.sampled_from([x for x in plans if x.config.stream_k]))
        check(expected, a, b, out_dtype=torch.bfloat16, kernel=plan)

    for_drawn_cases(request, one_case)
