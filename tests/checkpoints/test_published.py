"""Tiny models with the configs and tensor names of published checkpoints, encoded in torch."""

import json
import re
from functools import partial

import pytest
import torch
from architectures import DECODERS, small
from exact import DEVICE, E4M3, E8M0, FP4_VALUES, relative_error
from safetensors.torch import load_file
from tiny import TOKENS, logits, needs_transformers_5, replace_weights, transformers

import cutegemm
from cutegemm.nn import QuantizedWeight

pytestmark = needs_transformers_5

SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "moe_intermediate_size": 128}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MX_SPEC = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0", "qscheme": "per_group"}


def scaled(x, rows, columns, top, to_power=False):
    """The quotients and the scales, and a function that multiplies quotients by those again."""
    pad = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % columns, 0, -len(x) % rows))
    scale = pad.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3)) / top
    scale = scale.log2().ceil().exp2() if to_power else scale
    each = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(x), : x.shape[1]]
    return x / each, scale, each


def fp8(x, name="weight_scale_inv", block=(128, 128), dtype=torch.float32):
    quotients, scale, each = scaled(x, *(block or x.shape), 448, dtype != torch.float32)
    scale = scale.to(E8M0).view(dtype) if dtype != torch.float32 else scale
    data = quotients.to(E4M3)
    return {"weight": data, name: scale if block else scale.view(())}, data.float() * each


def static_fp8(x, weight_name, input_name):
    tensors, values = fp8(x, weight_name, None)
    return tensors | {input_name: (0.05 + x.abs().max()).float()}, values


def fp4_codes(quotients):
    table = torch.tensor(FP4_VALUES)
    codes = (quotients[..., None] - table).abs().argmin(-1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), table[codes]


def mxfp4(x, name, dtypes=(torch.uint8, torch.uint8)):
    quotients, scale, each = scaled(x, 1, 32, 6, True)
    data, values = fp4_codes(quotients)
    return {"weight": data.view(dtypes[0]), name: scale.to(E8M0).view(dtypes[1])}, values * each


def nvfp4(x):
    second = x.abs().max().float() / (6 * 448)
    scale = (scaled(x, 1, 16, 6)[1] / second).to(E4M3)
    each = scale.float().repeat_interleave(16, 1) * second
    data, values = fp4_codes(x / each)
    tensors = {"weight": data, "weight_scale": scale, "weight_scale_2": second}
    return tensors | {"input_scale": 0.002 + second}, values * each


def gptq(x, bits, group=128, offset=1):
    def words(codes):
        shifts = bits * torch.arange(32 // bits)
        return (codes.long().unflatten(1, (-1, 32 // bits)) << shifts).sum(2).int()

    quotients, scale, each = scaled(x, 1, group, 2 ** (bits - 1) - 3, True)
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, scale.shape)
    codes = quotients.round() + zeros.repeat_interleave(group, 1)
    tensors = {
        "qweight": words(codes).T,
        "qzeros": words(zeros.T - offset),
        "scales": scale.T.half(),
    }
    return tensors, quotients.round() * each


def by_name(**encoders):
    """The first whose key is a part of the layer's name."""
    return lambda x, name: next(f for key, f in encoders.items() if key in name + "rest")(x)


def each(encoder, **options):
    return lambda x, name: encoder(x, **options)


def with_extra_layer(state, old, new):
    return state | {k.replace(old, new): x.clone() for k, x in state.items() if old in k}


def number_last(state):
    return {re.sub(r"experts\.(\d+)\.(\w+)\.", r"experts.\2.\1.", k): x for k, x in state.items()}


def whole_stacks(state):
    """`[E, K, N]`, with scales in the same orientation."""
    for owner in {k.partition("experts.")[0] + "experts" for k in state if "experts." in k}:
        for stack, layers in (("gate_up", ("gate", "up")), ("down", ("down",))):
            for part, end in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                rows = [
                    [state.pop(f"{owner}.{i}.{x}_proj.{part}") for x in layers] for i in range(4)
                ]
                state[f"{owner}.{stack}_proj{end}"] = torch.stack(list(map(torch.cat, rows))).mT
    return state


def per_expert(state):
    """A file with whole stacks, as one with a weight for each expert."""
    for name in [k for k, x in state.items() if x.dim() == 3 and "experts" in k]:
        owner, _, leaf = name.rpartition(".")
        layers, stack = leaf.removesuffix("_proj").split("_"), state.pop(name)
        stack = stack if stack.shape[1 if leaf == "down_proj" else 2] == 256 else stack.mT
        for i, expert in enumerate(stack):
            for layer, rows in zip(layers, expert.chunk(len(layers)), strict=True):
                state[f"{owner}.{i}.{layer}_proj.weight"] = rows
    return state


def qwen3_vl_moe():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    text = small("qwen3_vl_moe_text", **SIZES | {"moe_intermediate_size": 384})
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 256, "deepstack_visual_indexes": [], "patch_size": 2}
    vision |= {"num_position_embeddings": 4}
    text_config = text.to_dict() | {"rope_parameters": rope}
    config = transformers.Qwen3VLMoeConfig(text_config=text_config, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def decoder(name, **options):
    config = small(name, **SIZES | DECODERS.get(name, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(config)


HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 128,
}
NEMOTRON = {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 128}
V3 = {"head_dim": 32, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
V4 = {"q_lora_rank": 128, "o_lora_rank": 32, "o_groups": 2, "head_dim": 64, "index_n_heads": 2}
LLAMA, MOE = partial(decoder, "llama"), partial(decoder, "qwen3_moe")
# The model, its config, the encoder of each layer, the change to the file, and the formats.
PUBLISHED = {
    "DeepSeek-V3.1": (
        partial(decoder, "deepseek_v3", **V3), FP8 | {"scale_fmt": "ue8m0"}, each(fp8),
        partial(with_extra_layer, old="layers.1.", new="layers.61."), "fp8_block",
    ),
    "Qwen3.5 FP8": (
        partial(decoder, "qwen3_5_moe_text", **DECODERS["qwen3_next"] | HYBRID), FP8, each(fp8),
        lambda state: state | {
            "mtp." + k.partition("model.")[2].removeprefix("language_model."): x.clone()
            for k, x in state.items() if "layers.1." in k
        },
        "fp8_block",
    ),
    "DeepSeek-V4-Flash": (
        partial(decoder, "deepseek_v4", **V4), FP8 | {"scale_fmt": "ue8m0"},
        by_name(**{
            ".experts.": partial(mxfp4, name="scale", dtypes=(torch.int8, E8M0)),
            "rest": partial(fp8, name="scale", dtype=E8M0),
        }),
        dict, "mxfp4",
    ),
    "ModelOpt NVFP4 MoE": (MOE, {"quant_method": "modelopt"}, each(nvfp4), dict, "nvfp4"),
    "ModelOpt Qwen3-VL-MoE": (
        qwen3_vl_moe, {"quant_method": "modelopt"}, each(nvfp4), number_last, "nvfp4",
    ),
    "Qwen3-VL FP8 MoE": (qwen3_vl_moe, FP8, each(fp8), whole_stacks, "fp8_block"),
    "Nemotron 3 FP8": (
        partial(decoder, "nemotron_h", **NEMOTRON, num_hidden_layers=None),
        {"quant_method": "modelopt"},
        each(static_fp8, weight_name="weight_scale", input_name="input_scale"), dict, "fp8_row",
    ),
    "experts in two groups": (
        MOE, {"quant_method": "gptq", "bits": 4, "group_size": 128},
        by_name(up_proj=partial(gptq, bits=4, group=32), rest=partial(gptq, bits=4)), dict,
        "int4_group",
    ),
    "GPTQModel dynamic": (
        MOE, {"quant_method": "gptq", "bits": 4, "dynamic": {r"+:.*experts\.1.*": {"bits": 8}}},
        by_name(**{"experts.1": partial(gptq, bits=8, group=64), "rest": partial(gptq, bits=4)}),
        dict, "int8_group",
    ),
    "AutoRound's own packing": (
        LLAMA, {"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round"},
        each(gptq, bits=4, offset=0), dict, "int4_group",
    ),
    "Ministral 3": (
        partial(decoder, "ministral3"), {"quant_method": "fp8", "activation_scheme": "static"},
        each(static_fp8, weight_name="weight_scale_inv", input_name="activation_scale"), dict,
        "fp8_tensor",
    ),
    "Llama-3.1-405B-FP8": (
        LLAMA, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        lambda x, name: fp8(x, "weight_scale", (1, x.shape[1])), dict, "fp8_row",
    ),
    "Quark MXFP4 MoE": (
        MOE, {"quant_method": "quark", "global_quant_config": {"weight": MX_SPEC}},
        each(mxfp4, name="weight_scale"), dict, "mxfp4",
    ),
    "MiniMax MXFP8": (
        partial(decoder, "minimax_m2"), {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        each(fp8, block=(1, 32), dtype=torch.uint8), dict, "mxfp8",
    ),
}  # fmt: skip
PLAIN = re.compile(r"embed|head|visual|\.gate\.|router|_gate\.|in_proj_[ab]|compressor|indexer")


def dtype_of(name):
    """transformers 5.17 cannot run DeepSeek-V4 in BF16."""
    return torch.float32 if "V4" in name else torch.bfloat16


def write(name, folder):
    """Returns a plain model with the checkpoint's values, and how many of them are quantised."""
    make, config, encode, change, _ = PUBLISHED[name]
    torch.manual_seed(0)
    (model := make().bfloat16()).save_pretrained(folder)
    state, count = {}, 0
    plain = per_expert(load_file(folder / "model.safetensors"))
    for key, x in plain.items():
        if x.dim() != 2 or PLAIN.search(key) or not key.endswith(".weight"):
            state[key] = x
            continue
        tensors, plain[key] = encode(x * (1 + 3 * torch.rand(())), key)
        state |= {key.removesuffix("weight") + leaf: y for leaf, y in tensors.items()}
        count += x.numel()
    if make is qwen3_vl_moe:  # transformers reads its experts only as whole stacks
        names = [k for k in plain if "experts." in k]
        scales = {k + "_scale_inv": torch.ones(1, 1) for k in names}
        plain = {k: x for k, x in whole_stacks(plain | scales).items() if "scale_inv" not in k}
    save(plain, folder)
    reference = type(model).from_pretrained(folder, dtype=dtype_of(name)).to(DEVICE)
    save(change(state), folder, config)
    return reference, count


def save(state, folder, config=None):
    replace_weights(folder, state)
    if config:
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def quantized_in(model):
    return {k: x for k, x in model.named_parameters() if isinstance(x, QuantizedWeight)}


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_has_its_makers_values_and_stays_quantised(name, tmp_path):
    reference, count = write(name, tmp_path)
    load = partial(cutegemm.from_pretrained, dtype=dtype_of(name))
    model = load(tmp_path, activations=None)
    weights = quantized_in(model)
    assert sum(x.numel() for x in weights.values()) > 0.9 * count
    assert PUBLISHED[name][-1] in cutegemm.summary(model).formats
    for key, expected in reference.named_parameters():
        assert relative_error(model.get_parameter(key).float(), expected.double()) < 4e-3 or (
            not expected.any()
        ), key
    # A rounding can change a token's experts, so the median token is compared.
    for each_model, limit in ((model, 0.03), (load(tmp_path), 0.4)):
        expected = logits(reference)
        errors = (logits(each_model) - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-9)
        assert errors.median() < limit
    each_model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(each_model))


@pytest.mark.parametrize(
    ("name", "top"), [("ModelOpt NVFP4 MoE", 6 * 448), ("Nemotron 3 FP8", 448)]
)
def test_experts_keep_their_input_ranges_and_run_moe(name, top, tmp_path, monkeypatch):
    write(name, tmp_path)
    state, model = load_file(tmp_path / "model.safetensors"), cutegemm.from_pretrained(tmp_path)
    scales = [x for k, x in sorted(state.items()) if re.search(r"1\.\w+\.experts.*down.*input", k)]
    stack = [x for k, x in quantized_in(model).items() if k.endswith("experts.down_proj")][-1]
    assert torch.equal(stack.whole().input_amax.cpu(), top * torch.stack(scales))
    monkeypatch.setattr("cutegemm.nn.experts.moe_with", None)
    assert model(TOKENS).logits.isfinite().all()
    if name.startswith("ModelOpt"):
        return  # its Q, K and V have global scales that no export can join
    cutegemm.export(model, tmp_path / "export")
    again = quantized_in(cutegemm.from_pretrained(tmp_path / "export"))
    found = [x for k, x in again.items() if k.endswith("experts.down_proj")][-1]
    torch.testing.assert_close(found.whole().input_amax, stack.whole().input_amax)


def layer_with(config, tmp_path, **extra):
    tensors, values = fp8(torch.randn(64, 128), "weight_scale", (1, 128))
    (tmp_path / "config.json").write_text("{}")
    save(tensors | extra, tmp_path, config)
    return cutegemm.load(tmp_path)["weight"].to(DEVICE), values.to(DEVICE)


@pytest.mark.parametrize("rows", [1, 40])
def test_the_bound_on_a_tokens_scale_is_followed(rows, tmp_path):
    weight, values = layer_with(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 3.5}, tmp_path
    )
    x = torch.randn(rows, 128, device=DEVICE).bfloat16()
    x[0, 5] = 100
    scale = x.float().abs().amax(1, keepdim=True).clamp(max=3.5) / 448
    expected = ((x / scale).clamp(-448, 448).to(E4M3).float() * scale).double() @ values.double().T
    down, up = x.new_ones(8, 128), x.new_zeros(64, 8)
    for found in (
        cutegemm.linear(x, weight),
        cutegemm.nn.Linear.from_weight(weight, dtype=torch.bfloat16)(x),
        cutegemm.lora_linear(x, weight, down, up, 1.0, activations="auto"),
        torch.compile(cutegemm.linear, fullgraph=True, backend="aot_eager")(x, weight),
    ):
        assert relative_error(found, expected) < 4e-3


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        ("fp8", "activation_scheme", "static"),
        ("fp8", "activation_scheme", "tensor"),
        ("fp8", "scale_fmt", "e5m3"),
        ("fbgemm_fp8", "activation_scale_ub", -1),
        ("fbgemm_fp8", "activation_scale_ub", "high"),
        ("compressed-tensors", "config_groups", {"a": {"output_activations": {"num_bits": 8}}}),
        ("compressed-tensors", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("auto-round", "act_bits", 8),
        ("auto-round", "extra_config", {"layer": {"act_bits": 4}}),
        ("auto-round", "packing_format", "auto_round:llm_compressor"),
        ("quark", "global_quant_config", {"weight": {"dtype": "fp6_e2m3"}}),
        ("quark", "global_quant_config", {"input_tensors": [MX_SPEC, MX_SPEC]}),
        ("quark", "algo_config", [{"name": "rotation"}]),
        ("quark", "layer_quant_config", {"*down_proj": {"output_tensors": MX_SPEC}}),
    ],
)
def test_a_key_that_is_not_followed_is_refused(method, key, value, tmp_path):
    with pytest.raises(ValueError, match=f"{key}|input_tensors"):
        layer_with({"quant_method": method, key: value}, tmp_path)


def test_a_range_that_the_method_does_not_name_is_refused(tmp_path):
    with pytest.raises(ValueError, match="activation_scale has no meaning"):
        layer_with({"quant_method": "modelopt"}, tmp_path, activation_scale=torch.ones(()))
