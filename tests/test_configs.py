"""Every config that dispatch can choose on Hopper gives the exact result."""

import pytest
import torch
from exact import ON_HOPPER, check, integers, operands

import cutegemm
from cutegemm.dispatch import choice, record

FORMATS = ["bf16", "fp8_row", "fp8_block", "int8_row", "bf16:nvfp4", "bf16:mxfp4"]
FORMATS += ["bf16:fp8_block", "fp16:mxfp4"]
SHAPES = {
    "more tiles than SMs": (1093, 9224, 1184),
    "split K": (77, 328, 4384),
    "one step": (300, 520, 32),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("formats", FORMATS)
def test_every_config(formats, shape):
    a, b, expected = operands(formats, *SHAPES[shape])
    default = cutegemm.explain(a, b, out_dtype=torch.bfloat16, gpu=None if ON_HOPPER else "H100")
    plans = choice.plans(default.problem, default.gpu, "sm90")
    assert len(plans) > 2
    for plan in plans if ON_HOPPER else plans[:1]:  # the CPU would repeat the same sum
        check(expected, a, b, out_dtype=torch.bfloat16, kernel=plan)
    for plan in plans:
        record.note(plan.problem, plan)


@pytest.mark.parametrize("formats", ["fp8_row", "bf16:nvfp4"])
def test_bias_is_added_once_when_k_is_split(formats):
    a, b, product = operands(formats, 9, 328, 8192)
    bias = integers(328, top=50).float()
    options = {"bias": bias, "out_dtype": torch.float32}
    assert cutegemm.explain(a, b, gpu="H100", **options).config.split_k > 1
    check(product + bias, a, b, **options)
