"""Hopper's attention kernel as dispatch sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from cutegemm.common.host.launch import address, ensure_context
from cutegemm.core.attention import AttentionArgs, AttentionProblem, heads_in_l2, tma_strides
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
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
    # This gives the 8-bit keys and their scales, for blocks of a given size. Triton supplies it.
    quantize_keys: Callable[[AttentionArgs, int, Gpu], tuple[Tensor, Tensor]]

    name, problem_type = "sm90.attention", AttentionProblem

    def refusal(self, problem: AttentionProblem, gpu: Gpu) -> str | None:
        if gpu.arch != "sm90":
            return f"it needs an sm90 GPU, not {gpu.arch}"
        if problem.head_dim != HEAD_DIM:
            return f"it needs a head size of {HEAD_DIM}"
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
        run = load(*self.builds(problem, config, gpu))

        def launch(args: AttentionArgs) -> None:
            q, k, k_scales = args.q, args.k, None
            if problem.qk:
                k, k_scales = self.quantize_keys(args, BLOCK, gpu)
            (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
            diagonal = keys - queries if args.causal else keys
            shape = batch, queries, keys, heads, kv_heads, diagonal, heads_in_l2(q, k)
            inputs = [(x.data_ptr(), *tma_strides(x)) for x in (q, k, args.v)]
            ensure_context()
            run(args.out.view(-1, heads * HEAD_DIM), *inputs, address(k_scales), args.scale, shape)

        return launch
