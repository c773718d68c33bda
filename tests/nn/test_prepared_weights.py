"""A layer gives its weight the form that its GPU reads fastest. The GPUs here are simulated."""

import copy
import pickle

import pytest
import torch
from exact import DEVICE, E4M3, hard_values, needs_gpu, same_bits

import cutegemm
from cutegemm import Quantized, quantize
from cutegemm.core.gpu import NAMED
from cutegemm.core.memory_bound import QuantizeArgs
from cutegemm.dispatch.registry import KERNELS
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import as_quantized
from cutegemm.nn import Linear
from cutegemm.nn import weight as weight_module
from cutegemm.nn.prepare import prepare_weight
from cutegemm.stages import QuantizeInput

FNUZ = torch.float8_e4m3fnuz


@pytest.fixture
def move_to(monkeypatch):
    """Makes layers prepare their weights for the GPU of this name, wherever they are."""

    def choose(name):
        def prepare(weight, activations, _):
            return prepare_weight(weight, activations, NAMED[name])

        monkeypatch.setattr(weight_module, "prepare_weight", prepare)

    return choose


def layer(format, activations="auto", rows=128):
    torch.manual_seed(0)
    weight = torch.randn(rows, 256, device=DEVICE).bfloat16()
    weight[:, ::7] = -0.0
    return Linear.from_weight(quantize(weight, format), activations=activations, dtype=weight.dtype)


@pytest.mark.parametrize("gpu", ["B200", "RTX5090"])
@pytest.mark.parametrize(("format", "activations"), [("mxfp8", "auto"), ("nvfp4", "nvfp4")])
def test_blackwell_swizzles_once_and_its_state_loads_anywhere(gpu, format, activations, move_to):
    plain, x = layer(format, activations), torch.randn(16, 256, device=DEVICE).bfloat16()
    move_to(gpu)
    moved = copy.deepcopy(plain).to(DEVICE)
    plan = cutegemm.explain(cutegemm.linear, x, moved.operand, activations=activations, gpu=gpu)
    assert plan.builds()[-1].spec.tma_scales
    address = moved.operand.scale.data_ptr()
    moved.load_state_dict(plain.state_dict())
    assert (moved.operand.layout, moved.operand.scale.data_ptr()) == ("swizzled", address)
    move_to("A100")
    other = Linear(256, 128, False, DEVICE, torch.bfloat16, format=format, activations=activations)
    other.load_state_dict(moved.state_dict())
    assert torch.equal(other.weight.float(), plain.weight.float())
    torch.testing.assert_close(other(x), plain(x))


def test_scales_stay_linear_where_tma_would_not_load_them(move_to):
    move_to("B200")
    assert layer("nvfp4").operand.layout == layer("mxfp8", rows=136).operand.layout == "linear"


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_row", "fp8_block"])
def test_gfx942_can_read_a_layers_bytes_as_fnuz(format, move_to):
    def assert_ready(weight):
        assert weight.parts.format.fnuz_safe
        assert torch.equal(2 * weight.data.view(FNUZ).cpu().float(), weight.data.cpu().float())

    plain, x = layer(format), torch.randn(30, 256, device=DEVICE).bfloat16()
    move_to("MI300X")
    moved = layer(format)
    assert_ready(moved.operand)
    assert torch.equal(moved(x), plain(x))
    assert moved.state_dict()["weight.quantization"].equal(
        plain.state_dict()["weight.quantization"]
    )
    moved.load_state_dict(plain.state_dict())
    assert_ready(pickle.loads(pickle.dumps(moved)).operand)
    with torch.no_grad():
        moved.weight.neg_()
    assert_ready(moved.operand)
    assert cutegemm.quantize_model(torch.nn.Sequential(moved), format)[0] is moved


def test_a_weight_with_nan_is_left_for_the_kernel_to_convert():
    weight = Quantized(torch.tensor([[1, torch.nan]]).to(E4M3), 1.0, "fp8_tensor").parts
    assert prepare_weight(weight, "auto", NAMED["MI300X"]) is weight


@needs_gpu
@pytest.mark.parametrize("format", ["fp8_row", "fp8_block"])
def test_activations_are_quantised_straight_to_fnuz(format):
    x, gpu = hard_values(torch.bfloat16, 512)[1].contiguous(), NAMED["MI300X"]
    wanted = QuantizeInput("auto").format_for(quantize(x, format).parts, gpu)
    args, usual = QuantizeArgs(Operand.empty_like(x, wanted), x), quantize(x, wanted.name)
    KERNELS["triton_fallback.quantize"].bind(args.problem(), None, gpu)(args)
    assert not same_bits(as_quantized(args.result), usual)  # which has -0
    assert torch.equal(2 * args.out.view(FNUZ).cpu().float(), usual.data.cpu().float())
    assert torch.equal(args.result.scale, usual.scale)
