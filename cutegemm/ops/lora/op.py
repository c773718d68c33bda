"""LoRA's two ops, and the wiring of its gradient."""

from collections.abc import Callable
from math import ceil, log2, prod
from typing import cast

import torch
from torch import Tensor

from cutegemm.formats.numeric import ceil_div
from cutegemm.ops.declaration import Context, Gradients, Op, Paths, casting
from cutegemm.ops.gemm import gradients
from cutegemm.ops.gemm.ordering import gather, in_stored_order
from cutegemm.ops.gemm.product import multiply
from cutegemm.ops.lora.inputs import LoRA, LoraGradients, LoraProduct, check_lora
from cutegemm.ops.lora.passes import ForwardResult, prepare_backward, prepare_forward


def _simplify(op: Op, inputs: LoraProduct, is_direct: bool) -> Callable | None:
    if not inputs.adapters:
        return _with_an_idle_adapter
    if inputs.weight.order is not None:
        return _in_stored_order
    if inputs.x.data.dtype == torch.float16 and any(map(_may_overflow, inputs.adapters)):
        return _scaled_in_b
    return _with_seed if inputs.has_dropout and inputs.seed is None else None


def _with_an_idle_adapter(inputs: LoraProduct) -> Tensor:
    x, (n, k) = inputs.x.data, inputs.weight.shown_shape
    return _run(inputs._replace(adapters=(LoRA(x.new_zeros(8, k), x.new_zeros(n, 8), 0.0),)))


def _in_stored_order(inputs: LoraProduct) -> Tensor:
    order = cast(Tensor, inputs.weight.order)
    adapters = tuple([each._replace(a=gather(each.a, order)) for each in inputs.adapters])
    x, weight = in_stored_order(inputs.x, inputs.weight)
    return _run(inputs._replace(x=x, weight=weight, adapters=adapters))


def _may_overflow(adapter: LoRA) -> bool:
    return 1 < abs(adapter.scaling) < 2**15


def _scaled_in_b(inputs: LoraProduct) -> Tensor:
    """Moves a power of two from the scaling to B, as the scaled `x @ a.T` may overflow FP16."""

    def moved(adapter: LoRA) -> LoRA:
        power = 2.0 ** ceil(log2(abs(adapter.scaling)))
        return adapter._replace(b=adapter.b * power, scaling=adapter.scaling / power)

    adapters = tuple([moved(x) if _may_overflow(x) else x for x in inputs.adapters])
    return _run(inputs._replace(adapters=adapters))


def _with_seed(inputs: LoraProduct) -> Tensor:
    """It is drawn on the device, so CUDA graphs and checkpointing treat it as any random op."""
    seed = torch.randint(2**62, (), device=inputs.x.data.device)
    return _run(inputs._replace(seed=seed))


def _run(inputs: LoraProduct) -> Tensor:
    return cast(Tensor, LORA.without_autocast(inputs))


def _fake_forward(inputs: LoraProduct) -> ForwardResult:
    x, (n, k) = inputs.x.data, inputs.weight.shown_shape
    m, width = prod(x.shape[:-1]), 8 * ceil_div(sum(y.a.shape[0] for y in inputs.adapters), 8)
    words = 0 if inputs.seed is None else ceil_div(k, 32)
    return ForwardResult(
        x.new_empty((*x.shape[:-1], n)),
        x.new_empty((m, width)),
        x.new_empty((m, words), dtype=torch.int32),
        x.new_empty((width, k)),
        x.new_empty((n, width)),
    )


def gradient_dtype(matrices: list[Tensor]) -> torch.dtype:
    dtypes = {x.dtype for x in matrices}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _save(ctx: Context, inputs: LoraProduct, result: ForwardResult, needed: Paths) -> None:
    (_, s, mask, down, up), weight, adapters = result, inputs.weight, inputs.adapters
    ctx.weight, ctx.is_float = gradients.without_parts(weight), weight.is_float
    ctx.settings = inputs.settings
    ctx.dtypes = gradient_dtype([x.a for x in adapters]), gradient_dtype([x.b for x in adapters])
    kept = inputs.x.data, s, None if inputs.seed is None else mask, down, up
    ctx.save_for_backward(*gradients.parts_of(weight), *kept)


def _backward(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    if not ctx.is_float:
        gradients.refuse_frozen("lora_linear", needed, weight=False)
    saved, ranks = ctx.saved_tensors, ctx.settings.ranks
    weight, wants_dx = gradients.with_parts(ctx.weight, saved[:4]), "x.data" in needed
    x, s, mask, down, up = saved[4:]
    inputs = LoraGradients(weight, dy, x, s, mask, down, up, ctx.settings, ctx.dtypes, wants_dx)
    dx, da, db = LORA_GRADIENTS.run(inputs)
    found: Gradients = {"x.data": dx if wants_dx else None}
    if "weight.data" in needed:
        d_weight = multiply(_rows(dy).T, _rows(x))
        found["weight.data"] = d_weight.T if weight.transposed else d_weight
    if "bias" in needed:
        found["bias"] = _rows(dy).sum(0)
    n, k, start = dy.shape[-1], x.shape[-1], 0
    for index, rank in enumerate(ranks):
        end, is_whole = start + rank, len(ranks) == 1
        found[f"adapters.{index}.a"] = (da if is_whole else da[start * k : end * k]).view(rank, k)
        found[f"adapters.{index}.b"] = (db if is_whole else db[start * n : end * n]).view(n, rank)
        start = end
    return found


def _rows(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _fake_gradients(inputs: LoraGradients) -> tuple[Tensor, Tensor, Tensor]:
    x, rank = inputs.x, sum(inputs.settings.ranks)
    return (
        x.new_empty(x.shape if inputs.wants_dx else 0),
        x.new_empty(rank * x.shape[-1], dtype=inputs.dtypes[0]),
        x.new_empty(rank * inputs.dy.shape[-1], dtype=inputs.dtypes[1]),
    )


LORA = Op(
    "lora",
    LoraProduct,
    prepare_forward,
    _fake_forward,
    check=check_lora,
    autocast=casting("x", "weight", "bias"),
    simplify=_simplify,
    save=_save,
    backward=_backward,
    keeps_more=True,
)
LORA_GRADIENTS = Op("lora_backward", LoraGradients, prepare_backward, _fake_gradients)
