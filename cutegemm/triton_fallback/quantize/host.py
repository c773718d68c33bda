"""Launches the quantisers and the dequantiser."""

from dataclasses import dataclass
from math import prod

import torch

from cutegemm.core.gemm import OperandType
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.core.memory_bound import (
    DequantizeArgs,
    DequantizeProblem,
    QuantizeArgs,
    QuantizeBothWaysArgs,
    QuantizeBothWaysProblem,
    QuantizeProblem,
)
from cutegemm.formats.descriptors import mx_carry
from cutegemm.formats.numeric import ceil_div, dtype_name, next_power_of_two
from cutegemm.triton_fallback.gemm.config import TritonOperandSpec
from cutegemm.triton_fallback.host import (
    Launcher,
    TritonKernel,
    argument_dtype,
    as_argument,
    pdl_option,
    strides_of,
)

MAX_BLOCK_K = 16384  # the values of a row that one program holds


def quantize(like: QuantizeArgs, gpu: Gpu) -> Launch[QuantizeArgs]:
    from cutegemm.triton_fallback.quantize import kernel

    format, shape, has_fp8_cvt = like.format, like.x.shape, gpu.capability >= 89
    height, k, dtype = prod(shape[:-1]), shape[-1], dtype_name(format.dtypes[0])
    scale_dtype = argument_dtype(format.scale_dtypes[0]) if format.scale_dtypes else None
    sizes, dtypes = (k, like.pitch), (None, torch.uint8, scale_dtype)

    if format.has_zero_point:
        group = format.group or k
        block_k = min(next_power_of_two(group), 2048)
        groups = 2048 // block_k
        grid = (ceil_div(height * ceil_div(k, group), groups),)
        run = Launcher(
            kernel.quantize_integers, grid, height, *sizes, group, format.middle, groups, block_k
        )
        return lambda args: run(args.x, args.result.data, args.result.scale, args.result.zero_point)
    if format.rows > 1:
        run = Launcher(
            kernel.quantize_blocks,
            (prod(format.scale_shape(shape)),),
            shape[-2],
            *sizes,
            format.rows,
            dtype,
            has_fp8_cvt,
            mx_carry(format, like.rounding),
            num_warps=format.rows // 16,
        ).taking(*dtypes)
        return lambda args: run(args.x, args.result.data, args.result.scale)
    if format.rows and not (format.group or like.has_scale):
        block_k = min(next_power_of_two(k), MAX_BLOCK_K)
        run = Launcher(
            kernel.quantize_rows,
            (height,),
            *sizes,
            dtype,
            block_k,
            has_fp8_cvt,
            format.fnuz_safe,
            num_warps=min(max(block_k // 1024, 1), 8),
        ).taking(*dtypes)
        return lambda args: run(args.x, args.result.data, args.result.scale)

    is_per_tensor, group = format.scale_dtypes and not format.rows, format.group or 128
    finds_amax = format.needs_tensor_amax and like.amax is None and not like.has_scale
    routine = "given" if like.has_scale else "tensor" if is_per_tensor else format.routine
    across = ceil_div(k, group) if format.group else format.rows
    grid = (ceil_div(height, 16) * ceil_div(k, 1024),)
    find_amax = Launcher(kernel.find_amax, grid, height, *sizes, 16, 1024, num_warps=8)
    # A small input finishes soonest in many small programs.
    groups = (1024 if height * k <= 2**21 else 4096) // group
    run = Launcher(
        kernel.quantize_groups,
        (ceil_div(height * ceil_div(k, group), groups),),
        height,
        *sizes,
        (across, int(format.group > 0)) if like.has_scale else None,
        routine,
        dtype,
        group,
        groups,
        like.result.swizzled,
        has_fp8_cvt,
        format.fnuz_safe,
        mx_carry(format, like.rounding),
        gpu.has_pdl,
        **pdl_option(gpu),
    ).taking(*dtypes, torch.int32)

    def launch(args: QuantizeArgs) -> None:
        result, x, amax = args[:3]
        if finds_amax:
            find_amax(x, amax := x.new_zeros((), dtype=torch.int32))
        run(x, result.data, result.scale, amax, result.global_scale)

    return launch


def quantize_both_ways(like: QuantizeBothWaysArgs, gpu: Gpu) -> Launch[QuantizeBothWaysArgs]:
    from cutegemm.triton_fallback.quantize import kernel

    (height, k), formats = like.x.shape, [result.format for result in like[:2]]
    scale_dtype = argument_dtype(formats[0].scale_dtypes[0])
    run = Launcher(
        kernel.quantize_both_ways,
        (ceil_div(height, 128) * ceil_div(k, 128),),
        height,
        like.transposed.shape[1],
        k,
        like.x.stride(),
        *(format.name for format in formats),
        mx_carry(formats[0]),
        gpu.capability >= 89,
        num_warps=8,
    ).taking(None, torch.uint8, scale_dtype, torch.uint8, scale_dtype)
    return lambda args: run(args.x, *args.result[1:3], *args.transposed[1:3], args.valid_rows)


@dataclass(frozen=True)
class DequantizeSpec:
    tile_m: int
    tile_k: int  # a tile stays inside one group of a float scale
    ragged: bool = True


def dequantize(like: DequantizeArgs, gpu: Gpu) -> Launch[DequantizeArgs]:
    from cutegemm.triton_fallback.quantize import kernel

    (height, k), format, operand = like.out.shape, like.x.format, OperandType.of(like.x)
    spec = DequantizeSpec(32, 128 if format.microscaled else format.group or 128)
    run = Launcher(
        kernel.dequantize,
        (ceil_div(height, spec.tile_m) * ceil_div(k, spec.tile_k),),
        height,
        k,
        strides_of(operand),
        TritonOperandSpec.of(operand, "dequantized", "fp32"),
        spec,
    ).taking(None, *map(argument_dtype, operand.dtypes))

    def launch(args: DequantizeArgs) -> None:
        out, x = args
        run(out, x.data, as_argument(x.scale), x.global_scale, x.zero_point)

    return launch


KERNELS: list[Kernel] = [
    TritonKernel(QuantizeProblem, quantize),
    TritonKernel(QuantizeBothWaysProblem, quantize_both_ways),
    TritonKernel(DequantizeProblem, dequantize),
]
