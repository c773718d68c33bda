"""The CuTe quantisers and `append_kv` as dispatch sees them. Every NVIDIA back end has them."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar, cast

from torch import Tensor

from cutegemm.common.host.launch import address
from cutegemm.core.attention import AppendKvArgs, AppendKvProblem, KvCache
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import ArgsT, Kernel, Launch, LayoutLaunch, ProblemT
from cutegemm.core.memory_bound import (
    QuantizeArgs,
    QuantizeBothWaysArgs,
    QuantizeBothWaysProblem,
    QuantizeProblem,
)
from cutegemm.core.torch_private import reinterpret
from cutegemm.formats.descriptors import mx_carry
from cutegemm.formats.numeric import dtype_name
from cutegemm.jit.cache import load
from cutegemm.jit.ffi import tvm_ffi

ROUTINES = "float", "mx"  # those that `common/kernels/quantize.py` has


@dataclass(frozen=True)
class MemoryBoundKernel(Kernel[ProblemT, None, ArgsT]):
    name: str
    native_on: tuple[str, ...]

    module: ClassVar[str]

    def gpu_refusal(self, out_dtype: str, gpu: Gpu) -> str | None:
        if gpu.arch not in self.native_on:
            return f"it needs an {' or '.join(self.native_on)} GPU, not {gpu.arch}"
        if "float8" in out_dtype and ("fnuz" in out_dtype or not gpu.has_fp8):
            return f"{gpu.arch} has no instruction that converts to {out_dtype}"
        return None


@dataclass(frozen=True)
class QuantizeSpec:
    dtype: str
    out_dtype: str
    routine: str
    rows: int  # 1 if a scale covers one row or a part of it, or 0 if it covers the tensor
    group: int
    swizzled: bool
    pdl: bool
    carry: int  # as in `Mx.carry`

    @staticmethod
    def of(problem: QuantizeProblem, gpu: Gpu) -> "QuantizeSpec":
        format = problem.descriptor
        return QuantizeSpec(
            problem.dtype,
            dtype_name(format.dtypes[0]),
            format.routine,
            format.rows,
            format.group,
            problem.swizzled,
            gpu.has_pdl,
            mx_carry(format, problem.rounding),
        )


class CuteQuantize(MemoryBoundKernel[QuantizeProblem, QuantizeArgs]):
    """It serves the 8-bit formats of activations, whose scales take one pass to find."""

    problem_type, module = QuantizeProblem, "cutegemm.common.kernels.quantize"

    def refusal(self, problem: QuantizeProblem, gpu: Gpu) -> str | None:
        format = problem.descriptor
        if reason := self.gpu_refusal(dtype_name(format.dtypes[0]), gpu):
            return reason
        if format.routine not in ROUTINES or format.packing > 1 or format.rows > 1:
            return "it serves scaled 8-bit formats, but not square blocks"
        if problem.has_scale:
            return "it finds its own scales"
        if not (format.rows or problem.calibrated):
            return "it needs a calibrated scale for the whole tensor"
        return None if problem.aligned else "it needs rows that are aligned to 16 bytes and values"

    def family(self, problem: QuantizeProblem, config: None) -> str:
        return f"{self.name}, {problem.dtype} to {problem.format} {problem.out_dtype or ''}".strip()

    def builds(self, problem: QuantizeProblem, config: None, gpu: Gpu) -> list[Build]:
        return [Build(self.name, self.module, QuantizeSpec.of(problem, gpu), gpu.target)]

    def bind(self, problem: QuantizeProblem, config: None, gpu: Gpu) -> Launch[QuantizeArgs]:
        return QuantizerLaunch(load(*self.builds(problem, config, gpu)))


class QuantizerLaunch(LayoutLaunch[QuantizeArgs]):
    """`FfiQuantizeAndGemm` calls the same library, with the same arguments."""

    def __init__(self, library: tvm_ffi.Module) -> None:
        super().__init__(self._prepare)
        self.library = library

    def _prepare(self, like: QuantizeArgs) -> Launch[QuantizeArgs]:
        run, pitch, is_matrix = self.library.run, like.pitch, like.out.dim() == 2
        rows, k = prod(like.x.shape[:-1]), like.x.shape[-1]

        def launch(args: QuantizeArgs) -> None:
            result, x, amax = args[:3]
            data = result.data if is_matrix else reinterpret(result.data, (rows, k), (k, 1))
            scale = result.scale.data_ptr()  # type: ignore[union-attr]
            run(data, rows, scale, x.data_ptr(), pitch, 0 if amax is None else amax.data_ptr())

        return launch


@dataclass(frozen=True)
class BothWaysSpec:
    dtype: str
    formats: tuple[str, str]  # of the matrix and of its transpose
    gate: str | None
    backward: bool


class CuteQuantizeBothWays(MemoryBoundKernel[QuantizeBothWaysProblem, QuantizeBothWaysArgs]):
    problem_type, module = QuantizeBothWaysProblem, "cutegemm.common.kernels.transpose"

    def refusal(self, problem: QuantizeBothWaysProblem, gpu: Gpu) -> str | None:
        if reason := self.gpu_refusal("float8_e4m3fn", gpu):
            return reason
        return None if problem.aligned else "it needs rows that are aligned to 16 bytes and values"

    def family(self, problem: QuantizeBothWaysProblem, config: None) -> str:
        formats = f"{problem.dtype} to {problem.format} and {problem.transposed_format}"
        return ", ".join(
            filter(None, (self.name, formats, problem.gate, "backward" * problem.backward))
        )

    def builds(self, problem: QuantizeBothWaysProblem, config: None, gpu: Gpu) -> list[Build]:
        formats = problem.format, problem.transposed_format
        spec = BothWaysSpec(problem.dtype, formats, problem.gate, problem.backward)
        return [Build(self.name, self.module, spec, gpu.target)]

    def bind(
        self, problem: QuantizeBothWaysProblem, config: None, gpu: Gpu
    ) -> Launch[QuantizeBothWaysArgs]:
        run = load(*self.builds(problem, config, gpu)).run

        def launch(args: QuantizeBothWaysArgs) -> None:
            result, transposed, x, valid_rows, _, dy = args
            tensors = cast(tuple[Tensor, ...], (result.scale, transposed.data, transposed.scale, x))
            addresses = map(address, (*tensors, valid_rows, dy))
            run(result.data, *addresses, x.stride(0), transposed.shape[1])

        return launch


@dataclass(frozen=True)
class AppendKvSpec:
    dtype: str
    cache_dtype: str
    pdl: bool


class CuteAppendKv(MemoryBoundKernel[AppendKvProblem, AppendKvArgs]):
    problem_type, module = AppendKvProblem, "cutegemm.common.kernels.append_kv"

    def refusal(self, problem: AppendKvProblem, gpu: Gpu) -> str | None:
        if reason := self.gpu_refusal(problem.cache_dtype, gpu):
            return reason
        if not problem.fp32_scales_only:
            return "it takes no shift, and only FP32 scales"
        return (
            None if problem.aligned else "it needs rows that are aligned to 16 bytes and 8 values"
        )

    def family(self, problem: AppendKvProblem, config: None) -> str:
        return f"{self.name}, {problem.dtype}, {problem.cache_dtype} cache"

    def builds(self, problem: AppendKvProblem, config: None, gpu: Gpu) -> list[Build]:
        spec = AppendKvSpec(problem.dtype, problem.cache_dtype, gpu.has_pdl)
        return [Build(self.name, self.module, spec, gpu.target)]

    def bind(self, problem: AppendKvProblem, config: None, gpu: Gpu) -> Launch[AppendKvArgs]:
        run = load(*self.builds(problem, config, gpu)).run

        def prepare(like: AppendKvArgs) -> Launch[AppendKvArgs]:
            layout = tvm_ffi.convert(append_layout(like))

            def launch(args: AppendKvArgs) -> None:
                new_k, new_v, k, v, lengths, table = args
                run(
                    new_k,
                    new_v.data_ptr(),
                    k.data.data_ptr(),
                    v.data.data_ptr(),
                    *scale_arguments(k),
                    *scale_arguments(v),
                    lengths.data_ptr(),
                    address(table),
                    layout,
                )

            return launch

        return LayoutLaunch(prepare)


def append_layout(like: AppendKvArgs) -> tuple[object, ...]:
    """The fields of the kernels' `AppendLayout`."""
    table = like.block_table
    pages = (0, 0) if table is None else (like.k.data.shape[1], table.stride(0))
    sides = _cache_layout(like.new_k, like.k), _cache_layout(like.new_v, like.v)
    return *sides, len(like.k.data), *pages, like.k.capacity(table)


def _cache_layout(new: Tensor, cache: KvCache) -> tuple[object, ...]:
    """The fields of the kernel's `CacheLayout`."""
    writes_scales = int(cache.is_per_token(cache.scale))
    return new.stride()[:3], *cache_strides(cache), writes_scales, new.shape[3]


def cache_strides(cache: KvCache) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The `HeadStrides` of a cache's data, and of its scales."""
    scale = cache.expand(cache.scale)
    return cache.data.stride()[:3], scale.stride()[:3] if isinstance(scale, Tensor) else (0, 0, 0)


def scale_arguments(cache: KvCache) -> tuple[int, float]:
    """The address of a cache's scales or else 0, and the number that is its scale or else 1."""
    scale = cache.scale
    if scale is None:
        return 0, 1.0
    return (scale.data_ptr(), 1.0) if isinstance(scale, Tensor) else (0, float(scale))


def kernels(back_end: str, native_on: tuple[str, ...]) -> tuple[Kernel, ...]:
    return (
        CuteQuantize(f"{back_end}.quantize", native_on),
        CuteQuantizeBothWays(f"{back_end}.quantize_both_ways", native_on),
        CuteAppendKv(f"{back_end}.append_kv", native_on),
    )
