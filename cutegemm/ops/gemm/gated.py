"""An MLP's gate and up layers as one launch, with each weight read where its layer holds it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.common.host.launch import FfiLaunch
from cutegemm.core.checks import needs_gradient
from cutegemm.core.gemm import GemmArgs
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator, reinterpret
from cutegemm.dispatch import binding
from cutegemm.dispatch.choice import choose
from cutegemm.dispatch.launch import gpu_for
from cutegemm.dispatch.registry import KERNELS
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.operand import Operand, RawScale, new_tuple
from cutegemm.ops.declaration import Op
from cutegemm.ops.gemm.arguments import Product, check, check_types
from cutegemm.ops.gemm.calls import Result, gemm_launch, quantized_allocator, resizable
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.quantize import QUANTIZE, Quantize, operand_of
from cutegemm.stages import Bias, Gate, QuantizeInput

MAX_STRIDE = 2**40  # of a tensor map, in bytes


@record
class GatedProduct(NamedTuple):
    """`activation(x @ gate + gate_bias) * (x @ up + up_bias)`."""

    x: Operand
    gate: Operand  # [K, N]
    up: Operand
    gate_bias: Tensor | None
    up_bias: Tensor | None
    activations: str | None
    activation: str
    out_dtype: torch.dtype
    out_format: str | None = None

    def halves(self) -> list[Product]:
        before = (QuantizeInput(self.activations),)
        return [
            Product(self.x, weight, before, output_stages(bias), out_dtype=self.out_dtype)
            for weight, bias in ((self.gate, self.gate_bias), (self.up, self.up_bias))
        ]


def _one_by_one(inputs: GatedProduct) -> Result:
    if inputs.out_format:
        values = cast(Tensor, GATED_PRODUCT.run(inputs._replace(out_format=None)))
        return QUANTIZE.run(Quantize(values, None, inputs.out_format))
    gate, up = (cast(Tensor, PRODUCT.without_autocast(x)) for x in inputs.halves())
    return Gate(inputs.activation).combine(gate, up)


def _prepare(inputs: GatedProduct) -> Callable[[GatedProduct], Result]:
    (half, _), x, format = inputs.halves(), inputs.x.data, inputs.out_format
    check_types(half)
    gpu, gate = gpu_for(x.device), Gate(inputs.activation)
    is_alike = _layouts(inputs.gate, inputs.gate_bias) == _layouts(inputs.up, inputs.up_bias)
    if gpu.vendor != "nvidia" or x.dim() < 2 or not x.numel() or not is_alike:
        return _one_by_one
    last = output_stages(None, out_format=format)
    checked = check(half._replace(after=half.after + last))
    problem = gate.describe(replace(checked.problem, n=2 * checked.problem.n))
    checked, plan = checked._replace(problem=problem), choose(problem, gpu)
    if plan.fused.with_quantized_a() != problem.with_quantized_a() or checked.input_copies:
        return _one_by_one
    if not KERNELS[plan.kernel].builds(plan.fused, plan.config, gpu):
        return _one_by_one
    if not x.is_meta:
        binding.check_now(plan, x.device)
    launch, n, is_meta = gemm_launch(checked, None), checked.shape[-1], x.is_meta
    if not (is_meta or isinstance(launch, FfiLaunch)):
        return _one_by_one

    def for_shape(leading: Sequence[int]) -> Callable[[GatedProduct], Result]:
        matrix, shape = (prod(leading), n), (*leading, n)
        allocate: Callable[[], Result] = allocator(shape, checked.dtype, checked.device)
        allocate = quantized_allocator(shape, format, checked.device) if format else allocate

        def call(inputs: GatedProduct) -> Result:
            x, first, second, bias, up_bias = inputs[:5]
            offsets = (
                second.data.data_ptr() - first.data.data_ptr(),
                0 if first.scale is None else _distance(first.scale, second.scale),
                0 if (own := first.global_scale) is None else _distance(own, second.global_scale),
                0 if first.zero_point is None else _distance(first.zero_point, second.zero_point),
                0 if bias is None else _distance(bias, up_bias),
            )
            if not is_meta and not _can_read(cast(FfiLaunch, launch), first, second, offsets[0]):
                return _one_by_one(inputs)
            result = allocate()
            out, scale = result[1:3] if format else (result, None)
            rows = reinterpret(cast(Tensor, out), matrix, (n, 1))
            after = (gate, *last) if bias is None else (Bias(bias), gate, *last)
            launch(new_tuple(GemmArgs, (rows, x, first, after, scale, None, None, None, offsets)))
            return result

        return call

    call = for_shape(x.shape[:-1])
    is_one_matrix = inputs.x.is_float and x.is_contiguous()
    return resizable(call, launch, checked, for_shape) if is_one_matrix else call


def _distance(first: RawScale, second: RawScale) -> int:
    return second.data_ptr() - first.data_ptr()  # type: ignore[union-attr]


def _can_read(launch: FfiLaunch, gate: Operand, up: Operand, distance: int) -> bool:
    return 0 < abs(distance) < MAX_STRIDE and launch.takes_half(gate) and launch.takes_half(up)


def _layouts(weight: Operand, bias: Tensor | None) -> list[object]:
    return [
        (x.dtype, x.device, x.shape, x.stride(), x.data_ptr() % 16) if isinstance(x, Tensor) else x
        for x in (*weight, bias)
    ]


def _fake(inputs: GatedProduct) -> Result:
    x, n = inputs.x.data, inputs.gate.shown_shape[1]
    result = x.new_empty((*x.shape[:-1], n), dtype=inputs.out_dtype)
    return Operand.empty_like(result, FORMATS[inputs.out_format]) if inputs.out_format else result


def _unpack(inputs: GatedProduct, tensors: list[Tensor]) -> Result:
    return operand_of(tensors, FORMATS[inputs.out_format]) if inputs.out_format else tensors[0]


def _simplify(
    op: Op, inputs: GatedProduct, is_direct: bool
) -> Callable[[GatedProduct], Result] | None:
    trains = needs_gradient(inputs.x.data, inputs.gate_bias, inputs.up_bias)
    return _one_by_one if trains else None


GATED_PRODUCT = Op(
    "gated_linear", GatedProduct, _prepare, _fake, simplify=_simplify, unpack=_unpack
)
