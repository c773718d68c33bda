"""`rms_norm`, and `linear` with a norm."""

import re

import pytest
import torch
from attention_cases import on_each_backend
from chips import CHIP
from exact import DEVICE, guarded, plan_of, relative_error, same_bits
from torch.nn.functional import rms_norm as by_torch

import cutegemm
from cutegemm.core.norm import PostNorm
from cutegemm.formats.descriptors import RAW, find_format
from cutegemm.formats.quantized import as_quantized
from cutegemm.ops.norm import POST_NORM_AND_RMS_NORM, Normalize

pytestmark = [pytest.mark.interpreted, pytest.mark.every_chip]


def inputs(*shape, dtype=torch.float16, gain_dtype=None):
    torch.manual_seed(0)
    x = torch.randn(shape) * 2.0 ** torch.randint(-6, 6, (*shape[:-1], 1))
    return guarded(x.to(dtype)), guarded(torch.randn(shape[-1]).to(gain_dtype or dtype))


def rms_norm(x, gain, *arguments, kernel=None, **options):
    plan = cutegemm.explain(cutegemm.rms_norm, x, gain, gpu=CHIP.gpu, kernel=kernel, **options)
    is_cute = x.shape[-1] % 16 == 0 and x.shape[-1] <= 16384 and not kernel
    assert plan.kernel == f"{CHIP.folder if is_cute else 'triton_fallback'}.rms_norm"
    return cutegemm.rms_norm(x, gain, *arguments, kernel=kernel, **options)


@pytest.mark.parametrize("k", [1, 50, 576, 2880, 16384, 16400])
@on_each_backend
def test_it_is_torchs_norm_in_fp32(k, kernel):
    x, gain = inputs(2, 3, k)
    expected = by_torch(x.double(), [k], gain.double(), 1e-5)
    torch.testing.assert_close(rms_norm(x, gain, 1e-5, kernel=kernel), expected.half())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@on_each_backend
def test_an_offset_and_a_residual(dtype, kernel):
    x, gain = inputs(5, 1152, dtype=dtype, gain_dtype=torch.float32)
    result = rms_norm(x, gain, 0.5, offset=1.0, residual=x.flip(0), kernel=kernel)
    expected = by_torch(x.double(), [1152], gain.double() + 1, 0.5) + x.flip(0)
    torch.testing.assert_close(result, expected.to(dtype))


def test_strided_and_empty_inputs():
    x, gain = inputs(64, 128)
    assert torch.equal(cutegemm.rms_norm(x.T, gain[::2]), rms_norm(x.T.contiguous(), gain[::2] + 0))
    assert cutegemm.rms_norm(x[:0], gain).shape == (0, 128)


@pytest.mark.parametrize("format", ["fp8_group", "fp8_row", "int8_row", "mxfp8", "nvfp4"])
@on_each_backend
def test_a_quantised_result_is_that_of_quantize(format, kernel):
    x, gain = inputs(2, 5, 2880)
    x[0, 0] = 0
    result = rms_norm(x, gain, out_format=format, kernel=kernel)
    expected = cutegemm.quantize(rms_norm(x, gain, kernel=kernel), format)
    assert same_bits(result, expected)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("format", ["fp16", "fp8_block", "fp8_tensor", "mxfp8", "int4_group"])
def test_linear_with_a_norm(format, rows):
    (x, gain), (weight, _) = inputs(rows, 256), inputs(384, 256)
    weight = weight if format == "fp16" else cutegemm.quantize(weight, format)
    before, options = x.clone(), {"bias": gain.repeat(2)[:384], "activation": "relu"}
    result = cutegemm.linear(x, weight, norm=(gain, 1e-5), **options)
    expected = cutegemm.linear(cutegemm.rms_norm(x, gain, 1e-5), weight, **options)
    assert result.dtype == torch.float16
    assert relative_error(result, expected) < 1e-3
    assert torch.equal(x, before)


def test_one_kernel_normalises_and_quantises():
    x, gain = (y.to("meta") for y in inputs(64, 256))
    weight = cutegemm.quantize(x.repeat(2, 1), "fp8_block")
    plan = cutegemm.explain(cutegemm.linear, x, weight, norm=(gain, 1e-5), gpu="H100")
    (norm,) = plan.preceded_by
    assert re.fullmatch(r"sm\d+\.rms_norm", norm.kernel)
    assert norm.fused.format == "fp8_group"


@pytest.mark.parametrize("options", [{}, {"eps": 0.25}, {"elementwise_affine": False}])
def test_a_module_as_the_norm_and_its_gradients(options):
    (x, gain), (weight, _) = inputs(7, 64, dtype=torch.float32), inputs(32, 64, dtype=torch.float32)
    norm, x = torch.nn.RMSNorm(64, device=DEVICE, **options), x.clone().requires_grad_()
    for parameter in norm.parameters():
        parameter.data.copy_(gain)
    results = cutegemm.linear(x, weight, norm=norm), norm(x) @ weight.T
    ours, theirs = ([y, *torch.autograd.grad(y.sum(), [x, *norm.parameters()])] for y in results)
    assert all(relative_error(*pair) < 1e-5 for pair in zip(ours, theirs, strict=True))


def test_errors_name_the_fix():
    x, gain = inputs(4, 64)
    for message, arguments, options in [
        (r"must be \[K=64\]", (x, gain[:32]), {}),
        ("Python number", (x, gain, torch.tensor(1e-6)), {}),
        ("must be like x", (x, gain), {"residual": x[:1]}),
        ("Name a scaled format", (x, gain), {"out_format": "bf16"}),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cutegemm.rms_norm(*arguments, **options)
    with pytest.raises(TypeError, match=r"\(gain, eps\)"):
        cutegemm.linear(x, x, norm=torch.nn.LayerNorm(64))


@pytest.mark.parametrize("format", [None, "fp8_group", "fp8_row"])
@on_each_backend
def test_a_post_norm_and_the_next_norm_are_the_two_calls(format, kernel):
    branch, gain = inputs(2, 5, 2880)
    residual, x = branch.flip(1), guarded(torch.zeros_like(branch))
    first = PostNorm(branch, residual, gain.flip(0), 0.25, 1.0)
    call = Normalize(
        x,
        gain,
        1e-6,
        format=find_format(format) if format else RAW,
        kernel=kernel,
        post_norm=(first,),
    )
    plan = plan_of(POST_NORM_AND_RMS_NORM, call)
    has_conversion = format is None or CHIP.gpu.has_fp8  # which Ampere lacks
    assert plan.fused.post_norm == (kernel is None and has_conversion)
    result = POST_NORM_AND_RMS_NORM.run(call)
    expected = rms_norm(branch, first.gain, 0.25, offset=1.0, residual=residual, kernel=kernel)
    assert torch.equal(x, expected)
    expected = rms_norm(x, gain, out_format=format, kernel=kernel)
    assert same_bits(as_quantized(result), expected) if format else result.data.equal(expected)
