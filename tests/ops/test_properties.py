"""Drawn shapes, strides, offsets and splits of K give the exact result on every back end.

Each set of options is a kernel to build, so those come in two presets, each on one tile.
"""

from dataclasses import replace

import pytest
import torch
from chips import CHIP
from exact import DEVICE, check, explain, guarded, integers, operands

from cutegemm import Quantized
from cutegemm.dispatch import choice
from cutegemm.dispatch.registry import KERNELS, matching

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

FORMATS = ["bf16", "fp16", "int8_row", "fp8_row", "fp8_block", "mxfp8"]
FORMATS += ["bf16:nvfp4", "bf16:fp8_block"]
FOLDERS = ["sm90", "sm80", "sm120"] if CHIP.folder == "sm90" else [CHIP.folder]


def moved(x, draw, grain):
    """`[rows, K]` in a wider buffer, from further in. `grain` is in bytes."""
    data = x.data if isinstance(x, Quantized) else x
    pad, offset = (draw(st.integers(0, 3)) * max(grain // data.itemsize, 1) for _ in range(2))
    data = guarded(data, data.shape[1] + pad, offset)
    return Quantized.wrap(x.parts._replace(data=data)) if isinstance(x, Quantized) else data


def one_case(draw, formats, folder, is_fancy):
    is_free, is_micro = folder == "triton", "mx" in formats or "fp4" in formats
    steps = (1, 1, 32 if is_micro else 1) if is_free else (1, 8, 32)
    most = 300, 400, 1600
    m, n, k = (
        step * draw(st.integers(1, top // step)) for step, top in zip(steps, most, strict=True)
    )
    m = draw(st.sampled_from([m, m % 8 + 1]))
    layout = "swizzled" if is_fancy and is_micro else "linear"
    a, b, expected = operands(formats, m, n, k, layout=layout)
    a, b = moved(a, draw, 1 if is_free else 16), moved(b.T, draw, 1 if is_free else 16).T
    options = {"out_dtype": torch.bfloat16}
    if is_fancy:
        bias = integers(n, top=50).float()
        options = {"out_dtype": torch.float32, "bias": bias, "activation": "relu"}
        expected = (expected + bias).relu()
        b = guarded(b) if isinstance(b, torch.Tensor) else b

    problem = explain(a, b, **options).problem
    names = [x for x in matching(folder, "gemm") if not KERNELS[x].refusal(problem, CHIP.gpu)]
    hypothesis.assume(names)
    name = names[-is_fancy] if not is_free and names[-1] != "sm90.gemv" else names[-1]
    tile = replace(KERNELS[name].candidates(problem, CHIP.gpu)[0], split_k=1)
    plans = [
        x for x in choice.plans(problem, CHIP.gpu, name) if replace(x.config, split_k=1) == tile
    ]
    plan, pitch = draw(st.sampled_from(plans)), n + steps[1] * draw(st.integers(0, 2))
    check(expected, a, b, pitch=pitch, kernel=plan, runs=name, **options)


@pytest.mark.parametrize("is_fancy", [False, True], ids=["plain", "with options"])
@pytest.mark.parametrize("folder", dict.fromkeys([*FOLDERS, "triton"]))
@pytest.mark.parametrize("formats", FORMATS)
def test_mm_is_exact(formats, folder, is_fancy, pytestconfig):
    examples = pytestconfig.getoption("examples")
    if folder == "triton" and DEVICE == "cuda":  # which compiles anew for most strides
        examples = -(-examples // 5)

    @hypothesis.seed(f"{formats} {folder} {is_fancy}")
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        one_case(data.draw, formats, folder, is_fancy)
        passed.append(data)

    passed = []
    run()
    assert len(passed) >= examples
