"""An MLP's gate and up layers as one launch, with each weight read where its layer holds it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import cast

import torch
from torch import Tensor

from cutegemm.common.host.launch import FfiGemm
from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.torch_private import allocator, reinterpret
from cutegemm.dispatch import binding
from cutegemm.dispatch.choice import choose
from cutegemm.dispatch.launch import gpu_for
from cutegemm.dispatch.launch_cache import Resizable, run_cached
from cutegemm.ops.eager_linear import LinearLaunch, check_layer, linear_launch, prepare_linear
from cutegemm.ops.eager_mm import ProductOptions
from cutegemm.ops.library import Arguments, define_op, restore_operand
from cutegemm.reference.activations import GATE_FUNCTIONS

MAX_STRIDE = 2**40  # of a tensor map, in bytes

Half = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # data, scale, aux and bias


def prepare_gated_linear(x: Tensor, *arguments: object) -> Callable[..., Tensor]:
    """The arguments are those of `_gated_linear`."""
    gate, up = cast(Half, arguments[:4]), cast(Half, arguments[4:8])
    label, activations, activation, dtype = cast(tuple[str, str, str, torch.dtype], arguments[8:])
    kind = OPERAND_TYPES[label]

    def in_steps(x: Tensor, *parts: Tensor) -> Tensor:
        options = kind, None, activations, (("out_dtype", dtype),)
        return GATE_FUNCTIONS[activation](*(
            run_cached(prepare_linear, (x, data, None, scale, None, *rest, None, None), *options)
            for data, scale, *rest in (parts[:4], parts[4:])
        ))  # fmt: skip

    def launch_of() -> LinearLaunch:
        options = ProductOptions(out_dtype=dtype)
        return linear_launch(x, weight, None, gate[3], None, None, activations, options, activation)

    weight, _ = restore_operand(kind, *gate[:3])
    check_layer(x, weight)
    gpu = gpu_for(x.device)
    if gpu.vendor != "nvidia" or x.dim() < 2 or not x.numel() or _layouts(gate) != _layouts(up):
        return in_steps
    found = launch_of()
    plan = choose(found.checked.problem, gpu)
    if plan.steps or not plan.builds():
        return in_steps
    if x.is_meta:  # `explain` and `warmup` only look at the launch's problem
        return lambda x, *parts: _on_meta(found, x, *parts[:4])
    if not isinstance(found.gemm, FfiGemm):
        binding.check_now(plan, x.device)
        if not isinstance((found := launch_of()).gemm, FfiGemm):
            return in_steps
    launch, n, device = found.launch, found.checked.shape[-1], x.device

    def for_shape(leading: Sequence[int]) -> Callable[..., Tensor]:
        allocate, matrix = allocator((*leading, n), dtype, device), (prod(leading), n)

        def call(x: Tensor, *parts: Tensor) -> Tensor:
            data, scale, aux, bias, up_data, up_scale, up_aux, up_bias = parts
            offsets = (
                up_data.data_ptr() - data.data_ptr(), up_scale.data_ptr() - scale.data_ptr(),
                0 if aux is None else up_aux.data_ptr() - aux.data_ptr(),
                0 if bias is None else up_bias.data_ptr() - bias.data_ptr(),
            )  # fmt: skip
            if not 0 < abs(offsets[0]) < MAX_STRIDE:
                return in_steps(x, *parts)
            rows = reinterpret(out := allocate(), matrix, (n, 1))
            launch(rows, x, data, None, scale, None, aux, bias, (), offsets)
            return out

        return call

    call = for_shape(x.shape[:-1])
    if len(found.rows) > 1 and x.is_contiguous():
        call = Resizable(call)
        call.rows, call.resize = found.rows, lambda x: for_shape(x.shape[:-1])
    return call


def _on_meta(found: LinearLaunch, x: Tensor, *gate: Tensor) -> Tensor:
    out = x.new_empty(found.checked.shape, dtype=found.checked.dtype)
    found.launch(out.flatten(0, -2), x, gate[0], None, gate[1], None, *gate[2:])
    return out


def _layouts(half: Half) -> list[object]:
    return [
        x if x is None else (x.dtype, x.device, x.shape, x.stride(), x.data_ptr() % 16)
        for x in half
    ]


def _gated_linear(
    x: Tensor, data: Tensor, scale: Tensor, aux: Tensor | None, bias: Tensor | None,
    up_data: Tensor, up_scale: Tensor, up_aux: Tensor | None, up_bias: Tensor | None,
    label: str, activations: str | None, activation: str, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    values = x, data, scale, aux, bias, up_data, up_scale, up_aux, up_bias
    return run_cached(prepare_gated_linear, values, label, activations, activation, out_dtype)


def _fake(op: Arguments) -> Tensor:
    return op.x.new_empty((*op.x.shape[:-1], op.data.shape[0]), dtype=op.out_dtype)


op = define_op("gated_linear", _gated_linear, _fake)  # it has no gradient
