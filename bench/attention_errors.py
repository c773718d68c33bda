"""Each attention mode's relative error against float64."""

from functools import partial

import torch
from torch import Tensor

import cutegemm
from cutegemm.reference.attention import attention as reference
from cutegemm.tools.tables import markdown_table

LENGTH, HEADS, SIZE = 2048, 4, 128
BF16, FP16 = torch.bfloat16, torch.float16


def inputs() -> dict[str, Tensor]:
    torch.manual_seed(0)
    plain = torch.randn(3, 1, LENGTH, HEADS, SIZE, device="cuda")
    offset, wide = plain.clone(), plain.clone()
    offset[0, ..., :4] += 4
    offset[1, ..., :4] += 30
    wide[:2, ..., :4] *= 4
    return {"normal": plain, "offset by 4 and 30": offset, "4 times as wide": wide}


def packed(q: Tensor, k: Tensor, v: Tensor, **options: str) -> Tensor:
    """On Hopper too, this runs the Triton kernel."""
    ends = torch.tensor([0, LENGTH], dtype=torch.int32, device="cuda")
    options |= {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "causal": True}
    return cutegemm.attention(q[0], k[0], v[0], **options)[None]


def decode(q: Tensor, k: Tensor, v: Tensor, cache: torch.dtype, names: str = "") -> Tensor:
    caches = [torch.empty_like(k, dtype=cache) for _ in range(2)]
    factors = {name: torch.empty(*k.shape[:3], 1, device="cuda") for name in names.split()}
    lengths = torch.tensor([LENGTH], dtype=torch.int32, device="cuda")
    cutegemm.append_kv(k, v, *caches, lengths, **factors)
    return cutegemm.decode_attention(q[:, -8:], *caches, lengths, **factors)


def main() -> None:
    causal, fp8 = partial(cutegemm.attention, causal=True), torch.float8_e4m3fn
    modes = {
        "BF16": (BF16, causal),
        "FP16": (FP16, causal),
        "FP16, with FP16 accumulators": (FP16, partial(packed, accumulate="fp16")),
        'BF16, qk="int8"': (BF16, partial(causal, qk="int8")),
        'BF16, qk="fp8"': (BF16, partial(causal, qk="fp8")),
        "decode, BF16 cache": (BF16, partial(decode, cache=BF16)),
        "decode, FP8 cache, per token": (BF16, partial(decode, cache=fp8, names="k_scale v_scale")),
    }
    rows, cases = [], inputs()
    for mode, (dtype, run) in modes.items():
        rows.append([mode])
        for qkv in cases.values():
            exact, out = torch.empty_like(qkv[0], dtype=torch.float64), run(*qkv.to(dtype))
            reference(exact, *qkv.to(dtype), (None, None), True, SIZE**-0.5, None, False)
            exact = exact[:, -out.shape[1] :]
            rows[-1].append(f"{(out - exact).norm() / exact.norm():.1e}")
    print(markdown_table(["mode", *cases], rows))


if __name__ == "__main__":
    main()
