"""`causal_conv1d` against torch's conv1d, and the gated delta rule against its formula."""

import pytest
import torch
from exact import DEVICE, integers, relative_error
from sequence_cases import by_formula, by_torch, convolution_inputs, delta_inputs, with_gradients

from cutegemm import causal_conv1d, gated_delta_chunk_output


@pytest.mark.parametrize("last", [False, True], ids=["channel first", "channel last"])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [*((n, torch.float32) for n in range(2, 9)), (4, torch.bfloat16), (3, torch.float16)],
)
def test_convolution_and_its_gradients_are_exact(width, dtype, last):
    inputs = convolution_inputs(width, dtype, last)
    outer = integers(*inputs[0].shape, seed=3)
    ours = with_gradients(causal_conv1d, inputs, outer)
    expected = with_gradients(by_torch, [x.double() for x in inputs], outer)
    for got, wanted in zip(ours, expected, strict=True):
        assert torch.equal(got, wanted.to(dtype))
    assert ours[0].stride() == inputs[0].stride()


@pytest.mark.parametrize("shape", [(3, 70, 1), (1, 5, 37)])
def test_silu_on_short_sequences_with_no_bias(shape):
    inputs = [x / 4 for x in convolution_inputs(4, torch.float32, False, shape)[:2]]
    outer = torch.ones((), device=DEVICE).expand(shape)  # as `sum` gives
    ours = with_gradients(lambda *x: causal_conv1d(*x, activation="silu"), inputs, outer)
    expected = with_gradients(
        lambda *x: torch.nn.functional.silu(by_torch(*x, None)), [x.double() for x in inputs], outer
    )
    for got, wanted in zip(ours, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-5, atol=1e-5)


def test_the_convolution_has_a_second_derivative():
    inputs = [x / 4 for x in convolution_inputs(4, torch.float32, False, (2, 5, 37))]

    def second(function, inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        (dx,) = torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), inputs)

    ours = second(lambda *x: causal_conv1d(*x, activation="silu"), inputs)
    expected = second(
        lambda *x: torch.nn.functional.silu(by_torch(*x)), [x.double() for x in inputs]
    )
    for got, wanted in zip(ours, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-4, atol=1e-4)


def test_an_empty_sequence():
    x, weight, bias = convolution_inputs(4, torch.float32, False, (2, 8, 1))
    assert causal_conv1d(x[..., :0], weight, bias).shape == (2, 8, 0)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)]
)
@pytest.mark.parametrize(
    ("length", "keys", "values", "decay"),
    [(128, 128, 128, 0.1), (150, 40, 200, 0.1), (70, 256, 8, 30)],
    ids=["whole", "ragged", "a decay that would overflow unmasked"],
)
def test_gated_delta(dtype, error, length, keys, values, decay):
    inputs = delta_inputs(dtype, length, keys, values, decay)
    for scale in (None, 2):
        result = gated_delta_chunk_output(*inputs, scale=scale)
        expected = by_formula(*inputs, scale or keys**-0.5)
        assert result.dtype == dtype
        assert relative_error(result.cpu(), expected) < error


def test_refused():
    x, weight, bias = convolution_inputs(4, torch.float32, False, (2, 8, 5))
    q, k, v, h, g = delta_inputs(torch.float32, 70, 16, 32)
    for message, call in {
        r"must be \[B, D, S\]": lambda: causal_conv1d(x[0], weight),
        r"\[D=8, W\]": lambda: causal_conv1d(x, weight.T),
        r"squeeze\(1\)": lambda: causal_conv1d(x, weight[:, None]),
        "not 2 to 8": lambda: causal_conv1d(x, weight[:, :1]),
        r"bias has shape \[7\]": lambda: causal_conv1d(x, weight, bias[1:]),
        "'silu'": lambda: causal_conv1d(x, weight, activation="relu"),
        "weight is on meta": lambda: causal_conv1d(x, weight.to("meta")),
        "chunks=2": lambda: gated_delta_chunk_output(q, k, v, h[:, :1], g),
        "share one dtype": lambda: gated_delta_chunk_output(q, k.half(), v, h, g),
        "Python number": lambda: gated_delta_chunk_output(q, k, v, h, g, scale=g),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    with pytest.raises(NotImplementedError, match="no backward"):
        gated_delta_chunk_output(q.requires_grad_(), k, v, h, g).sum().backward()
