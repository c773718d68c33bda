"""`linear`: which format the activations get, and what comes out."""

import pytest
import torch
from exact import DEVICE, explain, prepare, relative_error

import cutegemm
from cutegemm import linear, quantize
from cutegemm.core.gpu import CPU, NAMED


def layer(format, *rows, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(s, device=DEVICE).to(dtype) for s in ((*rows, 256), (64, 256), 64)
    )
    return x, quantize(weight, format, **options) if format else weight, bias


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        # On an A100, an RTX 4090, an H100, a B200, an MI300X and the CPU.
        ("fp8_block", [None, *["fp8_group"] * 4, None]),
        ("fp8_group", [None, *["fp8_group"] * 4, None]),
        ("fp8_row", [None, *["fp8_row"] * 4, None]),
        ("fp8_tensor", [None, *["fp8_row"] * 4, None]),
        ("mxfp8", [None, None, None, "mxfp8", None, None]),
        *((name, [None] * 6) for name in ("int8_row", "mxfp4", "nvfp4", None)),
    ],
)
def test_auto(format, expected):
    x, weight, _ = layer(format, 1)
    gpus = [*(NAMED[name] for name in ("A100", "RTX4090", "H100", "B200", "MI300X")), CPU]
    plans = [cutegemm.explain(linear, x, weight, gpu=gpu) for gpu in gpus]
    assert [plan.problem.a.format for plan in plans] == [name or "bf16" for name in expected]


@pytest.mark.parametrize(
    ("format", "activations", "options"),
    [
        ("fp8_block", "fp8_group", {}),
        ("fp8_block", "fp8_group", {"group_size": 64}),
        ("int8_row", "int8_row", {}),
        ("nvfp4", "nvfp4", {}),
        ("nvfp4", None, {}),
        (None, None, {}),
    ],
)
@pytest.mark.parametrize("rows", [(), (2, 3)])
def test_it_is_quantize_then_mm(format, activations, options, rows):
    x, weight, bias = layer(format, *rows, dtype=torch.float16, **options)
    a = quantize(x.view(-1, 256), activations, **options) if activations else x.view(-1, 256)
    same = {"bias": bias, "activation": "relu", "out_dtype": torch.float16}
    prepare(explain(a, weight.T, **same))
    result = linear(x, weight, bias, activations=activations, activation="relu")
    assert (result.shape, result.dtype) == ((*rows, 64), torch.float16)
    assert torch.equal(result.view(-1, 64), cutegemm.mm(a, weight.T, **same))
    exact = (x.float() @ (weight.dequantize() if format else weight.float()).T + bias).relu()
    assert relative_error(result, exact) < (0.15 if activations == "nvfp4" else 0.04)


def test_a_chain_of_layers_sees_each_result():
    """On Hopper, each kernel starts before the one that writes its input has ended."""
    x = 448 * torch.randint(-1, 2, (300, 2048), device=DEVICE).bfloat16()
    weight = quantize(448 * torch.eye(2048, device=DEVICE).roll(1, 0), "fp8_block")
    weight.scale.div_(448)
    prepare(explain(quantize(x, "fp8_group"), weight.T))
    y, layers = x, 30 if DEVICE == "cuda" else 2
    for _ in range(layers):
        y = linear(y, weight, activations="fp8_group")
    assert torch.equal(y, x.roll(layers, 1))


def test_out_is_written_and_a_gradient_is_never_dropped():
    x, weight, _ = layer("fp8_block", 4)
    prepare(explain(quantize(x, "fp8_group"), weight.T))
    out = torch.empty(4, 64, dtype=torch.bfloat16, device=DEVICE)
    assert linear(x, weight, activations="fp8_group", out=out) is out
    result = linear(x.requires_grad_(), weight, activations="fp8_group")
    assert torch.equal(result, out)
    assert result.grad_fn is not None
    with pytest.raises(ValueError, match="no_grad"):
        linear(x, weight, activations="fp8_group", out=out)


def test_refused():
    x, weight, _ = layer("fp8_block", 4)
    with pytest.raises(ValueError, match=r"\[N, K\]"):
        linear(x, weight.T)
    with pytest.raises(ValueError, match="does not pair with a weight that is fp8_block"):
        linear(x, weight, activations="int8_row")
    with pytest.raises(ValueError, match="Unknown format 'fp4'"):
        linear(x, weight, activations="fp4")
    with pytest.raises(TypeError, match="weight must be"):
        linear(x, None)
