"""Each attention mode's relative error against float64. With no GPU, it is the reference's.

Given a text, it takes a pretrained model's own activations, and also reports its perplexity.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cutegemm
from cutegemm.tools.tables import markdown_table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODES_8_BIT = [{"qk": "int8"}, {"qk": "fp8"}, {"pv": "fp8"}, {"qk": "int8", "pv": "fp8"}]
LENGTH, HEADS, SIZE = 2048, 4, 128
BF16, FP16 = torch.bfloat16, torch.float16


def inputs() -> dict[str, Tensor]:
    torch.manual_seed(0)
    plain = torch.randn(3, 1, LENGTH, HEADS, SIZE, device=DEVICE)
    offset, wide = plain.clone(), plain.clone()
    offset[0, ..., :4] += 4
    offset[1, ..., :4] += 30
    wide[:2, ..., :4] *= 4
    return {"normal": plain, "offset by 4 and 30": offset, "4 times as wide": wide}


def error(out: Tensor, *qkv: Tensor) -> float:
    heads = (x.double().transpose(1, 2) for x in qkv)
    exact = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)
    exact = exact[:, -out.shape[1] :]
    return float((out - exact).norm() / exact.norm())


def name_of(options: dict[str, str]) -> str:
    return ", ".join(["BF16", *(f'{name}="{value}"' for name, value in options.items())])


def decode(q: Tensor, k: Tensor, v: Tensor, cache: torch.dtype, names: str = "") -> Tensor:
    caches = [torch.empty_like(k, dtype=cache) for _ in range(2)]
    factors = {name: torch.empty(*k.shape[:3], 1, device=DEVICE) for name in names.split()}
    lengths = torch.tensor([LENGTH], dtype=torch.int32, device=DEVICE)
    cutegemm.append_kv(k, v, *caches, lengths, **factors)
    return cutegemm.decode_attention(q[:, -8:], *caches, lengths, **factors)


def on_random_inputs() -> str:
    causal, fp8 = partial(cutegemm.attention, causal=True), torch.float8_e4m3fn
    triton = "triton" if DEVICE == "cuda" else None  # only its kernel has FP16 accumulators
    modes = {
        "BF16": (BF16, causal),
        "FP16": (FP16, causal),
        "FP16, with FP16 accumulators": (FP16, partial(causal, accumulate="fp16", kernel=triton)),
        **{name_of(x): (BF16, partial(causal, **x)) for x in MODES_8_BIT},
        "decode, BF16 cache": (BF16, partial(decode, cache=BF16)),
        "decode, FP8 cache, per token": (BF16, partial(decode, cache=fp8, names="k_scale v_scale")),
    }
    rows, cases = [], inputs()
    for mode, (dtype, run) in modes.items():
        rows.append([mode])
        for qkv in cases.values():
            rows[-1].append(f"{error(run(*qkv.to(dtype)), *qkv.to(dtype)):.1e}")
    return markdown_table(["mode", *cases], rows)


def on_a_model(name: str, text: Path) -> str:
    from transformers import AttentionInterface, AutoModelForCausalLM

    from bench.perplexity import perplexity, windows_of

    def attend(module: object, *heads: Tensor, **_: object) -> tuple[Tensor, None]:
        qkv = [x.transpose(1, 2) for x in heads[:3]]
        errors.append(error(out := cutegemm.attention(*qkv, causal=True, **options), *qkv))
        return out, None

    AttentionInterface.register("measured", attend)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=BF16, attn_implementation="measured")
    rows, windows = [], windows_of(name, text, 4, DEVICE)
    for options in ({}, *MODES_8_BIT):
        errors: list[float] = []
        found = perplexity(model.to(DEVICE), windows)
        rows.append([name_of(options), f"{mean(errors):.1e}", f"{max(errors):.1e}", f"{found:.2f}"])
    return markdown_table(["mode", "a layer's mean error", "its worst", "perplexity"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.attention_errors", description=__doc__)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    print(on_a_model(options.model, options.text) if options.text else on_random_inputs())


if __name__ == "__main__":
    main()
