"""Hopper's attention kernel as dispatch sees it."""

from collections.abc import Callable
from dataclasses import dataclass

import tvm_ffi

from cutegemm.common.host.launch import address, ensure_context
from cutegemm.core.attention import (
    AttentionArgs,
    AttentionProblem,
    KeyQuantizer,
    heads_in_l2,
    quantized_keys_like,
    tma_strides,
)
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch, LayoutLaunch
from cutegemm.jit.cache import load

BLOCK = 128  # the queries, and the keys, in a tile
HEAD_DIM = 128
QK_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class Sm90AttentionSpec:
    dtype: str
    qk_dtype: str  # of the operands of Q @ K.T


@dataclass(frozen=True)
class Sm90Attention(Kernel[AttentionProblem, None, AttentionArgs]):
    # This prepares a quantiser of the keys, for blocks of a given size. Triton supplies it.
    prepare_keys: Callable[[AttentionArgs, int, Gpu], KeyQuantizer]

    name, problem_type = "sm90.attention", AttentionProblem

    def refusal(self, problem: AttentionProblem, gpu: Gpu) -> str | None:
        if gpu.arch != "sm90":
            return f"it needs an sm90 GPU, not {gpu.arch}"
        if problem.head_dim != HEAD_DIM:
            return f"it needs a head size of {HEAD_DIM}"
        if problem.options:
            return f"it does not take {problem.options}"
        if problem.packed or not problem.positive_scale:
            return "it needs a scale above zero, and no cu_seqlens"
        return None if problem.aligned else "it needs every row of q, k and v to start on 16 bytes"

    def family(self, problem: AttentionProblem, config: None) -> str:
        return f"{self.name}, {problem.dtype}, qk={problem.qk}"

    def builds(self, problem: AttentionProblem, config: None, gpu: Gpu) -> list[Build]:
        spec = Sm90AttentionSpec(
            problem.dtype, QK_DTYPES[problem.qk] if problem.qk else problem.dtype
        )
        return [Build(self.name, "cutegemm.sm90.attention.kernel", spec, gpu.target)]

    def copies(self, problem: AttentionProblem, config: None, gpu: Gpu) -> list[str]:
        return [f"k, quantised to {problem.qk}"] if problem.qk else []

    def bind(self, problem: AttentionProblem, config: None, gpu: Gpu) -> Launch[AttentionArgs]:
        run = load(*self.builds(problem, config, gpu)).run

        def prepare(like: AttentionArgs) -> Launch[AttentionArgs]:
            q, k, v = like.q, like.k, like.v
            (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
            diagonal = keys - queries if like.causal else keys
            shape = batch, queries, keys, heads, kv_heads, diagonal, heads_in_l2(q, k)
            quantize_keys = self.prepare_keys(like, BLOCK, gpu) if problem.qk else None
            k = quantized_keys_like(k) if problem.qk else k
            layout = tvm_ffi.convert((*map(tma_strides, (q, k, v)), shape))

            def launch(args: AttentionArgs) -> None:
                k, k_scales, _ = quantize_keys(args) if quantize_keys else (args.k, None, None)
                ensure_context()
                run(
                    args.out, args.q.data_ptr(), k.data_ptr(), args.v.data_ptr(), address(k_scales),
                    args.scale, layout,
                )  # fmt: skip

            return launch

        return LayoutLaunch(prepare)
