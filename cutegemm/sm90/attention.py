"""Hopper's attention kernel on the host. Tensors are `[B, S, H, D]`."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.native.heads import heads_together, tma_strides
from cutegemm.native.launch import ensure_context

BLOCK = SIZE = 128  # queries and keys in a tile, and the head size
NARROW = {"int8": "int8", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class Variant:
    dtype: str
    qk_dtype: str


def serves(q: Tensor, k: Tensor, v: Tensor, gpu: Gpu) -> bool:
    return gpu.arch == "sm90" and q.shape[3] == SIZE and all(map(tma_strides, (q, k, v)))


def build(dtype: str, qk: str | None, gpu: Gpu) -> Build:
    variant = Variant(dtype, NARROW[qk] if qk else dtype)
    return Build("sm90.attention", "cutegemm.sm90.attention_kernel", variant, gpu.target)


def builds(gpu: Gpu) -> list[Build]:
    return [build(*each, gpu) for each in product(("bfloat16", "float16"), (None, *NARROW))]


def launch(
    run: Any, out: Tensor, q: Tensor, k: Tensor, k_scales: Tensor | None, v: Tensor, causal: bool,
    scale: float,
) -> None:  # fmt: skip
    (batches, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    reach = keys - queries if causal else keys  # the last key that the first query sees
    sizes = batches, queries, keys, heads, kv_heads, reach, heads_together(q, k)
    ensure_context()
    run(
        out.view(-1, heads * SIZE), *((x.data_ptr(), *tma_strides(x)) for x in (q, k, v)),
        0 if k_scales is None else k_scales.data_ptr(), scale, sizes,
    )  # fmt: skip
