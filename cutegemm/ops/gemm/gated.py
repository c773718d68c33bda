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
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.ops.declaration import Op
from cutegemm.ops.gemm.arguments import Product, check, check_types
from cutegemm.ops.gemm.calls import gemm_launch, resizable
from cutegemm.ops.gemm.product import PRODUCT, output_stages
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

    def halves(self) -> list[Product]:
        before = (QuantizeInput(self.activations),)
        return [
            Product(self.x, weight, before, output_stages(bias), out_dtype=self.out_dtype)
            for weight, bias in ((self.gate, self.gate_bias), (self.up, self.up_bias))
        ]


def _one_by_one(inputs: GatedProduct) -> Tensor:
    gate, up = (cast(Tensor, PRODUCT.without_autocast(x)) for x in inputs.halves())
    return Gate(inputs.activation).combine(gate, up)


def _prepare(inputs: GatedProduct) -> Callable[[GatedProduct], Tensor]:
    (half, _), x, gate = inputs.halves(), inputs.x.data, Gate(inputs.activation)
    check_types(half)
    gpu = gpu_for(x.device)
    is_alike = _layouts(inputs.gate, inputs.gate_bias) == _layouts(inputs.up, inputs.up_bias)
    if gpu.vendor != "nvidia" or x.dim() < 2 or not x.numel() or not is_alike:
        return _one_by_one
    checked = check(half)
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

    def for_shape(leading: Sequence[int]) -> Callable[[GatedProduct], Tensor]:
        allocate = allocator((*leading, n), checked.dtype, checked.device)
        matrix = prod(leading), n

        def call(inputs: GatedProduct) -> Tensor:
            x, first, second, bias, up_bias = inputs[:5]
            offsets = (
                second.data.data_ptr() - first.data.data_ptr(),
                second.scale.data_ptr() - first.scale.data_ptr(),  # type: ignore[union-attr]
                0 if (own := first.global_scale) is None else _distance(own, second.global_scale),
                0 if first.zero_point is None else _distance(first.zero_point, second.zero_point),
                0 if bias is None else _distance(bias, up_bias),
            )
            if not is_meta and not _can_read(cast(FfiLaunch, launch), first, second, offsets[0]):
                return _one_by_one(inputs)
            rows = reinterpret(out := allocate(), matrix, (n, 1))
            after = (gate,) if bias is None else (Bias(bias), gate)
            launch(new_tuple(GemmArgs, (rows, x, first, after, None, None, None, None, offsets)))
            return out

        return call

    call = for_shape(x.shape[:-1])
    return resizable(call, launch, checked, for_shape) if x.is_contiguous() else call


def _distance(first: Tensor, second: Tensor | None) -> int:
    return second.data_ptr() - first.data_ptr()  # type: ignore[union-attr]


def _can_read(launch: FfiLaunch, gate: Operand, up: Operand, distance: int) -> bool:
    return 0 < abs(distance) < MAX_STRIDE and launch.takes_half(gate) and launch.takes_half(up)


def _layouts(weight: Operand, bias: Tensor | None) -> list[object]:
    return [
        (x.dtype, x.device, x.shape, x.stride(), x.data_ptr() % 16) if isinstance(x, Tensor) else x
        for x in (*weight, bias)
    ]


def _fake(inputs: GatedProduct) -> Tensor:
    x, n = inputs.x.data, inputs.gate.shown_shape[1]
    return x.new_empty((*x.shape[:-1], n), dtype=inputs.out_dtype)


def _simplify(
    op: Op, inputs: GatedProduct, is_direct: bool
) -> Callable[[GatedProduct], Tensor] | None:
    trains = needs_gradient(inputs.x.data, inputs.gate_bias, inputs.up_bias)
    return _one_by_one if trains else None


GATED_PRODUCT = Op("gated_linear", GatedProduct, _prepare, _fake, simplify=_simplify)
