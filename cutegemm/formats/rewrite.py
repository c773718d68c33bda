"""Gives a quantised tensor new values, and leaves alone those that did not change."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from cutegemm.formats.descriptors import Format
from cutegemm.formats.layouts import swizzle
from cutegemm.formats.numeric import E4M3, E8M0, FP4, as_bytes, encode, largest, without_minus_zero
from cutegemm.formats.operand import Operand

# From values, and any range that fixes their global scale, to their usual quantisation.
Quantizer = Callable[[Tensor, Tensor | None], Operand]


def rewritten(old: Operand, values: Tensor, quantize: Quantizer, is_part: bool) -> Operand:
    """The operand with the format and dtypes of `old` that is closest to these FP32 values.

    Each block keeps its scale, doubles it a few times, or takes a new one, whichever is closest.
    The first two leave its other values as they were. If `old` is a part of a larger tensor, then
    the scales that cover all of it cannot change.
    """
    values = values if old.order is None else values.index_select(-1, old.order)
    linear = old._replace(scale=old.linear_scale(), swizzled=False, order=None)
    options = [linear] if is_part else _global_scales(linear, values)
    found = [_by_block(x, values, quantize, is_part and not old.format.rows) for x in options]
    new = min(found, key=lambda x: float((x.values(torch.float32) - values).nan_to_num().norm()))
    data = without_minus_zero(new.data) if old.format.fnuz_safe else new.data
    scale = swizzle(new.linear_scale().flatten(0, -2)) if old.swizzled else new.scale
    return new._replace(data=data, scale=scale, swizzled=old.swizzled, order=old.order)


def with_global_scale(x: Operand, global_scale: Tensor) -> Operand:
    """Its values are the same if the two differ by a power of two, and no scale underflows."""
    scale = x.linear_scale()
    moved = encode(scale.float() * (cast(Tensor, x.global_scale) / global_scale), scale.dtype)
    return x._replace(scale=moved, global_scale=global_scale, swizzled=False)


def _global_scales(x: Operand, values: Tensor) -> list[Operand]:
    if not x.format.has_global_scale or x.global_scale is None or not values.any():
        return [x]
    fitted = values.abs().max() / (largest(E4M3) * largest(FP4))
    return [x, *(with_global_scale(x, each) for each in (_doubled(x.global_scale, fitted), fitted))]


def _doubled(scale: Tensor, least: Tensor) -> Tensor:
    """The scale, times the least power of two that brings its size up to that of `least`."""
    return scale * (least / scale).abs().log2().ceil().nan_to_num(0, 0, 0).clamp(min=0).exp2()


def _by_block(old: Operand, values: Tensor, quantize: Quantizer, keeps_scale: bool) -> Operand:
    format, scale = old.format, old.linear_scale()
    values = values if old.global_scale is None else values / old.global_scale
    bare = old._replace(global_scale=None)

    def with_scale(new: Tensor, zero_point: Tensor | None) -> Operand:
        is_power = scale.dtype == E8M0
        stored = new.log2().ceil().exp2().to(E8M0) if is_power else encode(new, scale.dtype)
        divisor = stored.float().masked_fill(stored.float() == 0, torch.inf)
        quotients = values / format.broadcast(divisor, values.shape)
        data = format.encode(quotients, old.data.dtype, zero_point)
        return bare._replace(data=data, scale=stored, zero_point=zero_point)

    options = [bare, with_scale(scale.float(), old.zero_point)]
    if not keeps_scale:
        # This is the range for a global scale of 1.
        unit = values.new_full((), largest(E4M3) * largest(FP4))
        usual = quantize(values, unit if format.has_global_scale else None)
        fitted = usual.linear_scale().float()
        if old.data.dtype != usual.data.dtype:
            fitted = fitted * max(largest(usual.data.dtype) / largest(old.data.dtype), 1)
        doubled = _doubled(scale.float(), fitted)
        options += [with_scale(doubled, old.zero_point), with_scale(fitted, usual.zero_point)]

    errors = [
        _block_sums((x.values(torch.float32) - values).double() ** 2, format) for x in options
    ]
    best = torch.stack(errors).nan_to_num(torch.inf).argmin(0)  # which is the first of any ties
    by_value = format.broadcast(best, values.shape).expand(values.shape)
    choices = {"data": by_value[..., :: format.packing], "scale": best, "zero_point": best}
    chosen = {
        name: torch.stack([as_bytes(x.tensors()[name]) for x in options])
        .gather(0, choices[name][None])[0]
        .view(like.dtype)
        for name, like in old.tensors().items()
        if name in choices
    }
    return old.with_tensors(chosen)


def _block_sums(x: Tensor, format: Format) -> Tensor:
    if not format.rows:
        return x.sum()
    for size in (format.group or x.shape[-1], format.rows):
        x = pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)).sum(-1).mT
    return x
