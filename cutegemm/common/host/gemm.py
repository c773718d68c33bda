"""A CuTe GEMM as dispatch sees it. Each back end adds its configs, its spec and their cost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from math import prod
from typing import ClassVar, Literal, TypeAlias, TypeVar

from cutegemm.common.host import extensions, launch, limits
from cutegemm.common.host.grid import Clusters, Grid, plan_grid, plan_stream_k, raster_group
from cutegemm.common.host.spec import (
    FLAG_BYTES,
    GemmConfig,
    GemmSpec,
    MmaSyncConfig,
    MmaSyncSpec,
    OperandSpec,
)
from cutegemm.core.build import Build
from cutegemm.core.clusters import MAX_CLUSTER
from cutegemm.core.gemm import (
    FP8_PROMOTION,
    GemmArgs,
    GemmProblem,
    ScaleRange,
    is_weight_only,
    range_end,
)
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Copy, Kernel, Launch, copy_of
from cutegemm.formats.numeric import ceil_div

MAX_MMA_SYNC_STAGES = 6
# How many powers of two below the largest scale a 4-bit weight keeps all its bits, in each dtype.
RELATIVE_EXPONENTS = {"float8": 11, "float16": 22, "bfloat16": 64}
FOLDED_INT4_EXPONENTS = 9  # below that, a code of 1 times its scale is subnormal in E4M3
# Of a memory-bound kernel beside the GEMM. Its launch also costs the host, and so loses a near tie.
STEP_US, STEP_BYTES_PER_US = 2.1, 2.5e6
OUTPUT_STEP_US = 2.6  # the host also allocates an FP32 result for it

ConfigT = TypeVar("ConfigT", bound=GemmConfig)
Ranking: TypeAlias = dict[int, tuple[float, ConfigT]]  # by M: the lowest estimate, and its config


@lru_cache(1024)
def _rankings(kernel: "CuteGemm", layer: GemmProblem, gpu: Gpu) -> Ranking:
    return {}


@dataclass(frozen=True)
class CuteGemm(Kernel[GemmProblem, ConfigT, GemmArgs]):
    name: str
    kind: Literal["wide", "skinny", "weight_only", "block_scaled"]
    extension: Literal["low_rank", "grouped", "ragged_k"] | None = None  # of its problems
    native_on: tuple[str, ...] = ()  # the GPUs that it was written for

    problem_type = GemmProblem
    module: ClassVar[str]  # the module that holds the DSL code
    also_runs_on: ClassVar[tuple[str, ...]] = ()
    persistent: ClassVar[bool] = True
    has_tf32: ClassVar[bool] = False
    sums_pairs: ClassVar[bool] = False

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        """Why this back end cannot serve a problem that the shared rules allow."""
        return None

    def configs(self, problem: GemmProblem, gpu: Gpu) -> Iterable[ConfigT]:
        """Its configs for the problem, before any splitting of K."""
        raise NotImplementedError

    def spec(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> GemmSpec:
        raise NotImplementedError

    def launch_us(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> float:
        """The estimated time of one launch."""
        raise NotImplementedError

    def can_split(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> bool:
        """Whether the config's splits of K fit in one cluster, and have idle SMs to fill."""
        splits = config.split_k
        return (
            gpu.fits_cluster(prod(config.cluster) * splits)
            and self.grid(problem, config, gpu).suits_split(splits)
            and self.spec(problem, config, gpu).can_split(splits)
        )

    def workspace_bytes(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> int:
        """The global memory that one launch needs for partial accumulators."""
        if (stream_k := plan_stream_k(problem, config, gpu)).parts == 1:
            return 0
        spec = self.spec(problem, config, gpu)
        part_bytes = 4 * spec.tile[0] * spec.tile[1] + FLAG_BYTES * spec.acc_warps
        return stream_k.tiles * spec.cluster_size * stream_k.parts * part_bytes

    def quantizes_a(self, problem: GemmProblem, config: ConfigT) -> bool:
        """Whether the kernel takes the problem's `unquantized_a` as it is."""
        return False

    def rank(self, problem: GemmProblem, gpu: Gpu) -> Ranking[ConfigT]:
        """The best config for this M, and for any other ends of ranges that come cheaply."""
        return {problem.m: super().best(problem, gpu)}

    # The rest is the same in every back end.

    @property
    def tile_kinds(self) -> list[str]:
        """One kernel serves an extension in either orientation."""
        return ["wide", "skinny"] if self.extension and self.kind == "wide" else [self.kind]

    def is_native(self, gpu: Gpu) -> bool:
        return gpu.arch in self.native_on

    def is_first_choice(self, problem: GemmProblem, gpu: Gpu) -> bool:
        """There is no gain in dequantising what the block-scaled MMA takes as it is."""
        has_mma = problem.has_block_scaled_mma and gpu.has_scaled_mma
        return self.is_native(gpu) and not (has_mma and self.kind == "weight_only")

    def family(self, problem: GemmProblem, config: ConfigT) -> str | None:
        formats = f"{problem.a.format} x {problem.b.format}"
        features = {
            "clustered": config.cluster != (1, 1),
            "stream-K": config.stream_k,
            "split K": config.split_k > 1,
            "run-time width": config.widths,
            "hybrid": config.tile_m > 64 and config.tile_m % 64,
            "gated": problem.gated,
            "residual": problem.residual,
            "batched": problem.batches,
            "masked rows": problem.experts and problem.experts.masked,
            f"to {problem.out_format}": problem.out_format,
            "quantising a": problem.unquantized_a,
            "unaligned out": not limits.has_aligned_out(problem),
            "rounded": config.rounded,
            "summed": problem.pair_weights,
            "swizzled": self.kind == "block_scaled" and limits.has_tma_scales(problem),
        }
        return ", ".join([self.name, formats, *(word for word, x in features.items() if x)])

    def refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        a, b = problem.a, problem.b
        if gpu.arch not in self.native_on + self.also_runs_on:
            return f"it needs an {' or '.join(self.native_on)} GPU, not {gpu.arch}"
        if problem.extension != self.extension:
            return f"it serves {self.extension or 'plain'} products only".replace("_", "-")
        has_tf32 = self.has_tf32 and not self.extension
        if a.dtype == "float32" and has_tf32 and not problem.tf32:
            return "it has only TF32, which torch.set_float32_matmul_precision does not allow"
        if (a.dtype == "float32" and not has_tf32) or "fnuz" in a.dtype + b.dtype:
            return f"it has no MMA for {a.dtype} x {b.dtype}"
        if problem.may_overflow_int32:
            return "its INT32 accumulators could overflow at this K"
        if (problem.batches or problem.extension) and self._dequantizes_a(problem):
            return f"it dequantises {a.format} for one product at a time, not for a batch"
        if self.kind == "block_scaled":
            if not problem.has_block_scaled_mma:
                return "it needs MX or NVFP4 operands, and a that is at least as wide as b"
        elif a.descriptor.microscaled or is_weight_only(a, b):
            if self.kind != "weight_only":
                return "it does not dequantise b"
            if b.descriptor.microscaled and problem.has_fp8_a and a.group not in (0, FP8_PROMOTION):
                return f"it takes {b.format} with FP8 groups of {FP8_PROMOTION} only"
        elif self.kind == "weight_only":
            return "it needs a quantised b to dequantise"
        if problem.pair_weights and not self.sums_pairs:
            return "it does not add up the experts of a token"
        own = self.mma_refusal(problem, gpu) or extensions.refusal(problem)
        return own or limits.refusal(limits.lowered(problem))

    def fused(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> GemmProblem:
        problem = limits.lowered(problem)
        if problem.unquantized_a and not self.quantizes_a(problem, config):
            problem = problem.with_quantized_a()
        if problem.out_format and not self.spec(self.launched(problem), config, gpu).out_format:
            return problem.with_fp32_out()
        return problem

    def scale_range(self, problem: GemmProblem, config: ConfigT) -> ScaleRange | None:
        """The dtype of `a` limits scales that are taken relative to the largest near them."""
        if self.kind != "weight_only":
            return None
        if problem.has_fp8_a and problem.b.descriptor.microscaled:
            return ScaleRange(RELATIVE_EXPONENTS["float8"], 0 if config.rounded else FP8_PROMOTION)
        dtype = self.launched(problem).a.dtype  # an MX `a` is dequantised first
        if config.rounded and problem.has_fp8_a:
            return ScaleRange(FOLDED_INT4_EXPONENTS, 0)
        if config.rounded and (problem.b.descriptor.microscaled or dtype == "float16"):
            return ScaleRange(RELATIVE_EXPONENTS[dtype], 0)
        return None

    def unfused_us(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> float:
        """What the separate quantiser costs, after a tile that cannot quantise its result."""
        if not problem.out_format or self.spec(problem, config, gpu).out_format:
            return 0.0
        return OUTPUT_STEP_US + 8 * prod(problem.out_shape) / STEP_BYTES_PER_US

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[ConfigT]:
        problem = self.launched(problem)
        return [x for tile in self._tiles(problem, gpu) for x in self._splits(problem, tile, gpu)]

    def named(self, problem: GemmProblem, text: str, gpu: Gpu) -> list[ConfigT]:
        problem = self.launched(problem)
        tiles = (tile for tile in self._tiles(problem, gpu) if text.startswith(str(tile)))
        found = (x for tile in tiles for x in self._splits(problem, tile, gpu) if str(x) == text)
        return list(islice(found, 1))

    def _tiles(self, problem: GemmProblem, gpu: Gpu) -> list[ConfigT]:
        suited = extensions.suited(problem, self.configs(problem, gpu))
        return [config for config in suited if gpu.fits_cluster(prod(config.cluster))]

    def _splits(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> Iterator[ConfigT]:
        yield config
        if problem.batch_invariant:
            return  # splits change the order of summation, and how many of them pay depends on M
        most = ceil_div(problem.k, self.spec(problem, config, gpu).split_k_multiple)
        for count in range(2, min(most, MAX_CLUSTER) + 1):
            if self.can_split(problem, split := replace(config, split_k=count), gpu):
                yield split

    def best(self, problem: GemmProblem, gpu: Gpu) -> tuple[float, ConfigT]:
        """It is decided once for each range of M. A config that serves its end serves all of it."""
        batch = self.launched(problem)
        end, ranking = range_end(batch.m), _rankings(self, batch.without_m(), gpu)
        if end not in ranking:
            ranking.update(self.rank(replace(batch, m=end), gpu))
        microseconds, config = ranking[end]
        return microseconds * problem.m / batch.m, config

    def estimate_us(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> float:
        batch = self.launched(problem)
        plain = (
            extensions.as_one_product(batch, Clusters.of(config, gpu)) if batch.experts else batch
        )
        microseconds = self.launch_us(plain, config, gpu) + self.unfused_us(batch, config, gpu)
        return microseconds * problem.m / batch.m

    def grid(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> Grid:
        return plan_grid(problem, config, gpu, self.persistent)

    def builds(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> list[Build]:
        spec = self.spec(self.launched(problem), config, gpu)
        gemm = Build(self.name, self.module, spec, gpu.target)
        if not self._dequantizes_a(problem):
            return [gemm]
        a = OperandSpec.of(
            replace(problem.a, global_scale=False, global_stride=None), dequantized=True
        )
        name, module = f"{self.back_end}.dequant", "cutegemm.common.kernels.dequant"
        return [Build(name, module, (a, spec.has_fp8_cvt), gpu.target), gemm]

    def copies(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> list[Copy]:
        batch = self.launched(problem)
        a_bytes = 2 * batch.m * batch.k * self._dequantizes_a(problem)
        sums = copy_of("partial sums", nbytes=self.workspace_bytes(batch, config, gpu))
        return [x for x in (copy_of("a", "dequantised to BF16", a_bytes), sums) if x.nbytes]

    def bind(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> Launch[GemmArgs]:
        *dequant, gemm = self.builds(problem, config, gpu)

        def bind_gemm(part: GemmProblem) -> Launch[GemmArgs]:
            return launch.FfiGemm(gemm, part, self.schedule(part, config, gpu))

        if dequant:
            return launch.bind_dequant_then_gemm(dequant[0], problem, bind_gemm)
        return bind_gemm(problem)

    def schedule(self, problem: GemmProblem, config: ConfigT, gpu: Gpu) -> launch.Schedule:
        height = Clusters.of(config, gpu).m
        end = height * ceil_div(problem.m, height)
        return launch.Schedule(
            self.grid(problem, config, gpu).ctas,
            config.split_k,
            config.tile_n,
            raster_group(problem, config, gpu),
            self.workspace_bytes(problem, config, gpu),
            range(0) if problem.batches else range(end - height + 1, end + 1),
            plan_stream_k(problem, config, gpu),
        )

    def launched(self, problem: GemmProblem) -> GemmProblem:
        """What one launch of the GEMM computes."""
        problem = limits.lowered(problem)
        return launch.after_dequant(problem) if self._dequantizes_a(problem) else problem

    def _dequantizes_a(self, problem: GemmProblem) -> bool:
        return self.kind == "weight_only" and problem.a.descriptor.microscaled


class MmaSyncGemm(CuteGemm[MmaSyncConfig]):
    """What the back ends that multiply with `mma.sync` share."""

    def tiles(self, problem: GemmProblem, gpu: Gpu) -> list[MmaSyncConfig]:
        """Here `tile_k` counts bytes, except in weight-only kernels, where it counts values."""
        raise NotImplementedError

    def spec(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> MmaSyncSpec:
        raise NotImplementedError

    def smem_kib(self, gpu: Gpu) -> int:
        return gpu.shared_kib

    def configs(self, problem: GemmProblem, gpu: Gpu) -> Iterator[MmaSyncConfig]:
        """Each tile that fits, with as many stages as fit."""
        for tile in self.tiles(problem, gpu):
            if self.kind != "weight_only":
                tile = replace(tile, tile_k=tile.tile_k * 8 // problem.a.bits)
            # The driver keeps 1 KiB of an SM's shared memory for each CTA.
            available = 1024 * (self.smem_kib(gpu) + 1) // tile.ctas_per_sm - 1024
            for stages in range(MAX_MMA_SYNC_STAGES, 1, -1):
                config = replace(tile, stages=stages)
                if self.spec(problem, config, gpu).smem_bytes <= available:
                    yield config
                    break
