"""Hopper's decode kernel as dispatch sees it."""

from dataclasses import dataclass

import tvm_ffi

from cutegemm.common.host.launch import address
from cutegemm.common.host.memory_bound import cache_strides, scale_arguments
from cutegemm.core.attention import DecodeArgs, DecodeProblem, fills_gpu
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch, LayoutLaunch
from cutegemm.formats.numeric import ceil_div, itemsize
from cutegemm.jit.cache import load

HEAD_DIM = 128
BLOCK_KEYS = 16  # the keys that a warp takes in one iteration
MAX_QUERIES = 8  # for one KV head, over all positions
BYTES_IN_FLIGHT = 64 * 1024  # on one SM; memory is slower with more, and with fewer
FP8_CACHES = "float8_e4m3fn", "float8_e5m2"


@dataclass(frozen=True)
class Sm90DecodeConfig:
    ctas_per_sm: int

    def __str__(self) -> str:
        return f"ctas_per_sm={self.ctas_per_sm}"


@dataclass(frozen=True)
class Sm90DecodeSpec:
    dtype: str
    cache_dtype: str
    ctas_per_sm: int

    @property
    def is_fp8(self) -> bool:
        return self.cache_dtype in FP8_CACHES

    @property
    def itemsize(self) -> int:
        return itemsize(self.cache_dtype)

    @property
    def warps(self) -> int:
        return BYTES_IN_FLIGHT // (2 * BLOCK_KEYS * HEAD_DIM * self.itemsize * self.ctas_per_sm)


class Sm90Decode(Kernel[DecodeProblem, Sm90DecodeConfig, DecodeArgs]):
    name, problem_type = "sm90.decode", DecodeProblem

    def refusal(self, problem: DecodeProblem, gpu: Gpu) -> str | None:
        page_size = problem.page_size
        if gpu.arch != "sm90":
            return f"it needs an sm90 GPU, not {gpu.arch}"
        if problem.head_dim != HEAD_DIM or problem.queries > MAX_QUERIES:
            return f"it needs D = {HEAD_DIM}, and at most {MAX_QUERIES} queries for each KV head"
        if problem.options:
            return f"it does not take {problem.options}"
        if page_size and (page_size < BLOCK_KEYS or page_size.bit_count() != 1):
            return f"it needs a page size that is a power of two, and at least {BLOCK_KEYS}"
        if "fnuz" in problem.cache_dtype or not problem.fp32_scales_only:
            return "it takes no fnuz cache, no shift, and only FP32 scales"
        if not problem.aligned:
            return "it needs every row of q and the cache to start on 16 bytes"
        return None

    def candidates(self, problem: DecodeProblem, gpu: Gpu) -> list[Sm90DecodeConfig]:
        """Half-size CTAs come first where whole ones would leave a tenth of the SMs idle."""
        order = (1, 2) if fills_gpu(problem.batch * problem.kv_heads, gpu.sms) else (2, 1)
        return [Sm90DecodeConfig(count) for count in order]

    def family(self, problem: DecodeProblem, config: Sm90DecodeConfig) -> str:
        return f"{self.name}, {problem.dtype}, {problem.cache_dtype} cache"

    def spec(self, problem: DecodeProblem, config: Sm90DecodeConfig) -> Sm90DecodeSpec:
        return Sm90DecodeSpec(problem.dtype, problem.cache_dtype, config.ctas_per_sm)

    def builds(self, problem: DecodeProblem, config: Sm90DecodeConfig, gpu: Gpu) -> list[Build]:
        return [
            Build(self.name, "cutegemm.sm90.decode.kernel", self.spec(problem, config), gpu.target)
        ]

    def bind(
        self, problem: DecodeProblem, config: Sm90DecodeConfig, gpu: Gpu
    ) -> Launch[DecodeArgs]:
        run = load(*self.builds(problem, config, gpu)).run
        cta_keys = self.spec(problem, config).warps * BLOCK_KEYS
        batch, kv_heads = problem.batch, problem.kv_heads
        most_splits = gpu.sms * config.ctas_per_sm // (batch * kv_heads)
        page_bits = problem.page_size.bit_length() - 1 if problem.page_size else 31

        def prepare(like: DecodeArgs) -> Launch[DecodeArgs]:
            (_, positions, heads, _), table = like.q.shape, like.block_table
            capacity, group = like.k.capacity(table), heads // kv_heads
            splits, allocate_workspace = like.plan_splits(min(most_splits, capacity // cta_keys))
            inverse_group = ceil_div(256, group)
            pages = like.k.data.shape[0], page_bits
            shape = batch, positions, kv_heads, group, inverse_group, *pages, capacity, splits
            strides = like.q.stride()[:3], *cache_strides(like.k), *cache_strides(like.v)
            layout = tvm_ffi.convert((*strides, 0 if table is None else table.stride(0), shape))

            def launch(args: DecodeArgs) -> None:
                out, q, k, v, lengths, table, scale, _ = args
                (k_scales, k_scale), (v_scales, v_scale) = scale_arguments(k), scale_arguments(v)
                workspace = allocate_workspace()
                run(
                    out, address(workspace), q.data_ptr(), k.data.data_ptr(), k_scales,
                    v.data.data_ptr(), v_scales, lengths.data_ptr(), address(table),
                    scale * k_scale, v_scale, layout,
                )  # fmt: skip

            return launch

        return LayoutLaunch(prepare)
