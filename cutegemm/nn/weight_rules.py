"""The ops that act on a `QuantizedWeight`'s data and scales, and leave it quantised."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.checks import is_inside
from cutegemm.core.torch_private import OpOverload, pytree
from cutegemm.formats.numeric import FLOATS, HALVES
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import as_operand
from cutegemm.formats.rewrite import rewritten
from cutegemm.formats.slicing import join, take_view
from cutegemm.nn.weight import (
    IS_PART,
    KINDS,
    RULES,
    WRITE,
    QuantizedTranspose,
    QuantizedView,
    QuantizedWeight,
    from_operand,
    refresh_by_row,
)
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.quantize import QUANTIZE, Quantize

aten = torch.ops.aten

# A write is refused if rounding would lose this share of the change. Rounding values that are
# wholly new to 4 bits loses about half as much.
MOST_LOST = 0.2
MOST_MOVED = 2**-9  # of the rows that were not written to. A 16-bit weight is rounded as much


def _operand(x: object) -> Operand | None:
    if not isinstance(x, QuantizedWeight) or type(x) is QuantizedView:
        return None
    return x.stored(type(x) is QuantizedTranspose)


def _to_copy(
    x: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> Tensor | None:
    keeps_strides = memory_format in (None, torch.preserve_format) or x.is_contiguous()
    if (dtype or x.dtype) not in FLOATS or not keeps_strides or type(x) is QuantizedView:
        return None
    return x.map_parts(lambda y: y.to(device, non_blocking=non_blocking, copy=True), dtype)


def _mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """The activations stay in 16 bits, so the result is that of the dequantised weight."""
    if isinstance(a, QuantizedWeight) and not isinstance(b, QuantizedWeight) and bias is None:
        product = _mm(b.T, a.T)
        return None if product is None else product.T.contiguous()
    operand = _operand(b)
    if operand is None or not operand.transposed or isinstance(a, QuantizedWeight):
        return None
    if a.dtype != b.dtype or a.dtype not in HALVES:
        return None
    with torch.no_grad():  # autograd has recorded the op already
        return cast(Tensor, PRODUCT.run(Product(as_operand(a), operand, after=output_stages(bias))))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    is_usual = bias.shape == b.shape[1:] and bias.dtype == a.dtype and beta == alpha == 1
    return _mm(a, b, bias) if is_usual else None


def _take(x: QuantizedWeight, dim: int, item: int | slice) -> QuantizedWeight | None:
    """Its parts are views of those of `x`, so that a write reaches both."""
    operand = _operand(x)
    with torch.inference_mode(x.is_inference()):  # torch requires that of a view
        part = operand and take_view(operand.typed(), dim % x.dim(), item)
        if not part or 0 in part.shape:
            return None
        new = from_operand(part, x.dtype)
    if new.shape != x.shape or IS_PART in vars(x):
        vars(new)[IS_PART] = True
    return new


def _slice(
    x: QuantizedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor | None:
    return _take(x, dim, slice(start, end, step))


def _split_with_sizes(x: QuantizedWeight, sizes: Sequence[int], dim: int = 0) -> list | None:
    parts = [_take(x, dim, slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
    return None if sum(sizes) != x.shape[dim] or any(y is None for y in parts) else parts


def _split(x: QuantizedWeight, size: int, dim: int = 0) -> list | None:
    if is_inside("distribute_tensor"):  # its scatter would not see a subclass, and would crash
        return list(x.dequantize().split(size, dim))
    count, rest = divmod(x.shape[dim], max(size, 1))
    return _split_with_sizes(x, [size] * count + [rest] * bool(rest), dim)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    first, operands = tensors[0], [x.typed() for x in map(_operand, tensors) if x]
    is_alike = len({(x.dtype, x.device, x.dim()) for x in tensors}) == 1
    if len(operands) < len(tensors) or not is_alike or not -first.dim() <= dim < first.dim() > 1:
        return None
    dim = dim % first.dim() - first.dim()
    joined = join(operands, -3 - dim if operands[0].transposed and dim >= -2 else dim)
    if joined is None:
        return None
    given = set(map(id, operands[0].tensors().values()))
    shared = {k: x.clone() for k, x in joined.tensors().items() if x.dim() < 2 or id(x) in given}
    return from_operand(joined.with_tensors(shared), first.dtype)


def _write(op: OpOverload, args: tuple, kwargs: dict, written: list[Tensor]) -> object:
    """Runs an in-place op on the dequantised values, and quantises the result."""
    if op is aten.detach_.default:
        return args[0]
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(
            f"{op} would change the shape or the memory of a quantised weight. Use the op that "
            "returns a new tensor, or call cutegemm.dequantize_model first."
        )
    if op is aten.copy_.default and _are_alike(*args[:2]):
        for name, part in args[0].parts.items():
            part.copy_(args[1].parts[name])
        refresh_by_row(args[0].parts.values())
        return args[0]
    if any(isinstance(x, QuantizedWeight) and KINDS[x.key].shards for x in written):
        raise ValueError(
            "A quantised weight that is sharded cannot be written to. Change it before sharding, "
            "or load a state dict that has it quantised."
        )
    targets = {(id(x.bits), x.dtype): x for x in written if isinstance(x, QuantizedWeight)}
    values = {key: x.all_values(x.dtype) for key, x in targets.items()}
    originals: dict[int, Tensor] = {}

    def plain(x: QuantizedWeight) -> Tensor:
        whole = values.get((id(x.bits), x.dtype))
        originals[id(view := x.dequantize() if whole is None else x.view_of(whole))] = x
        return view

    plain_args, plain_kwargs = pytree.tree_map_only(QuantizedWeight, plain, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    # Every new weight is made before any is stored, so that a refusal changes none.
    found = [(x, _with_values(x, values[key])) for key, x in targets.items() if not x.is_meta]
    for x, new in found:
        for name, part in new.parts.items() if new is not x else ():
            x.parts[name].copy_(part)
        refresh_by_row(x.parts.values())
    return pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether `a` can take the bits of `b`. A slice shares some with the rest of its weight."""
    if type(a) is not type(b) or (operand := _operand(a)) is None or a.shape != b.shape:
        return False
    shares = IS_PART in vars(a) and any(x.dim() < 2 for x in operand.tensors().values())
    return cast(QuantizedWeight, a).key == cast(QuantizedWeight, b).key and not shares


def _with_values(x: QuantizedWeight, values: Tensor) -> QuantizedWeight:
    """Unchanged values keep their bits, because DDP and others write back what they have read."""
    old, operand = x.all_values(torch.float32), x.stored().typed()
    if values.shape != old.shape:
        raise RuntimeError(f"A quantised weight of {list(old.shape)} cannot be resized by out=.")
    if not (changed := values != old.to(values.dtype)).any():
        return x
    wanted = torch.where(changed, values.float(), old)
    if not wanted.isfinite().all():
        raise ValueError("A quantised weight cannot hold NaN or infinity. It is left as it was.")

    def quantize(values: Tensor, amax: Tensor | None) -> Operand:
        inputs = Quantize.to(values, operand.format)._replace(fnuz_safe=False, amax=amax)
        return QUANTIZE.run(inputs._replace(symmetric=operand.zero_point is None))

    new = from_operand(rewritten(operand, wanted, quantize, IS_PART in vars(x)), x.dtype)
    errors, others = new.all_values(torch.float32) - wanted, ~changed.any(-1)
    lost = float(errors.double().norm() / (wanted - old).double().norm())
    if lost > MOST_LOST or errors[others].norm() > MOST_MOVED * old[others].norm():
        harm = f"an error of {lost:.0%} of the change" if lost > MOST_LOST else "other rows moving"
        raise ValueError(
            f"A weight in {operand.format.name} cannot take these values without {harm}, so it is "
            "left as it was. Call cutegemm.dequantize_model on its layer first."
        )
    return new


RULES.update(
    {
        WRITE: _write,
        aten._to_copy.default: _to_copy,
        aten.mm.default: _mm,
        aten.addmm.default: _addmm,
        aten.slice.Tensor: _slice,
        aten.select.int: _take,
        aten.split.Tensor: _split,
        aten.split_with_sizes.default: _split_with_sizes,
        aten.cat.default: _cat,
    }
)
