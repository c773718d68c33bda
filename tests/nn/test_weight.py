"""A quantised layer's weight, as other code reads and writes it."""

import io
import pickle
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from exact import DEVICE, needs_gpu, relative_error
from torch.nn import functional
from torch.nn.utils import prune

import cutegemm
from cutegemm.nn import Linear, QuantizedWeight

FORMATS = ["fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "int8_row", "mxfp8", "mxfp4", "nvfp4"]


def make(format="nvfp4", seed=0):
    """A layer, its weight's values, and an input."""
    torch.manual_seed(seed)
    layer = Linear(256, 384, device=DEVICE, dtype=torch.bfloat16, format=format, activations=None)
    x = torch.randn(5, 256, device=DEVICE, dtype=torch.bfloat16)
    return layer, layer.operand.dequantize(torch.float32).bfloat16(), x


READS = {
    "sum": lambda w: w.sum(1),
    "amax": lambda w: w.amax(1),
    "norm": lambda w: torch.linalg.norm(w, dim=1),
    "arithmetic": lambda w: 2 * w + w,
    "transpose": lambda w: w.T[3:40:2, 7],
    "slice through blocks": lambda w: w[5:77, 3:50],
    "index": lambda w: w[torch.tensor([7, 1], device=w.device)],
    "view": lambda w: w.view(4, 96, 256).permute(2, 0, 1).flatten(),
    "chunk": lambda w: torch.cat(w.chunk(3)[::-1]),
    "expand": lambda w: w[None].expand(2, -1, -1),
    "embedding": lambda w: functional.embedding(torch.tensor([[3, 2]], device=w.device), w),
    "clone": lambda w: w.clone(),
    "data": lambda w: w.data.detach().contiguous(),
    "like": lambda w: torch.ones_like(w) + w.new_ones(256),
    "bits": lambda w: w.view(torch.int16),
    "cpu": lambda w: w.cpu(),
    "list": lambda w: torch.tensor([*w[2].tolist(), w[1, 1].item()]),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("format", FORMATS)
def test_any_code_reads_the_values(format, mode):
    layer, values, _ = make(format)
    assert isinstance(layer.weight, torch.nn.Parameter)
    assert (layer.weight.shape, layer.weight.dtype) == ((384, 256), torch.bfloat16)
    with mode():
        for name, read in READS.items():
            got, expected = read(layer.weight), read(values)
            assert (got.dtype, got.device) == (expected.dtype, expected.device), name
            assert torch.equal(got, expected), name
        assert torch.equal(layer.weight.float(), layer.operand.dequantize(torch.float32))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_products_do_not_dequantise(format, mode, monkeypatch):
    layer, values, x = make(format)
    products = [
        lambda w: functional.linear(x, w, layer.bias),
        lambda w: functional.linear(x[None], w[128:256]),
        lambda w: x @ w.T,
        lambda w: w @ x.T,
        lambda w: x[:, 128:] @ w[:, 128:].t(),
        lambda w: x.half() @ w.to(torch.float16).T,
    ]
    monkeypatch.delattr(QuantizedWeight, "all_values")
    with mode():
        for product in products:
            assert relative_error(product(layer.weight).detach(), product(values).detach()) < 5e-3


def test_a_gradient_passes_through_the_weight():
    layer, values, x = make()
    x.requires_grad_()
    got, right = (torch.autograd.grad((x @ w.T).sum(), x)[0] for w in (layer.weight, values))
    assert relative_error(got, right) < 5e-3


WRITES = {
    "copy_": lambda w, new: w.copy_(new),
    "data": lambda w, new: setattr(w, "data", new),
    "data +=": lambda w, new: setattr(w, "data", w.data.__iadd__(new - w)),
    "setitem": lambda w, new: w.__setitem__(slice(None), new),
    "view": lambda w, new: w.T.copy_(new.T),
    "out": lambda w, new: torch.mul(new, 1, out=w),
    "foreach": lambda w, new: torch._foreach_copy_([w], [new]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("format", ["fp8_block", "int8_row", "mxfp4", "nvfp4"])
@torch.no_grad()
def test_a_write_takes_effect_after_a_call(format, write):
    (layer, _, x), (other, new, _) = make(format), make(format, 1)
    layer(x)
    WRITES[write](layer.weight, new)
    assert layer.operand.format == format
    assert relative_error(layer.weight.float(), new) < 0.02
    assert relative_error(layer(x), functional.linear(x, new, layer.bias)) < 0.02
    layer.weight.copy_(other.weight)
    assert torch.equal(layer.operand.dequantize(), other.operand.dequantize())


@torch.no_grad()
def test_a_write_to_a_part_leaves_the_other_rows():
    layer, values, _ = make("fp8_row")
    layer.weight[3:5].zero_()
    values[3:5] = 0
    assert torch.equal(layer.weight, values)


@torch.no_grad()
def test_another_weight_brings_its_format():
    (layer, _, x), (other, _, _) = make(), make("fp8_row", 1)
    layer.bias = other.bias
    layer(x)
    layer.weight.data = other.weight
    assert torch.equal(layer(x), other(x))
    layer.weight = torch.nn.Parameter(values := torch.ones_like(other.weight))
    assert relative_error(layer(x), functional.linear(x, values, layer.bias)) < 5e-3


def test_a_write_that_cannot_take_effect_is_refused():
    layer, values, _ = make()
    with pytest.raises(ValueError, match="cannot hold NaN"):
        layer.weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match="Assign a new Parameter"):
        layer.weight.data = values[:8]
    with pytest.raises(RuntimeError, match="would change the shape"):
        layer.weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.to("cpu", torch.float16).numpy()[0] = 1
    with pytest.warns(UserWarning, match="stays frozen"):
        layer.requires_grad_()
    assert torch.equal(layer.weight, values)
    assert not layer.weight.requires_grad


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copy", [deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
@torch.no_grad()
def test_a_copy_is_quantised_and_independent(copy):
    layer, _, x = make()
    twin, expected = copy(layer), layer(x)
    layer.weight.zero_()
    assert isinstance(twin.weight, torch.nn.Parameter)
    assert twin.operand.format == "nvfp4"
    assert torch.equal(twin(x), expected)


def test_casts_and_moves_keep_the_stored_bits():
    layer, _, _ = make("fp8_block")
    before, weight = deepcopy(layer.state_dict()), layer.weight
    assert layer.half().weight.dtype == torch.float16
    assert layer.cpu().float().to(DEVICE, torch.bfloat16).weight is weight
    assert all(torch.equal(x, before[k]) for k, x in layer.state_dict().items() if k != "bias")
    empty = layer.to("meta").to_empty(device=DEVICE)
    empty.load_state_dict(before)
    assert all(map(torch.equal, empty.state_dict().values(), before.values()))


def test_a_layer_made_under_inference_mode_runs_outside_it():
    with torch.inference_mode():
        layer, _, x = make()
        expected = layer(x)
    with torch.no_grad():
        assert torch.equal(layer(x), expected)
        assert torch.equal(layer.weight.T.T, layer.weight)


@torch.no_grad()
def test_compiled_code_sees_a_new_weight():
    (layer, _, x), (other, _, _) = make(), make(seed=1)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), backend="aot_eager", fullgraph=True
    )
    assert torch.equal(compiled(x), layer(x))
    layer.weight.data = other.weight
    assert torch.equal(compiled(x), layer(x))
    reads = torch.compile(lambda x: x @ layer.weight.T + 1, backend="aot_eager")
    assert torch.equal(reads(x), x @ layer.weight.T + 1)


CHANGES = {
    "attribute": lambda layer, other: setattr(layer, "weight", other.weight),
    "item": lambda layer, other: layer._parameters.__setitem__("weight", other.weight),
    "update": lambda layer, other: layer._parameters.update(other._parameters),
    "dictionary": lambda layer, other: setattr(layer, "_parameters", dict(other._parameters)),
    "swap": lambda layer, other: torch.utils.swap_tensors(layer.weight, other.weight),
    "assigned state": lambda layer, other: layer.load_state_dict(other.state_dict(), assign=True),
    "copied state": lambda layer, other: layer.load_state_dict(other.state_dict()),
    "bias": lambda layer, other: setattr(layer, "bias", other.bias),
    "no bias": lambda layer, other: setattr(layer, "bias", None),
    "pruned bias": lambda layer, other: prune.l1_unstructured(layer, "bias", 0.5),
    "format": lambda layer, other: setattr(layer, "weight", make("fp8_row")[0].weight),
    "16 bits": lambda layer, other: setattr(layer, "weight", torch.nn.Parameter(other.weight + 0)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("copy", [lambda x: x, deepcopy], ids=["original", "copy"])
@torch.no_grad()
def test_compiled_code_sees_each_change_to_a_layer(change, copy):
    (layer, _, x), (other, _, _) = make(), make(seed=1)
    layer = copy(layer)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    before = [compiled(x) for _ in range(3)][-1]  # later calls skip the guards that they can
    CHANGES[change](layer, other)
    assert not torch.equal(layer(x), before)
    assert torch.equal(compiled(x), layer(x))


@torch.no_grad()
def test_a_functional_call_takes_the_given_weight_when_compiled():
    (layer, _, x), (other, _, _) = make(), make(seed=1)
    given, own = dict(other.named_parameters()), layer(x)
    torch.compiler.reset()
    outside = torch.compile(
        lambda x: torch.func.functional_call(layer, given, x), backend="eager", fullgraph=True
    )
    assert torch.equal(outside(x), other(x))
    layer.compile(backend="eager")
    assert torch.equal(layer(x), own)
    assert torch.equal(torch.func.functional_call(layer, given, x), other(x))
    assert torch.equal(layer(x), own)


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_program_is_saved_and_loaded(strict):
    layer, _, x = make()
    torch.export.save(torch.export.export(layer, (x,), strict=strict), file := io.BytesIO())
    assert torch.equal(torch.export.load(file).run_decompositions().module()(x), layer(x))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), layer(x))
    layer.weight = make(seed=1)[0].weight
    assert torch.equal(compiled(x), layer(x))


def test_only_a_scaled_quantized_makes_a_weight():
    with pytest.raises(TypeError, match="takes a Quantized in a scaled format"):
        QuantizedWeight(cutegemm.quantize(torch.ones(32, 32), "mxfp4").T)


def test_a_change_to_the_scale_takes_effect():
    layer, values, x = make("fp8_row")
    before = layer(x) - layer.bias
    layer.operand.scale.mul_(2)
    assert torch.equal(layer.weight, 2 * values)
    assert relative_error(layer(x) - layer.bias, 2 * before) < 0.01


@pytest.mark.parametrize("format", [*FORMATS, "int4_group"])
@torch.no_grad()
def test_a_write_to_one_row_moves_no_other(format):
    layer, values, _ = make(format)
    layer.weight[0] = 0
    layer.weight[130] = values[1] if format.endswith("row") else 0
    assert not layer.weight[0].any()
    others = [*range(1, 130), *range(131, 384)]
    assert torch.equal(layer.weight.dequantize()[others], values[others])


@pytest.mark.parametrize("name", ["gptqmodel-gptq", "gptqmodel-gptq-ordered", "autoawq-gemm"])
@torch.no_grad()
def test_a_write_to_a_checkpoints_weight_moves_no_other_row(name):
    weights = cutegemm.load(Path(__file__).parents[1] / "checkpoints" / name)
    layer = Linear.from_weight(weights["model.layers.0.mlp.up_proj.weight"].to(DEVICE))
    before = layer.weight.dequantize()
    layer.weight[0] = 0
    assert not layer.weight[0].any()
    assert torch.equal(layer.weight.dequantize()[1:], before[1:])


@torch.no_grad()
def test_a_write_that_rounding_would_lose_is_refused():
    layer, values, _ = make("mxfp4")
    with pytest.raises(ValueError, match="left as it was"):
        layer.weight.add_(0.02 * values.roll(1, 0))
    assert torch.equal(layer.weight, values)


def test_no_kernel_can_read_a_weights_bits_as_values():
    weight = make("fp8_row")[0].weight
    for read in (lambda: int(weight.data_ptr()), lambda: torch.from_dlpack(weight)):
        with pytest.raises(TypeError, match="no memory that holds its values"):
            read()
    assert weight.data_ptr() == weight.detach().data_ptr() != weight.clone().data_ptr()


@needs_gpu
def test_a_triton_kernel_refuses_a_weight():
    weight, out = make("fp8_row")[0].weight, torch.zeros(64, device=DEVICE)
    with pytest.raises((TypeError, ValueError, RuntimeError, SystemError)):
        copy_64[(1,)](out, weight)
    copy_64[(1,)](out, weight.dequantize())
    assert torch.equal(out, weight.dequantize()[0, :64].float())


@triton.jit
def copy_64(out, source):
    tl.store(out + tl.arange(0, 64), tl.load(source + tl.arange(0, 64)))


@pytest.mark.parametrize("format", [*FORMATS, "int4_group"])
@torch.no_grad()
def test_slices_and_joins_stay_quantised_and_hold_only_their_part(format):
    layer, values, x = make(format)
    whole = layer.weight
    for dim, size in ((0, 128), (1, 128)):
        parts = whole.split(size, dim)
        for part, expected in zip(parts, values.split(size, dim), strict=True):
            assert type(part) is QuantizedWeight
            assert torch.equal(part, expected)
            assert deepcopy(part).bits.untyped_storage().nbytes() == whole.bits.nbytes // len(parts)
        joined = torch.cat(parts[::-1], dim)
        assert type(joined) is QuantizedWeight or (dim == 1 and not layer.operand.group_size)
        assert torch.equal(joined, torch.cat(values.split(size, dim)[::-1], dim))
    half = Linear.from_weight(whole[128:256], activations=None)
    assert relative_error(half(x), (x @ values[128:256].T).double()) < 5e-3
    whole[128:256].zero_()
    assert not whole.dequantize()[128:256].any()
    assert torch.equal(whole.dequantize()[:128], values[:128])
