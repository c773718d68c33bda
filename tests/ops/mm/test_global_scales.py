"""A global scale for each range of rows, and for each matrix of a stack."""

import pytest
import torch
from exact import DEVICE, check, forced, integers, on_each_backend, operand, run, stacked

import cutegemm
from cutegemm import Quantized


def with_ranges(x, value, *shape):
    """The same data under global scales of this shape, and its value."""
    scales = 2 ** integers(*shape, top=2).float()
    by_row = scales.view(*value.shape[:-2], -1, 1)
    by_row = by_row.repeat_interleave(value.shape[-2] // by_row.shape[-2], -2)
    return Quantized(x.data, x.scale, x.format, global_scale=scales), value * by_row


def experts(format, count, n, k, *shape):
    weights, values = zip(*(operand(format, n, k, seed=i) for i in range(count)), strict=True)
    return with_ranges(stacked(weights, count), torch.stack(values), *shape)


@pytest.mark.parametrize("m", [3, 200])
@on_each_backend("bf16:nvfp4", "nvfp4", "fp8_row:fp8_tensor")
def test_ranges_of_rows(formats, backend, m):
    left, _, right = formats.partition(":")
    a, a_value = operand(left, m, 256)
    a, a_value = with_ranges(a, a_value, m, 1) if left == "nvfp4" else (a, a_value)
    weight, value = with_ranges(*operand(right or left, 384, 256, seed=7), 6, 1)
    check(a_value @ value.T, a, weight.T, **forced(backend))
    check(a_value @ value[64:256].T, a, weight[64:256].T, **forced(backend))


@pytest.mark.parametrize("m", [3, 200])
@on_each_backend("bf16:nvfp4")
def test_a_gate_and_a_batch(formats, backend, m):
    (a, a_value), (weights, values) = (
        operand("bf16", m, 256),
        experts("nvfp4", 3, 256, 256, 3, 2, 1),
    )
    check(a_value @ values.mT, a, weights.mT, **forced(backend))
    gate, up = (a_value @ values[1].T).chunk(2, 1)
    result = run(a, weights[1].T, activation="swiglu", **forced(backend))
    torch.testing.assert_close(result, (torch.nn.functional.silu(gate) * up).bfloat16())


@pytest.mark.parametrize("shape", [(4,), (4, 2, 1)], ids=["by expert", "by half"])
@pytest.mark.parametrize("tokens", [1, 150])
def test_experts(tokens, shape):
    x, value = operand("bf16", tokens, 256)
    (gate_up, first), (down, second) = (
        experts("nvfp4", 4, 256, 256, *shape),
        experts("nvfp4", 4, 256, 128, 4),
    )
    ids = (torch.arange(tokens, device=DEVICE) * 4 // tokens + 1).clamp(max=3)
    offsets = (ids[None] <= torch.arange(4, device=DEVICE)[:, None]).sum(1).int()
    hidden = torch.einsum("tk,tnk->tn", value, first[ids])
    result = cutegemm.grouped_mm(x, gate_up.mT, offsets, out_dtype=torch.float32)
    assert torch.equal(result, hidden.float())
    gated = (torch.nn.functional.silu(hidden[:, :128]) * hidden[:, 128:]).bfloat16().double()
    expected = torch.einsum("tk,tnk->tn", gated, second[ids])
    result = cutegemm.moe(x, gate_up, down, ids[:, None], x.new_ones(tokens, 1))
    assert (result - expected).norm() < 5e-3 * expected.norm()


def test_a_layer_holds_joins_and_stores_them():
    parts = [cutegemm.quantize(integers(128, 64).float() * x, "nvfp4") for x in (1, 3, 700)]
    weights = [cutegemm.nn.Linear.from_weight(x).weight for x in parts]
    layer, other = cutegemm.nn.Linear(64, 384, False, DEVICE, format="nvfp4"), torch.cat(weights)
    layer.load_state_dict(cutegemm.nn.Linear.from_weight(other).state_dict())
    assert layer.operand.T.global_scale.shape == (1, 384)
    assert torch.equal(layer.weight.dequantize(), torch.cat([x.dequantize() for x in parts]))
    with pytest.raises(ValueError, match="equal ranges of 128 rows"):
        Quantized(parts[0].data, parts[0].scale, "nvfp4", global_scale=torch.ones(3, 1))
