"""An INT4 weight, with and without activation ordering, wherever other formats work."""

import pickle
from io import BytesIO

import pytest
import torch
from exact import DEVICE, integers, operand, relative_error, stacked

import cutegemm
from cutegemm import Quantized, grouped_mm, linear, lora_linear, mm, quantize
from cutegemm.nn import Linear

N, K = 136, 384
ORDER = torch.randperm(K, generator=torch.Generator().manual_seed(0)).int().to(DEVICE)


def with_order(weight, value):
    options = {"zero_point": weight.zero_point, "group_size": weight.group_size, "order": ORDER}
    return Quantized(weight.data, weight.scale, "int4_group", **options), value[
        ..., ORDER.argsort()
    ]


@pytest.fixture(params=["int4-128z", "int4-K", "int4-Kz", "ordered"])
def case(request):
    """A weight, its values, and activations."""
    is_ordered = request.param == "ordered"
    found = operand("int4-128z" if is_ordered else request.param, N, K)
    return *(with_order(*found) if is_ordered else found), integers(21, K).bfloat16()


def test_values_slices_and_pickles(case):
    weight, value, _ = case
    assert torch.equal(weight.dequantize(torch.float64), value)
    assert torch.equal(weight.T[:, 5:70].dequantize(torch.float64), value.T[:, 5:70])
    assert torch.equal(weight.shard(0, 1, 2).dequantize(torch.float64), value[N // 2 :])
    assert torch.equal(
        pickle.loads(pickle.dumps(weight.to("cpu"))).dequantize(), value.float().cpu()
    )
    if weight.order is None:
        assert torch.equal(weight.shard(1, 1, 3).dequantize(torch.float64), value[:, 128:256])
    else:
        with pytest.raises(ValueError, match="Slice or shard it along N"):
            weight[:, :128]


@pytest.mark.parametrize("compiles", [False, True])
def test_products_and_their_gradients(case, compiles):
    (weight, value, x), dy = case, integers(21, N, top=1)
    expected = (x.double() @ value.T).bfloat16()
    down, up = integers(8, K, top=1).bfloat16().requires_grad_(), x.new_zeros(N, 8)
    calls = [lambda x: mm(x, weight.T), lambda x: linear(x, weight), Linear.from_weight(weight)]
    for call in (*calls, lambda x: lora_linear(x, weight, down, up, 1.0)):
        torch.compiler.reset()
        run = torch.compile(call, backend="aot_eager", fullgraph=True) if compiles else call
        with torch.no_grad():
            assert torch.equal(run(x), expected)
        (dx,) = torch.autograd.grad(run(leaf := x.clone().requires_grad_()), leaf, dy.bfloat16())
        assert torch.equal(dx, (dy @ value).bfloat16())


def test_an_adapter_sees_the_original_order(case):
    weight, value, x = case
    down, up = integers(8, K, top=1).requires_grad_(), integers(N, 8, top=1)
    own = down.detach().float().requires_grad_()
    result, expected = (
        lora_linear(x, weight, own, up.float(), 1.0),
        x.double() @ (value + up @ down).T,
    )
    assert relative_error(result.detach(), expected.detach()) < 0.005
    (result.sum() + expected.sum()).backward()
    assert relative_error(own.grad, down.grad) < 0.005


def test_fp8_activations_are_used_only_where_they_are_named(case):
    weight, value, _ = case
    x = torch.randn(21, K, device=DEVICE).bfloat16()
    rounded, options = quantize(x, "fp8_row"), {"out_dtype": torch.float32}
    expected = rounded.dequantize(torch.float64) @ value.T
    assert relative_error(linear(x, weight, activations="fp8_row", **options), expected) < 1e-3
    assert relative_error(linear(rounded, weight, **options), expected) < 1e-3
    assert relative_error(linear(x, weight, **options), x.double() @ value.T) < 1e-5


def test_experts_with_an_order():
    each, values = zip(*(operand("int4-128z", N, K, seed=i) for i in range(2)), strict=True)
    (weights, values), x = with_order(stacked(each, 2), torch.stack(values)), integers(21, K)
    offsets = torch.tensor([5, 21], dtype=torch.int32, device=DEVICE)
    result = grouped_mm(x.bfloat16(), weights.mT, offsets, out_dtype=torch.float32)
    assert torch.equal(result.double(), torch.cat([x[:5] @ values[0].T, x[5:] @ values[1].T]))


@torch.no_grad()
def test_a_layer_is_saved_read_and_written(case):
    weight, value, x = case
    layer, other = Linear.from_weight(weight), Linear(K, N, False, DEVICE, format="nvfp4")
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file := BytesIO())
    for each in (other, torch.load(BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(each.weight.double(), value)
        assert torch.equal(each(x), layer(x))
    with pytest.raises(ValueError, match="left as it was"):  # rounding would lose most of this
        other.weight.copy_(torch.randn(N, K, device=DEVICE) / 64 + value)
    assert torch.equal(other.weight.double(), value)
    other.weight.copy_(new := torch.rand(N, K, device=DEVICE) * 8 - 4)
    assert relative_error(other.weight.dequantize(), new.double()) < 0.1


def test_warmup_plans_a_layer(case, monkeypatch):
    monkeypatch.setattr("cutegemm.models.warmup.build_all", lambda *_, **__: None)
    monkeypatch.setattr("cutegemm.models.warmup.MOST_ROWS", 16)
    plans = cutegemm.warmup(Linear.from_weight(case[0]), gpu="H100")
    assert "sm90.gemv" in {plan.kernel for plan in plans}


def test_a_weight_is_an_input_of_an_exported_program(case):
    class Product(torch.nn.Module):
        def forward(self, x, b):
            return mm(x, b)

    weight, _, x = case
    program = torch.export.export(Product(), (x, weight.T)).module()
    assert torch.equal(program(x, weight.T), mm(x, weight.T))


def test_errors_name_the_fix():
    (weight, value), x = operand("int4-128z", N, K), integers(21, K).bfloat16()
    data, scale, zeros = (each.cpu() for each in (weight.data, weight.scale, weight.zero_point))

    def made(scale=scale, data=data, **options):
        return Quantized(data, scale, "int4_group", **options)

    ordered, _ = with_order(weight, value)
    for message, call in {
        "If the last group is shorter, pass group_size": lambda: made(data=data[:, :-16]),
        "must divide K=384 into groups": lambda: made(scale[:, :2]),
        "takes 32 or 64 or 128 or K": lambda: made(group_size=96),
        "from 0 to 15": lambda: made(zero_point=zeros + 16),
        "must be a tensor of uint8": lambda: made(zero_point=zeros.float()),
        r"must be \[136, 3\]": lambda: made(zero_point=zeros.T),
        "Multiply the scale by it": lambda: made(global_scale=2.0),
        "each of 0 to 383 once": lambda: made(order=ORDER.cpu() // 2),
        "multiple of 2": lambda: quantize(x[:, :33], "int4_group"),
        "nvfp4 has no zero point": lambda: quantize(x, "nvfp4", symmetric=False),
        "INT4 is for b alone": lambda: mm(weight, weight.T),
        'Pass "fp8_row"': lambda: linear(x, weight, activations="int4_group"),
        "does not pair": lambda: linear(x, quantize(x, "nvfp4"), activations="fp8_row"),
        "break up the groups": lambda: linear(quantize(x, "fp8_group"), ordered),
        "must be the weight": lambda: mm(ordered, x.T),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_model_takes_the_options_of_quantize():
    model = torch.nn.Sequential(torch.nn.Linear(200, 64), torch.nn.Linear(64, 8))
    cutegemm.quantize_model(model, "int4_group", group_size=-1, symmetric=False)
    assert [tuple(layer.operand.zero_point.shape) for layer in model] == [(64, 1), (8, 1)]
