"""LoRA's forward and backward as `torch.library` ops. Their arguments are already checked."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.core.lora import Batch
from cutegemm.formats.numeric import ceil_div
from cutegemm.ops.dequantize import dequantize
from cutegemm.ops.devices import run_on
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.gradients import refuse_backward
from cutegemm.ops.library import is_plain, put_together
from cutegemm.ops.linear_op import quantized_product
from cutegemm.ops.low_rank import low_rank_mm
from cutegemm.ops.mm_op import product
from cutegemm.reference import lora as reference
from cutegemm.triton_fallback import lora as kernels

MANY_ROWS = 512  # from here on, writing out a quantised weight costs less than a second pass


@torch.library.custom_op("cutegemm::lora", mutates_args=())
def forward(
    x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    bias: Tensor | None, a: list[Tensor], b: list[Tensor], scalings: list[float],
    dropouts: list[float], owners: list[int], rows: list[int], seed: Tensor | None,
    activations: str | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, and what backward keeps beside `x`: `s`, and the mask."""
    weight, _ = put_together(data, scale, global_scale, label)
    batch = Batch.make([len(each) for each in a], scalings, dropouts, owners, rows)
    s, mask = _kept(x, a, seed)
    down = _joined(a, 0, batch, x)
    run_on(x, reference.project_down, kernels.project_down, x, down, seed, batch, s, mask)
    up = _joined(b, 1, batch, x)
    if not is_plain(label) and (activations or len(x) < MANY_ROWS):
        y = quantized_product(x, weight, activations, bias=bias, out_dtype=x.dtype)
        return y.add_(multiply(s, up.T)), s, mask
    return low_rank_mm(x, dequantize(weight, x.dtype).T, s, up, None, bias), s, mask


@torch.library.custom_op("cutegemm::lora_backward", mutates_args=())
def backward(
    dy: Tensor, x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None,
    label: str, a: list[Tensor], b: list[Tensor], s: Tensor, mask: Tensor | None,
    scalings: list[float], dropouts: list[float], owners: list[int], rows: list[int],
    wants_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `x`, of all `a` and of all `b`, the last two flat."""
    batch = Batch.make([len(each) for each in a], scalings, dropouts, owners, rows)
    dy, da, db = dy.contiguous(), _flat(a), _flat(b)
    up = _joined(b, 1, batch, x)
    ds = run_on(dy, reference.up_gradients, kernels.up_gradients, dy, s, up, batch, db)
    run_on(x, reference.down_gradient, kernels.down_gradient, x, mask, ds, batch, da)
    if not wants_dx:
        return x.new_empty(0), da, db
    weight = dequantize(put_together(data, scale, global_scale, label)[0], x.dtype)
    return low_rank_mm(dy, weight, ds, _joined(a, 0, batch, x).T, mask, None), da, db


@forward.register_fake
def _(x: Tensor, *arguments: Any) -> Any:
    a, b, seed = arguments[5], arguments[6], arguments[-2]
    return x.new_empty((x.shape[0], b[0].shape[0])), *_kept(x, a, seed)


@backward.register_fake
def _(dy: Tensor, x: Tensor, *arguments: Any) -> Any:
    return x.new_empty(x.shape if arguments[-1] else 0), _flat(arguments[4]), _flat(arguments[5])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, data, scale, global_scale, ctx.label, _, a, b, *ctx.batch, seed, _ = inputs
    mask = None if seed is None else output[2]
    ctx.save_for_backward(x, data, scale, global_scale, output[1], mask, *a, *b)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor, *_: Any) -> Any:
    x, data, scale, global_scale, s, mask, *adapters = ctx.saved_tensors
    a, b = adapters[: len(adapters) // 2], adapters[len(adapters) // 2 :]
    wants_dx, wants_dw, *_, wants_bias = ctx.needs_input_grad[:6]
    if any(ctx.needs_input_grad[1:4]) and not is_plain(ctx.label):
        refuse_backward("lora_linear", "quantised data or scales")
    weight = data, scale, global_scale, ctx.label
    dx, da, db = backward(dy, x, *weight, a, b, s, mask, *ctx.batch, wants_dx)
    dw = product(dy.T, x) if wants_dw else None
    first = dx if wants_dx else None, dw, None, None, None, dy.sum(0) if wants_bias else None
    return *first, _cut(da, a), _cut(db, b), *[None] * 6


forward.register_autograd(_differentiate, setup_context=_save)


def _kept(x: Tensor, a: list[Tensor], seed: Tensor | None) -> tuple[Tensor, Tensor]:
    width = 8 * ceil_div(sum(each.shape[0] for each in a), 8)
    words = 0 if seed is None else ceil_div(x.shape[1], 32)
    return x.new_empty((x.shape[0], width)), x.new_empty((x.shape[0], words), dtype=torch.int32)


def _joined(parts: list[Tensor], dim: int, batch: Batch, x: Tensor) -> Tensor:
    """Side by side along the rank, contiguous and aligned, in the dtype of `x`."""
    whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    spare = batch.width - whole.shape[dim]
    if spare or whole.data_ptr() % 16:
        whole = torch.nn.functional.pad(whole, (0, spare * dim, 0, spare * (1 - dim)))
    return whole.to(x.dtype).contiguous()


def _flat(parts: list[Tensor]) -> Tensor:
    dtype = parts[0].dtype if all(x.dtype == parts[0].dtype for x in parts) else torch.float32
    return parts[0].new_empty(sum(x.numel() for x in parts), dtype=dtype)


def _cut(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([x.numel() for x in like])
    return [piece.view(x.shape) for piece, x in zip(pieces, like, strict=True)]
