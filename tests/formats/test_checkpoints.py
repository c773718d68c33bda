"""`load`, on small files in each convention. The values are worked out as their makers do."""

import json

import pytest
import torch
from exact import DEVICE, E4M3, E8M0, operand
from safetensors.torch import save_file

import cutegemm
from cutegemm import Quantized, load

N, K = 200, 320


def parts(format, n=N):
    weight, value = operand(format, n, K)
    data = weight.data.view(torch.uint8) if "fp4" in format else weight.data
    return data.cpu().clone(), weight.scale.cpu().clone(), value.cpu()


@pytest.fixture
def loaded(tmp_path):
    def run(tensors, config=None):
        named = {f"layer.{name}": x for name, x in tensors.items()}
        save_file(named, tmp_path / "model.safetensors")
        if config:
            (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        return load(tmp_path)

    return run


def assert_is(state, format, value):
    assert list(state) == ["layer.weight"]
    assert state["layer.weight"].format == format
    assert torch.equal(state["layer.weight"].dequantize(torch.float64), value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_deepseek_with_partial_edge_blocks(loaded, dtype):
    data, scale, value = parts("fp8_block")
    scale = scale.to(E8M0).view(dtype) if dtype == torch.uint8 else scale.to(dtype)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_is(loaded({"weight": data, "weight_scale_inv": scale}, config), "fp8_block", value)


@pytest.mark.parametrize(
    "format", ["fp8_tensor", "fp8_row", "fp8_block", "int8_tensor", "int8_row"]
)
def test_compressed_tensors_in_8_bits(loaded, format):
    data, scale, value = parts(format)
    scale = scale.reshape(scale.shape or 1).bfloat16()
    zero = torch.zeros(scale.shape, dtype=torch.int8)
    assert_is(
        loaded({"weight": data, "weight_scale": scale, "weight_zero_point": zero}), format, value
    )


def test_the_global_scale_of_nvfp4_divides_in_one_convention_and_multiplies_in_the_other(loaded):
    (data, scale, value), four = parts("nvfp4"), torch.tensor([4.0])
    state = loaded({"weight_packed": data, "weight_scale": scale, "weight_global_scale": four})
    assert_is(state, "nvfp4", value / 4)
    state = loaded({"weight": data, "weight_scale": scale, "weight_scale_2": four[0]})
    assert_is(state, "nvfp4", value * 4)


@pytest.mark.parametrize(
    ("format", "name"), [("mxfp4", "weight_packed"), ("mxfp4", "weight"), ("mxfp8", "weight")]
)
def test_mx_and_the_activations_that_it_declares(loaded, format, name):
    data, scale, value = parts(format)
    tensors = {name: data, "weight_scale": scale.view(torch.uint8)}
    assert_is(loaded(tensors), format, value)

    def mx(format):
        return format and {"type": "float", "group_size": 32, "num_bits": int(format[-1])}

    for declared in (None, "mxfp4", "mxfp8"):
        group = {"weights": mx(format), "input_activations": mx(declared)}
        weight = loaded(tensors, {"config_groups": {"group_0": group}})["layer.weight"]
        # MXFP8 activations are the default for MXFP8 weights, so their absence is noted too.
        noted = declared or ("none" if format == "mxfp8" else None)
        assert weight.inputs == (noted and (noted, None))
    with pytest.raises(ValueError, match="input_scale has no meaning"):
        loaded(tensors | {"input_scale": torch.ones(1)})


def test_declared_mx_activations_survive_a_state_dict(loaded):
    data, scale, _ = parts("mxfp4")
    mx = {"type": "float", "group_size": 32, "num_bits": 4}
    config = {"config_groups": {"group_0": {"weights": mx, "input_activations": mx}}}
    state = loaded({"weight_packed": data, "weight_scale": scale.view(torch.uint8)}, config)
    weight, layer = state["layer.weight"], cutegemm.nn.Linear(K, N, bias=False)
    layer.load_state_dict(cutegemm.nn.Linear.from_weight(weight).state_dict())
    x = torch.randn(5, K, dtype=torch.bfloat16)
    assert torch.equal(layer(x), cutegemm.linear(x, weight, activations="mxfp4"))
    assert not torch.equal(layer(x), cutegemm.linear(x, weight, activations=None))


def test_modelopt_keeps_its_block_scales_in_four_dimensions(loaded):
    data, scale, value = parts("fp8_block")
    assert_is(loaded({"weight": data, "weight_scale": scale[:, None, :, None]}), "fp8_block", value)


def test_gpt_oss_experts(tmp_path):
    data, scale, value = parts("mxfp4", 3 * 8)
    blocks, scales = data.view(3, 8, -1, 16), scale.view(torch.uint8).view(3, 8, -1)
    save_file({"e.down_proj_blocks": blocks, "e.down_proj_scales": scales}, tmp_path / "x")
    ((name, weight),) = load(tmp_path / "x").items()
    assert name == "e.down_proj.weight"
    assert torch.equal(weight.dequantize(torch.float64), value.view(3, 8, K))


def test_a_scale_may_lie_in_another_shard(tmp_path):
    data, scale, value = parts("fp8_block")
    shards = {"a": {"w.weight": data, "norm": torch.ones(3)}, "b": {"w.weight_scale_inv": scale}}
    for name, tensors in (*shards.items(), ("unlisted", {"norm": torch.zeros(3)})):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    index = {key: f"{name}.safetensors" for name in shards for key in shards[name]}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    state = load(str(tmp_path))
    assert torch.equal(state["w.weight"].dequantize(torch.float64), value)
    assert state["norm"].all()
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.safetensors is missing"):
        load(tmp_path)


def test_a_static_input_scale_is_used(loaded):
    data, scale, value = parts("int8_row")
    tensors = {"weight": data, "weight_scale": scale, "input_scale": torch.tensor([0.5])}
    weight = loaded(tensors)["layer.weight"].to(DEVICE)[:128]
    x = torch.tensor([0.3, -1.1, 100.0, 0.0], device=DEVICE).repeat(8, K // 4)
    rounded = torch.tensor([0.5, -1.0, 63.5, 0.0]).repeat(8, K // 4).double()
    assert torch.equal(cutegemm.linear(x, weight).cpu().double(), rounded @ value[:128].T)


def test_declared_activations(loaded):
    (data, scale, _), two = parts("nvfp4"), torch.tensor(2.0)
    modelopt = {
        "weight": data,
        "weight_scale": scale,
        "weight_scale_2": two,
        "input_scale": 1 / two,
    }
    packed = {"weight_packed": data, "weight_scale": scale, "weight_global_scale": two}
    for tensors in (modelopt, packed | {"input_global_scale": two.clone()}):
        assert loaded(tensors)["layer.weight"].inputs == ("nvfp4", 448 * 6 / 2)

    data, scale, _ = parts("int8_row")
    inputs = {"num_bits": 8, "type": "int", "dynamic": True, "strategy": "token"}
    group = {"weights": {"num_bits": 8, "type": "int"}, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    weight = loaded({"weight": data, "weight_scale": scale}, config)["layer.weight"]
    assert weight.inputs == ("int8_row", None)


def test_what_is_not_understood_is_an_error_that_names_the_tensor(loaded):
    (fp8, scale, _), one = parts("fp8_row"), torch.ones(1)
    fp4, micro, _ = parts("nvfp4")
    usual = {"weight": fp8, "weight_scale": scale}
    modelopt, powers = {"weight": fp4, "weight_scale_2": one}, parts("mxfp4")[1].view(torch.uint8)
    ragged = modelopt | {"weight": fp4[:, :-4].clone(), "weight_scale": micro}
    for name, tensors in [
        ("weight_scale is missing", {"weight": fp8}),
        ("weight is missing", {"weight_scale": scale}),
        ("weight is bfloat16", {"weight": fp8.bfloat16(), "weight_scale": scale}),
        ("weight_scale is float32 of", {"weight": fp8, "weight_scale": scale[:7]}),
        ("weight_zero_point is not zero", usual | {"weight_zero_point": one}),
        ("input_zero_point is not zero", usual | {"input_zero_point": one}),
        ("weight_g_idx has no meaning", usual | {"weight_g_idx": one}),
        ("pre_quant_scale has no meaning", usual | {"pre_quant_scale": one}),
        ("input_scale must be one float", usual | {"input_scale": 0 * one}),
        ("weight_scale_2 is missing", {"weight": fp4, "weight_scale": micro}),
        ("weight_global_scale is missing", {"weight_packed": fp4, "weight_scale": micro}),
        ("weight_shape is missing", {"weight_packed": fp4.int(), "weight_scale": one}),
        ("weight_scale is float32, not", {"weight": fp4, "weight_scale": micro.float()}),
        ("weight_scale .* every 32", {"weight": fp4, "weight_scale": micro.view(torch.uint8)}),
        ("weight_scale .* every 16", modelopt | {"weight_scale": micro[:, :10].clone()}),
        ("weight cannot be read: .* Pad K", ragged),
        ("weight_scale_2 has no meaning", modelopt | {"weight_scale": powers}),
        ("SCB is from bitsandbytes", {"weight": fp4, "SCB": one}),
        ("up_blocks has no scales", {"up_blocks": fp4}),
        ("gate_up_proj is quantised", {"gate_up_proj": fp8}),
    ]:
        with pytest.raises(ValueError, match=f"layer.{name}"):
            loaded(tensors)


def test_a_config_that_the_tensors_would_hide(loaded):
    data, scale, _ = parts("fp8_block")
    for message, config in {
        r"blocks of \[100, 128\]": {"quant_method": "fp8", "weight_block_size": [100, 128]},
        "names the scheme 'torchao'": {"quant_method": "torchao"},
        "rotations": {"transform_config": {"config_groups": {"u": {}}}},
    }.items():
        with pytest.raises(ValueError, match=message):
            loaded({"weight": data, "weight_scale_inv": scale}, config)


def test_groups_of_another_size_are_not_taken_for_128(loaded):
    tensors = {"weight": torch.ones(4, 192).to(E4M3), "weight_scale": torch.ones(4, 2)}

    def config(size):
        return {"config_groups": {"0": {"weights": {"type": "float", "group_size": size}}}}

    assert loaded(tensors, config(128))["layer.weight"].format == "fp8_group"
    with pytest.raises(ValueError, match=r"layer\.weight has groups of 96"):
        loaded(tensors, config(96))


def test_a_pickle_is_never_opened(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises((ValueError, FileNotFoundError), match="never opened"):
            load(path)


def test_a_state_dict_of_version_1(loaded):
    data, scale, value = parts("fp8_row")
    notes = {"version": 1, "format": "fp8_row", "group_size": None, "layout": "linear"}
    notes |= {"activations": None, "dtypes": {"weight": "float8_e4m3fn", "weight_scale": "float32"}}

    def stored(notes):
        text = torch.tensor(list(json.dumps(notes).encode()), dtype=torch.uint8)
        return {
            "weight": data.view(torch.int8),
            "weight_scale": scale.view(torch.int32),
            "quantization": text,
        }

    assert data.dtype == E4M3
    assert_is(loaded(stored(notes)), "fp8_row", value)
    with pytest.raises(ValueError, match="newer cutegemm"):
        loaded(stored(notes | {"version": 3}))


@pytest.mark.parametrize("format", ["fp8_block", "int8_row", "nvfp4"])
def test_shards(format):
    weight, value = operand(format, 256, 512, layout="swizzled" if "nv" in format else "linear")
    for whole, right in ((weight, value), (weight.T, value.T)):
        for dim in (0, -1):
            shards = [whole.shard(dim, rank, 2) for rank in range(2)]
            assert torch.equal(torch.cat([x.dequantize(torch.float64) for x in shards], dim), right)
    assert weight.shard(0, 1, 2).data.untyped_storage().nbytes() == weight.data.nbytes // 2
    assert isinstance(weight.shard(0, 0, 1), Quantized)


def test_a_shard_that_would_cut_a_block():
    with pytest.raises(ValueError, match="Use the other dimension, or 1, 3 shards"):
        operand("fp8_block", 384, 256)[0].shard(0, 0, 2)
