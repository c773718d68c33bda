"""Autograd through `mm` and `linear`. Small integers keep the gradients exact."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from exact import DEVICE, guarded, integers, needs_gpu, operand, operands, relative_error

import cutegemm
from cutegemm import linear, mm
from cutegemm.stages import activation_stage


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
        (dw, rounded(dy.T) @ rounded(x.T, "fp8_block").T, dy.double().T @ x.double()),
    ):
        assert relative_error(got.detach(), in_fp8.detach()) < 3e-3
        assert 0.01 < relative_error(got.detach(), exact.detach()) < 0.05
    assert relative_error(dbias, dy.double().sum(0)) < 3e-3


@pytest.mark.parametrize("activation", [None, "swiglu", "geglu", "swiglu_oai", "gelu_tanh"])
def test_a_batch_with_an_activation_and_a_residual(activation):
    n = 24 if activation in (None, "gelu_tanh") else 12
    shapes = (2, 1, 5, 16), (3, 16, 24), (24,), (2, 3, 5, n), (2, 3, 5, n)
    *ours, dy = leaves(
        *(integers(*s, seed=i) / 2 for i, s in enumerate(shapes)), dtype=torch.float32
    )
    a, b, bias, residual = wide = leaves(*ours)
    exact = a @ b + bias
    exact = (activation_stage(activation).reference(exact) if activation else exact) + residual
    result = mm(*ours[:2], bias=ours[2], activation=activation, residual=ours[3])
    found = result, *torch.autograd.grad(result, ours, dy)
    expected = exact, *torch.autograd.grad(exact, wide, dy.double())
    torch.testing.assert_close([x.double() for x in found], list(expected), rtol=1e-4, atol=1e-4)


def test_a_residual_beside_quantised_activations():
    x, residual = leaves(integers(4, 256), integers(4, 64), dtype=torch.bfloat16)
    weight, dy = operand("fp8_block", 64, 256)[0], integers(4, 64, seed=1).bfloat16()
    y = linear(x, weight, activations="fp8_group", residual=residual)
    assert torch.equal(torch.autograd.grad(y, residual, dy)[0], dy)
    with pytest.raises(ValueError, match="out_format cannot be used with gradients"):
        linear(x, weight, activations="fp8_group", out_format="mxfp8")


def exact_in_fp8(rows=128):
    """An input, a weight, a gradient of their product, and the weight's gradient."""
    x, weight = leaves(448 * integers(rows, 128, top=1), integers(64, 128), dtype=torch.float32)
    dy = 448 * integers(rows, 64, top=1, seed=1).float()
    return x, weight, dy, dy.T @ x.detach()


def test_fp8_training_hands_its_weight_gradient_to_autograd():
    x, weight, dy, expected = exact_in_fp8()
    for _ in range(2):
        linear(x, weight, fp8_training=True).backward(dy)
    (returned,) = torch.autograd.grad(linear(x, weight, fp8_training=True), weight, dy)
    linear(x, weight, fp8_training=True).backward(dy, inputs=[x])
    assert torch.equal(returned, expected)
    assert torch.equal(weight.grad, 2 * expected)
    accumulate, seen = torch.autograd.graph.get_gradient_edge(weight).node, []
    accumulate.register_prehook(lambda gradients: (2 * gradients[0],))
    linear(x, weight, fp8_training=True).backward(dy)
    assert torch.equal(weight.grad, 4 * expected)
    weight.register_hook(seen.append)
    linear(x, weight, fp8_training=True).backward(dy)
    assert torch.equal(seen[0], expected)


def test_fp8_training_in_two_threads_loses_no_gradient():
    x, weight, dy, expected = exact_in_fp8()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: linear(x, weight, fp8_training=True).backward(dy), range(16)))
    assert torch.equal(weight.grad, 16 * expected)


@needs_gpu
def test_fp8_training_on_a_side_stream_is_done_when_backward_returns():
    x, weight, dy, expected = exact_in_fp8()
    weight.grad, side = torch.zeros_like(weight), torch.cuda.Stream()
    on_main = weight.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = linear(x, weight, fp8_training=True)
        y.register_hook(lambda _: torch.cuda._sleep(10**8))
    torch.cuda.current_stream().wait_stream(side)
    torch.autograd.backward([y, on_main], [dy, None])
    assert torch.equal(weight.grad, expected + 1)


@pytest.mark.parametrize("value", ["anything", "False", 2])
def test_fp8_training_is_true_or_false(value):
    x, weight, *_ = exact_in_fp8()
    layers = torch.nn.Sequential(torch.nn.Linear(128, 128))
    for call in (
        lambda: linear(x, weight, fp8_training=value),
        lambda: cutegemm.nn.Linear(128, 64, fp8_training=value),
        lambda: cutegemm.quantize_model(layers, fp8_training=value),
    ):
        with pytest.raises(ValueError, match=r"fp8_training=.* is not one of"):
            call()
