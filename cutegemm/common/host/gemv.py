"""The kernel for 4-bit weights and a few rows, as dispatch sees it."""

from dataclasses import dataclass, replace
from typing import cast

from cutegemm.common.host.cost import bandwidth_of
from cutegemm.common.host.gemm import CuteGemm
from cutegemm.common.host.grid import Grid
from cutegemm.common.host.spec import GemmConfig, GemmSpec
from cutegemm.core.gemm import GemmProblem, Scale
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div, itemsize

CHUNK = 128  # the values of K that a warp loads at a time, which is 16 bytes for each lane
LANE_K = 32
SUMMING_WARPS = 16  # in a CTA that takes all the experts of a token
LAUNCH_US, K_TILE_US, BYTES_PER_US = 1.3, 0.9, 3.0e6
SIXTEEN_ROW_US = 1.6, 2.05  # for a K tile, with one CTA on an SM and with two
# Each cost is a share of the time. Promotion doubles that of a further row.
ROW_COST = 0.017
# With several groups in a chunk: rounding a scale of `a`'s dtype into the weight, or any other.
ROUNDING_COST, WIDE_ROUNDING_COST = 0.03, 0.14
STAGING_COST, ZERO_POINT_COST = 0.08, 0.3  # or else summing the groups apart


@dataclass(frozen=True)
class GemvConfig(GemmConfig):
    @staticmethod
    def with_warps(warps: int) -> "GemvConfig":
        # Many warps with one load each in flight are faster than fewer warps with more.
        return GemvConfig(16, 8, warps * CHUNK, swap_ab=True, ctas_per_sm=32 // warps)

    @property
    def warps(self) -> int:
        """They take chunks of K in turn."""
        return self.tile_k // CHUNK


SIXTEEN_ROWS = GemvConfig(32, 16, 8 * CHUNK, swap_ab=True, ctas_per_sm=2)


@dataclass(frozen=True)
class Gemv(CuteGemm[GemvConfig]):
    """It needs only `mma.sync`, so each back end has one."""

    module, persistent, sums_pairs = "cutegemm.common.kernels.gemv.kernel", False, True

    @staticmethod
    def beside(gemm: CuteGemm) -> tuple["Gemv", "Gemv"]:
        return (
            Gemv(f"{gemm.back_end}.gemv", "weight_only", None, gemm.native_on),
            Gemv(f"{gemm.back_end}.grouped_gemv", "weight_only", "grouped", gemm.native_on),
        )

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        a, format, scale = self.launched(problem).a, problem.b.descriptor, problem.b.scale
        if format.packing != 2 or a.bits != 16:
            return "it needs 4-bit weights and 16-bit activations"
        if problem.batches:
            return "it serves one product, not a batch"
        if problem.experts and not problem.experts.id_dtype:
            return "it serves only the few pairs that `moe` does not sort"
        if problem.pair_weights and problem.pair_weights.top_k > SUMMING_WARPS:
            return f"it adds up at most {SUMMING_WARPS} experts of a token"
        if (problem.m > 16 and not problem.experts) or problem.batch_invariant:
            return "it serves up to 16 rows, and so is not batch-invariant"
        if not (a.is_k_major and scale):
            return "it needs a contiguous along K"
        if a.dtype not in format.scales_exactly_in and problem.k % CHUNK:
            return f"it needs K to be a multiple of {CHUNK}, where the accumulators take the scales"
        if not format.microscaled:
            return None
        if not (scale.aligned and scale.strides[1] == 1):
            return "it needs the scales contiguous along K"
        if problem.k % LANE_K or scale.strides[0] % (LANE_K // scale.group):
            return f"it needs whole, aligned runs of scales for {LANE_K} values of K"
        return None

    def configs(self, problem: GemmProblem, gpu: Gpu) -> list[GemvConfig]:
        """Several groups in a chunk may be quicker to round into the weight than to sum apart."""
        found = self._by_size(problem, gpu)
        rounds = problem.can_round_weight and problem.a.dtype == "bfloat16"
        if rounds and 0 < problem.promote_k() < CHUNK:
            return found + [replace(config, rounded=True) for config in found]
        return found

    def _by_size(self, problem: GemmProblem, gpu: Gpu) -> list[GemvConfig]:
        small, medium, large = map(GemvConfig.with_warps, (4, 8, SUMMING_WARPS))
        if gpu.arch != "sm90":  # two on an SM would spill
            large = replace(large, ctas_per_sm=1)
        if problem.pair_weights:  # with an SM for each CTA, more warps keep more loads in flight
            is_alone = gpu.arch == "sm90" and self.grid(problem, large, gpu).tiles <= gpu.sms
            return [GemvConfig.with_warps(2 * SUMMING_WARPS) if is_alone else large]
        if problem.experts:
            return [small, medium]
        if problem.m > 8:
            return [SIXTEEN_ROWS]
        if self.grid(problem, large, gpu).waves == 1:
            return [medium, large]
        return [small, medium] if self.grid(problem, small, gpu).waves > 1 else [medium]

    def spec(self, problem: GemmProblem, config: GemvConfig, gpu: Gpu) -> GemmSpec:
        options = {"has_fp8_cvt": gpu.has_fp8, "has_pdl": gpu.has_pdl}
        return GemmSpec.of(problem, config, 0 if config.rounded else problem.promote_k(), **options)

    def grid(self, problem: GemmProblem, config: GemvConfig, gpu: Gpu) -> Grid:
        if problem.experts:  # each row of the output has tiles of its own
            problem = replace(problem, m=problem.out_shape[0] * config.tile_n, experts=None)
        return super().grid(problem, config, gpu)

    def can_split(self, problem: GemmProblem, config: GemvConfig, gpu: Gpu) -> bool:
        return False

    def launch_us(self, problem: GemmProblem, config: GemvConfig, gpu: Gpu) -> float:
        waves = max(problem.n / (config.tile_m * gpu.sms * config.ctas_per_sm), 1)
        waiting = K_TILE_US * waves * ceil_div(problem.k, config.tile_k)
        if config.tile_n == SIXTEEN_ROWS.tile_n:  # its instructions take longer than its loads
            grid = self.grid(problem, config, gpu)
            waiting = (
                SIXTEEN_ROW_US[grid.ctas_per_sm - 1]
                * grid.waves
                * ceil_div(problem.k, config.tile_k)
            )
        scale = cast(Scale, problem.b.scale)
        scale_bytes = (itemsize(scale.dtype) + problem.b.zero_point) / (scale.group or problem.k)
        reading = problem.n * problem.k * (0.5 + scale_bytes) / BYTES_PER_US
        if gpu.arch != "sm90":  # it then competes with `roofline_us`, and so must count alike
            reading = problem.moved_bits / (8e3 * bandwidth_of(gpu))
        rows = 0 if self.extension or config.tile_n > 8 else problem.m - 1
        extra = ROW_COST * rows * (2 if problem.promote_k() else 1)
        if config.rounded:
            is_narrow = scale.dtype == problem.a.dtype
            extra = ROW_COST * rows + (ROUNDING_COST if is_narrow else WIDE_ROUNDING_COST)
        elif 0 < problem.promote_k() < CHUNK:
            extra = ROW_COST * rows / 3 + STAGING_COST + ZERO_POINT_COST * problem.b.zero_point
        return float(LAUNCH_US + (waiting**4 + reading**4) ** 0.25 * (1 + extra))
