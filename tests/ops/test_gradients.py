"""Autograd through `mm` and `linear`. Small integers keep the gradients exact."""

import pytest
import torch
from exact import DEVICE, guarded, integers, operand, operands, relative_error

import cutegemm
from cutegemm import linear, mm


def leaves(*values, dtype=None):
    return [(x.to(dtype) if dtype else x.double()).detach().requires_grad_() for x in values]


@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_mm(activation, k_major):
    a, weight, bias, dy = (integers(*s) for s in ((2, 20, 72), (48, 72), (1, 48), (2, 20, 48)))
    ours = leaves(a, weight.T if k_major else guarded(weight.T), bias, dtype=torch.bfloat16)
    wide = leaves(*ours)
    exact = wide[0] @ wide[1] + wide[2]
    exact = exact.relu() if activation else exact
    result = mm(ours[0], ours[1], bias=ours[2], activation=activation)
    assert torch.equal(result, exact.bfloat16())
    found = torch.autograd.grad(result, ours, dy.bfloat16())
    for got, right in zip(found, torch.autograd.grad(exact, wide, dy), strict=True):
        assert torch.equal(got, right.bfloat16())
    assert found[1].stride() == ours[1].stride()


def test_a_second_derivative():
    ours = leaves(integers(8, 16), integers(16, 24), dtype=torch.float32)
    wide = leaves(*ours)
    found = []
    for multiply, (a, b) in ((mm, ours), (torch.mm, wide)):
        (first,) = torch.autograd.grad(multiply(a, b).square().sum(), a, create_graph=True)
        found.append(torch.autograd.grad(first.sum(), b)[0].double())
    assert torch.equal(*found)


@pytest.mark.parametrize("format", ["fp8_block", "int8_row", "nvfp4"])
def test_through_a_frozen_quantised_weight(format):
    (x,) = leaves(integers(40, 256), dtype=torch.bfloat16)
    (weight, value) = operand(format, 136, 256)
    dy, layout = integers(40, 136, seed=1), "linear" if format == "nvfp4" else None
    for y in (
        mm(x, weight.T),
        mm(x, weight.data.T, None, weight.scale.T, scale_layout=layout),
        linear(x, weight, activations=format.replace("block", "group")),
    ):
        assert torch.equal(torch.autograd.grad(y, x, dy.bfloat16())[0], (dy @ value).bfloat16())


def test_a_gradient_that_cannot_be_had_is_never_dropped():
    a, b, _ = operands("fp8_row", 8, 64, 64)
    result = mm(a.data, b.data, a.scale.clone().requires_grad_(), b.scale)
    with pytest.raises(NotImplementedError, match="no backward for quantised data or scales"):
        result.sum().backward()
    with pytest.raises(ValueError, match="no_grad"):
        mm(a, b, bias=torch.zeros(64, device=DEVICE, requires_grad=True), out=result.detach())


def test_a_forced_plan_keeps_its_bits_under_autograd():
    a, b, expected = operands("bf16", 8, 64, 64)
    result = mm(a.requires_grad_(), b, kernel=cutegemm.explain(a, b))
    assert torch.equal(result.mul_(2), 2 * expected.bfloat16())  # and may be changed in place


@pytest.mark.parametrize("rows", [256, 203])
def test_fp8_training_runs_all_three_products_in_fp8(rows):
    torch.manual_seed(0)
    *values, dy = (
        torch.randn(s, device=DEVICE) for s in ((rows, 384), (256, 384), 256, (rows, 256))
    )
    (x, weight, bias), dy = leaves(*values, dtype=torch.bfloat16), dy.bfloat16()
    y = linear(x, weight, bias, fp8_training=True)
    dx, dw, dbias = torch.autograd.grad(y, [x, weight, bias], dy)

    def rounded(x, format="fp8_group"):
        return cutegemm.quantize(x, format).dequantize(torch.float64)

    blocks = rounded(weight, "fp8_block")
    for got, in_fp8, exact in (
        (y, rounded(x) @ blocks.T + bias, x.double() @ weight.double().T + bias),
        (dx, rounded(dy) @ blocks, dy.double() @ weight.double()),
        (dw, rounded(dy.T) @ rounded(x.T).T, dy.double().T @ x.double()),
    ):
        assert relative_error(got.detach(), in_fp8.detach()) < 3e-3
        assert 0.01 < relative_error(got.detach(), exact.detach()) < 0.05
    assert relative_error(dbias, dy.double().sum(0)) < 3e-3
