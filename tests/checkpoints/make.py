"""Writes the checkpoints in this folder with their makers' packages: `python make.py MAKER`.

They were written by llmcompressor 0.15.0, compressed-tensors 0.20.1, nvidia-modelopt 0.49.0,
GPTQModel 7.7.0, AutoRound 0.16.1, Quark 0.13 and AutoAWQ 0.2.9, which needs transformers 4.51.
Most folders also have the logits that the maker's own simulation of its model gives.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.arange(64).view(4, 16) * 7 % 64
SCHEMES = {
    "llmcompressor": [
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4", "NVFP4A16", "MXFP4A16", "MXFP8A16"),
        *("W4A16", "W4A16_ASYM", "W4AFP8", "W8A16", "NVFP4-moe", "FP8-moe"),
    ],
    "modelopt": ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"],
    "gptqmodel": ["gptq", "gptq-ordered", "gptq_v2-ordered", "gptq-8-ordered"],
    "autoawq": ["gemm"],
    "autoround": ["4-symmetric", "8-symmetric"],
    "quark": ["mxfp4"],
}


def plain_model(scheme):
    width = 128 if scheme == "FP8_BLOCK" or scheme.startswith(("W4", "W8A16")) else 64
    kind, experts = ("Llama", {})
    if scheme.endswith("-moe"):
        kind = "Qwen3Moe"
        experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
        experts["num_key_value_heads"] = 2
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=64, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=1,
        num_attention_heads=2, architectures=[f"{kind}ForCausalLM"], **experts,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16).eval()
    generator = torch.Generator().manual_seed(0)
    for _, x in sorted(model.named_parameters()):
        if x.dim() > 1:  # rows of different sizes, so that a misplaced scale shows
            sizes = torch.rand(*x.shape[:-1], 1, generator=generator) / 8 + 0.02
            x.data.copy_(torch.randn(x.shape, generator=generator) * sizes)
    return model


def llmcompressor(model, scheme, folder):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, ignore = scheme.removesuffix("-moe"), ["lm_head", "re:.*mlp.gate$"]
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignore)
    data = torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS])
    oneshot(model=model, recipe=recipe, dataset=data, processor=object())
    logits = model(TOKENS[:1]).logits
    model.save_pretrained(folder, save_compressed=True)
    return logits


def modelopt(model, scheme, folder):
    from modelopt.torch import export, quantization

    quantization.quantize(model, getattr(quantization, scheme), lambda model: model(TOKENS))
    logits = None if "NVFP4" in scheme else model(TOKENS[:1]).logits  # which would need a GPU
    export.export_hf_checkpoint(model, export_dir=folder)
    return logits


def tokenizer(folder):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0"))
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )
    made.save_pretrained(folder)
    return made


def gptqmodel(model, scheme, folder):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    (format, *ordered), plain = scheme.split("-"), model.name_or_path
    config = QuantizeConfig(
        bits=8 if "8" in scheme else 4, group_size=32, format=format, sym=not ordered,
        desc_act=bool(ordered), act_group_aware=False, device="cpu", offload_to_disk=False,
    )  # fmt: skip
    tokenizer(plain)
    model = GPTQModel.load(plain, config)
    rows = torch.randint(1, 64, (64, 32), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows])
    model.save(str(folder))
    return GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu")(TOKENS[:1]).logits


def autoawq(model, scheme, folder):
    from awq import AutoAWQForCausalLM

    plain = model.name_or_path
    model = AutoAWQForCausalLM.from_pretrained(plain, device_map="cpu")
    config = {"q_group_size": 32, "w_bit": 4, "zero_point": True, "version": scheme}
    model.quantize(tokenizer(plain), config, calib_data=TOKENS.tolist(), max_calib_seq_len=16)
    model.save_quantized(str(folder))
    return model.model(TOKENS[:1]).logits


def autoround(model, scheme, folder):
    from auto_round import AutoRound

    bits, kind = scheme.split("-")
    options = {"bits": int(bits), "group_size": 32, "sym": kind == "symmetric", "iters": 0}
    maker = AutoRound(model, tokenizer(model.name_or_path), disable_opt_rtn=True, **options)
    maker.quantize()
    logits = maker.model(TOKENS[:1]).logits
    maker.save_quantized(str(folder), format="auto_round")
    return logits


def quark(model, scheme, folder):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme))
    model = quantizer.quantize_model(model)
    export_safetensors(quantizer.freeze(model), folder)  # its logits would need a GPU


if __name__ == "__main__":
    maker, *schemes = sys.argv[1:]
    for scheme in schemes or SCHEMES[maker]:
        folder = Path(__file__).parent / f"{maker}-{scheme}"
        with torch.no_grad(), TemporaryDirectory() as plain:
            plain_model(scheme).save_pretrained(plain)
            model = transformers.AutoModelForCausalLM.from_pretrained(plain)
            logits = globals()[maker](model, scheme, folder)
        for file in folder.iterdir():
            if file.name not in ("config.json", "model.safetensors"):
                file.unlink()
        if logits is not None:
            save_file({"logits": logits.clone()}, folder / "logits.safetensors")
