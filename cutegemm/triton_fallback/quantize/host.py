"""Launches the quantisers and the dequantiser."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from cutegemm.core.gemm import Operand
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel
from cutegemm.core.memory_bound import (
    DequantizeArgs,
    DequantizeProblem,
    QuantizeArgs,
    QuantizeProblem,
)
from cutegemm.formats.numeric import as_bytes, ceil_div, dtype_name, next_power_of_two
from cutegemm.triton_fallback.gemm.config import TritonOperandSpec
from cutegemm.triton_fallback.host import TritonKernel, as_argument, pdl_option, strides_of

MAX_BLOCK_K = 16384  # the values of a row that one program holds


def quantize(args: QuantizeArgs, gpu: Gpu) -> None:
    from cutegemm.triton_fallback.quantize import kernel

    (result, x, amax), format, k = args, args.result.format, args.x.shape[-1]
    matrix = x.reshape(-1, k)
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    height, sizes, dtype = len(matrix), (k, matrix.stride(0)), dtype_name(format.dtypes[0])
    outputs = [as_bytes(x) if isinstance(x, Tensor) else None for x in (result.data, result.scale)]
    has_fp8_cvt = gpu.capability >= 89

    if format.rows > 1:
        kernel.quantize_blocks[(prod(format.scale_shape(x.shape)),)](
            matrix,
            *outputs,
            x.shape[-2],
            *sizes,
            format.rows,
            has_fp8_cvt,
            num_warps=format.rows // 16,
        )
    elif format.rows and not format.group:
        block_k = min(next_power_of_two(k), MAX_BLOCK_K)
        warps = min(max(block_k // 1024, 1), 8)
        kernel.quantize_rows[(height,)](
            matrix, *outputs, *sizes, dtype, block_k, has_fp8_cvt, num_warps=warps
        )
    else:
        is_per_tensor = format.scale_dtypes and not format.rows
        amax = None if amax is None else amax.view(torch.int32)
        if (is_per_tensor or format.has_global_scale) and amax is None:
            amax = x.new_zeros((), dtype=torch.int32)
            grid = (ceil_div(height, 16) * ceil_div(k, 1024),)
            kernel.find_amax[grid](matrix, amax, height, *sizes, 16, 1024, num_warps=8)
        group = format.group or 128
        # A small input finishes soonest in many small programs.
        groups = (1024 if x.numel() <= 2**21 else 4096) // group
        kernel.quantize_groups[(ceil_div(height * ceil_div(k, group), groups),)](
            matrix, *outputs, amax, result.global_scale, height, *sizes,
            "tensor" if is_per_tensor else format.routine, dtype, group, groups, result.swizzled,
            has_fp8_cvt, gpu.has_pdl, **pdl_option(gpu),
        )  # fmt: skip


@dataclass(frozen=True)
class DequantizeSpec:
    tile_m: int
    tile_k: int  # a tile stays inside one group of a float scale
    ragged: bool = True


def dequantize(args: DequantizeArgs, gpu: Gpu) -> None:
    from cutegemm.triton_fallback.quantize import kernel

    (out, x), (height, k), operand = args, args.out.shape, Operand.of(args.x)
    spec = DequantizeSpec(32, 128 if x.format.microscaled else x.format.group or 128)
    kernel.dequantize[(ceil_div(height, spec.tile_m) * ceil_div(k, spec.tile_k),)](
        out, *map(as_argument, (x.data, x.scale, x.global_scale)), height, k, strides_of(operand),
        TritonOperandSpec.of(operand, "dequantized", "fp32"), spec,
    )  # fmt: skip


KERNELS: list[Kernel] = [
    TritonKernel(QuantizeProblem, quantize),
    TritonKernel(DequantizeProblem, dequantize),
]
