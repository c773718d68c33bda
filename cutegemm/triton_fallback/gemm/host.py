"""The Triton GEMM and an operand's copy, for dispatch."""

from dataclasses import astuple, dataclass, replace
from math import gcd

import torch
from torch import Tensor

from cutegemm.common.host.launch import ensure_context
from cutegemm.core.gemm import FP8_PROMOTION, GemmArgs, GemmProblem, OperandType
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Copy, Kernel, Launch, copy_of
from cutegemm.core.memory_bound import CopyArgs, CopyProblem
from cutegemm.formats.numeric import ceil_div, next_power_of_two, with_dtype
from cutegemm.formats.operand import Operand
from cutegemm.stages import Bias, Residual
from cutegemm.triton_fallback.gemm.config import (
    TritonGemmConfig,
    configs,
    has_tma,
    operand_specs,
    promotes_fp8,
    tile_count,
    unroll_of,
    with_fnuz_copies,
)
from cutegemm.triton_fallback.host import (
    Launcher,
    TritonKernel,
    argument_dtype,
    as_argument,
    fp32_precision,
    strides_of,
    triton_launch,
)

XCDS = {"gfx942": 8, "gfx950": 8}  # the dies of an AMD GPU
COPY_TILE = 64


@dataclass(frozen=True)
class TritonGemmSpec:
    """What the kernel is compiled for, beside its operands."""

    tile_m: int
    tile_n: int
    tile_k: int
    tma: bool
    unroll: int
    ragged: bool  # the last K tile reaches past K
    k_multiple: int  # a power of two that divides K
    acc_dtype: str
    promote_k: int | None  # the values of K between additions of FP8 accumulators into FP32
    xcds: int
    activation: str | None
    gated: bool
    interleaved: bool
    extension: str | None
    groups: int  # a power of two above the number of experts
    unsorted: bool  # each row is a group
    masked_rows: bool  # as in `Experts`


class TritonGemm(Kernel[GemmProblem, TritonGemmConfig, GemmArgs]):
    name, problem_type, is_fallback = "triton_fallback.gemm", GemmProblem, True

    def refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if gpu.vendor == "cpu":
            return "it needs a GPU"
        if "fnuz" in problem.a.dtype + problem.b.dtype and gpu.arch != "gfx942":
            return "only gfx942 has fnuz FP8; convert to float8_e4m3fn or float8_e5m2"
        return None

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[TritonGemmConfig]:
        return configs(problem, gpu)

    def fused(self, problem: GemmProblem, config: TritonGemmConfig, gpu: Gpu) -> GemmProblem:
        problem = with_fnuz_copies(problem.with_quantized_a(), gpu)
        if problem.out_format or problem.pair_weights:
            return replace(problem, pair_weights=None).with_fp32_out()
        return problem

    def family(self, problem: GemmProblem, config: TritonGemmConfig) -> str:
        features = {
            str(problem.extension).replace("_", "-"): problem.extension,
            f"{config.tile_m}x{config.tile_n}" if config.split_k == 1 else "split K": True,
            "gated": problem.gated,
            "batched": problem.batches,
        }
        formats = f"{problem.a.format} x {problem.b.format}"
        return ", ".join([self.name, formats, *(x for x in features if features[x])])

    def copies(self, problem: GemmProblem, config: TritonGemmConfig, gpu: Gpu) -> list[Copy]:
        size = 4 * config.split_k * problem.m * problem.n
        return [copy_of("partial sums", nbytes=size)] * (config.split_k > 1)

    def bind(self, problem: GemmProblem, config: TritonGemmConfig, gpu: Gpu) -> Launch[GemmArgs]:
        return triton_launch(lambda _: _prepare(problem, config, gpu), problem.a.dtype, gpu)


def _prepare(problem: GemmProblem, config: TritonGemmConfig, gpu: Gpu) -> Launch[GemmArgs]:
    from triton.tools.tensor_descriptor import TensorDescriptor

    from cutegemm.triton_fallback.gemm.kernel import gemm, reduce_splits

    tiles, splits, spec = tile_count(problem, config), config.split_k, _spec(problem, config, gpu)
    spec_a, spec_b = operand_specs(problem, gpu)
    # The residual's pitch follows the output's strides.
    out_strides = *problem.out_strides, problem.residual.strides[0] if problem.residual else 0
    shared = (
        strides_of(problem.a),
        strides_of(problem.b),
        out_strides,
        problem.bias_stride,
        spec_a,
        spec_b,
        spec,
    )
    (dtype_a, scale_a), (dtype_b, scale_b) = (
        map(argument_dtype, x.dtypes) for x in (problem.a, problem.b)
    )
    scale_dtypes = scale_a, scale_b, torch.float32, torch.float32
    multiply = Launcher(
        gemm,
        (tiles, splits),
        problem.batches and tuple(map(astuple, problem.stacks)),
        problem.m,
        problem.n,
        problem.k,
        _k_tiles(problem, config),
        problem.top_k,
        *shared,
        fp32_precision(gpu) if problem.a.dtype == "float32" else "ieee",
        **compiler_options(config, gpu),
    ).taking(None, dtype_a, dtype_b, *scale_dtypes, torch.uint8)
    reduce = Launcher(reduce_splits, (tiles,), splits, problem.m, problem.n, *shared)
    reduce = reduce.taking(None, *scale_dtypes)
    acc_dtype = torch.int32 if _sums_integers(problem) else torch.float32

    def describe(x: Operand, operand: OperandType, rows: int, tile_rows: int) -> TensorDescriptor:
        data = with_dtype(x.data, operand.dtypes[0])
        return TensorDescriptor(
            data, [rows, problem.k], list(operand.strides), [tile_rows, config.tile_k]
        )

    def launch(args: GemmArgs) -> None:
        out, a, b = args.out, args.a, args.b
        data = a.data, b.data
        if spec.tma:
            ensure_context()
            data = (
                describe(a, problem.a, problem.m, config.tile_m),
                describe(b, problem.b, problem.n, config.tile_n),
            )
        scales = as_argument(a.scale), as_argument(b.scale), a.global_scale, b.global_scale
        bias = residual = None
        for stage in args.after:
            bias = stage.bias if type(stage) is Bias else bias
            residual = stage.residual if type(stage) is Residual else residual
        parts = splits, problem.m, problem.n
        workspace = out.new_empty(parts, dtype=acc_dtype) if splits > 1 else None
        low_rank: tuple | None = None
        experts: tuple | Tensor | None = None
        if problem.low_rank and args.low_rank:
            rank = problem.low_rank.rank
            low_rank = *args.low_rank, rank, (rank, 1) if problem.b.is_k_major else (1, problem.n)
        if problem.experts:
            strides = *problem.experts.strides, problem.experts.global_stride
            experts = args.offsets, problem.experts.count, strides
        elif problem.ragged_k:
            experts = args.offsets
        rest = bias, residual, workspace, low_rank, experts, args.tokens
        multiply(out, *data, *scales, b.zero_point, *rest)
        if splits > 1:
            reduce(out, *scales, bias, residual, workspace)

    return launch


def compiler_options(config: TritonGemmConfig, gpu: Gpu) -> dict[str, int]:
    options = {"num_warps": config.warps, "num_stages": config.stages}
    if gpu.arch not in XCDS:
        return options
    return options | {
        "matrix_instr_nonkdim": 16,  # these MFMAs draw less power than those of 32 x 32
        "kpack": 2 if gpu.arch == "gfx942" else 1,  # either way, LDS is read 16 bytes at a time
        "waves_per_eu": 2,  # with so few, the compiler may use 256 registers
    }


def _sums_integers(problem: GemmProblem) -> bool:
    return problem.a.dtype == "int8" and not problem.may_overflow_int32


def _spec(problem: GemmProblem, config: TritonGemmConfig, gpu: Gpu) -> TritonGemmSpec:
    promotes = promotes_fp8(problem, operand_specs(problem, gpu)[0], gpu)
    float_acc = "fp16" if problem.has_fp16_acc else "fp32"
    whole_k = _k_tiles(problem, config) * config.tile_k * config.split_k
    groups = problem.experts.count if problem.experts else problem.batch_count * problem.ragged_k
    return TritonGemmSpec(
        config.tile_m,
        config.tile_n,
        config.tile_k,
        tma=config.tile_m >= 64 and has_tma(problem, gpu),
        unroll=unroll_of(problem, config, gpu),
        ragged=problem.ragged_k or whole_k != problem.k,
        k_multiple=1 if problem.ragged_k else gcd(problem.k, 16),
        acc_dtype="int32" if _sums_integers(problem) else float_acc,
        promote_k=min(FP8_PROMOTION, config.tile_k) if promotes else None,
        xcds=XCDS.get(gpu.arch, 1),
        activation=problem.activation,
        gated=problem.gated,
        interleaved=problem.interleaved,
        extension=problem.extension,
        groups=next_power_of_two(groups + 1),
        unsorted=bool(problem.experts and problem.experts.id_dtype),
        masked_rows=bool(problem.experts and problem.experts.masked),
    )


def _k_tiles(problem: GemmProblem, config: TritonGemmConfig) -> int:
    """The K tiles in each split."""
    return max(ceil_div(problem.k, config.tile_k * config.split_k), 1)


def copy(like: CopyArgs, gpu: Gpu) -> Launch[CopyArgs]:
    from cutegemm.triton_fallback.gemm import kernel

    (count, height, width), pitch, (stride, *strides) = (
        like.x.shape,
        like.out.shape[2],
        like.x.stride(),
    )
    tiles = count * ceil_div(height, COPY_TILE) * ceil_div(pitch, COPY_TILE)
    layout = height, width, pitch, stride, tuple(strides)
    run = Launcher(kernel.copy, (tiles,), *layout, COPY_TILE, like.as_fnuz)
    return lambda args: run(args.out, args.x)


KERNELS: list[Kernel] = [
    TritonGemm(),
    TritonKernel(CopyProblem, copy),
]
