"""`quantize_model` and `dequantize_model`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.checks import has_dtensor
from cutegemm.formats.quantized import Matrix, Quantized, as_quantized
from cutegemm.models import filling
from cutegemm.models.filling import has_transformers_5, transformers_models
from cutegemm.nn import experts, fusion, offload, swap
from cutegemm.nn.conversion import Slot, Target, install, slots_of
from cutegemm.nn.head import head_slot, quantize_head
from cutegemm.nn.linear import Linear
from cutegemm.nn.shards import shard_like
from cutegemm.nn.summary import REASON, warn_of_unquantized
from cutegemm.nn.swap import Model
from cutegemm.nn.weight import QuantizedWeight
from cutegemm.ops.gemm.fp8_training import check_recipe, check_sizes
from cutegemm.stages import QuantizeInput

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

HOOKED = "accelerate has hooked it, so quantise the model before that"


def quantize_model(
    model: Model,
    format: str | None = None,
    *,
    activations: str | None = "auto",
    skip: str | Iterable[str] = (),
    weights: Mapping[str, Tensor | Quantized] | None = None,
    fp8_training: bool | str = False,
    group_size: int | None = None,
    symmetric: bool = True,
    fuse: bool = True,
    head: bool = False,
) -> Model:
    """Quantises the model's linear layers and experts, in place. See docs/models.md.

    Args:
        model: any module. Its routers and embeddings are left as they are.
        format: the format to quantise each `[N, K]` weight to.
        activations: the format to quantise each layer's input to, as in `cutegemm.linear`.
        skip: glob patterns for the names of layers to leave as they are.
        weights: a checkpoint from `cutegemm.load`, to fill the model from.
        fp8_training: whether unquantised layers and experts train in FP8, as in `linear`.
        group_size: as in `cutegemm.quantize`.
        symmetric: as in `cutegemm.quantize`.
        fuse: whether decoder layers and MLPs run as fused kernels, and take our attention.
        head: whether to also quantise the output head, to INT8 by row beside 16-bit activations.

    Returns:
        The same model, or its replacement if it is itself one linear layer.

    Example:
        >>> cutegemm.quantize_model(torch.nn.Sequential(torch.nn.Linear(512, 256)), "fp8_block")[0]
        Linear(in_features=512, out_features=256, bias=True, format=fp8_block)
    """
    if format is None and weights is None and not (fp8_training or head):
        raise ValueError("Name a format, or pass weights=load(path), or fp8_training=True.")
    check_recipe(fp8_training)
    skip = [skip] if isinstance(skip, str) else list(skip)
    slots, reasons = slots_of(model), swap.left_out(model, skip)
    target, output = Target(format, group_size, symmetric), head_slot(model, skip) if head else None
    weights = None if weights is None else filling.named_as_in(model, slots, weights)
    found = {slot: (weights or {}).get(slot.key) for slot in slots.values()}
    given = {slot: x for slot, x in found.items() if isinstance(x, Quantized)}
    _leave_out_stacks(model, slots.values(), target, given, reasons)
    chosen = [
        slot
        for slot in slots.values()
        if slot.owner not in reasons
        and slot not in given
        and _needs_converting(model, slot, target, activations, fp8_training)
    ]
    _check_placement(model, [*given, *chosen], reasons)

    def new_weight(slot: Slot, device: str | None = None) -> Matrix:
        module = model.get_submodule(slot.owner)
        weight = getattr(module, slot.leaf) if device else offload.loaded(module, slot.leaf)
        if has_dtensor(weight) and target.format and slot not in given:
            weight = _whole(weight, device)
        if slot not in given:
            return target.convert(slot, slot.as_rows(weight).to(device or weight.device))
        # It is a copy, so that two models that were filled from one checkpoint share nothing.
        place = device or (given[slot] if weight.is_meta else weight).device
        return as_quantized(given[slot].parts.copied(lambda x: x.to(place, copy=True)))

    for slot in (*given, *chosen):  # on meta tensors first, so that an error changes nothing
        try:
            weight = new_weight(slot, "meta")
            if slot.is_stack and fp8_training:
                _check_trainable(slot, weight, fp8_training)
            elif slot.is_stack:
                operand = weight.parts if isinstance(weight, Quantized) else weight.stored()  # type: ignore[attr-defined]
                QuantizeInput(activations).name_for(operand)
            else:
                layer = Linear.from_weight(
                    weight, activations=activations, fp8_training=fp8_training
                )
                if has_dtensor(old := _parameter(model, slot)) and not has_dtensor(layer.weight):
                    shard_like(layer.weight, cast("DTensor", old))
        except (ValueError, TypeError) as error:
            advice = f"Or leave it out with skip=[{slot.owner!r}]."
            raise ValueError(f"{slot.owner}: {error} {advice}") from None
    if weights is not None:
        filling.fill(model, weights, slots, set(given))
    _warn_of_second_rounding([_parameter(model, slot) for slot in chosen], target)

    # A layer may have several names, and a weight several layers. Ids do not keep the old alive.
    ids = {x: (id(model.get_submodule(x.owner)), id(_parameter(model, x))) for x in slots.values()}
    new_layers: dict[int, Module] = {}
    new_weights: dict[int, Matrix] = {}
    for slot in (*given, *chosen):
        (layer_id, weight_id), dtype = ids[slot], _parameter(model, slot).dtype
        if layer_id in new_layers and not slot.is_stack:
            model = swap.replace(model, slot.owner, new_layers[layer_id])
            continue
        is_shared = weight_id in new_weights and slot not in given and not slot.is_stack
        weight = new_weights[weight_id] if is_shared else new_weight(slot)
        model = install(model, slot, weight, dtype, activations, fp8_training)
        new_layers[layer_id] = new = model.get_submodule(slot.owner)
        new_weights[weight_id] = offload.loaded(new, slot.leaf)
    quantize_head(model, output)
    for slot in slots.values():
        attributes = vars(model.get_submodule(slot.owner))
        attributes.pop(REASON, None)
        if slot.owner in reasons and slot not in given:
            attributes[REASON] = reasons[slot.owner]

    is_from_transformers = any(
        type(x).__module__.startswith("transformers.") for x in model.modules()
    )
    fuse_all = fusion.fuse
    if is_from_transformers and has_transformers_5():
        # With `cutegemm.hf` imported, any model that holds this one can be saved too.
        from cutegemm.hf.decoder.install import fuse as fuse_all
    (fuse_all if fuse else fusion.unfuse)(model)
    for each in transformers_models(model):
        from cutegemm.hf import quantizer

        quantizer.attach(each, target, fuse)
    if format is None or target.is_scaled:
        warn_of_unquantized(model)
    return model


def dequantize_model(model: Model) -> Model:
    """Puts back the model's plain layers, in place, with the quantised weights' values.

    Args:
        model: any module. The new weights are trainable unless it has other frozen parameters.

    Returns:
        The same model, or its replacement if it is itself one linear layer.

    Example:
        >>> cutegemm.dequantize_model(cutegemm.nn.Linear(512, 256, format="nvfp4"))
        Linear(in_features=512, out_features=256, bias=True)
    """
    model = swap.dequantize_layers(model)
    for each in transformers_models(model):
        from cutegemm.hf import quantizer

        quantizer.detach(each)
    return model


def _parameter(model: Module, slot: Slot) -> Tensor:
    return cast(Tensor, getattr(model.get_submodule(slot.owner), slot.leaf))


def _whole(weight: Tensor, device: str | None) -> Tensor:
    """A sharded layer is gathered, so that its scales are those that one process would find."""
    if device:
        return torch.empty(weight.shape, dtype=weight.dtype, device=device)
    return cast("DTensor", weight).full_tensor().detach()


def _check_trainable(slot: Slot, weight: Matrix, fp8_training: bool | str) -> None:
    if isinstance(weight, Quantized | QuantizedWeight):
        raise ValueError("A frozen weight needs a scaled format, and no fp8_training.")
    check_sizes(fp8_training, *slot.shape[1:])


def _leave_out_stacks(
    model: Module,
    slots: Iterable[Slot],
    target: Target,
    given: Mapping[Slot, Quantized],
    reasons: dict[str, str],
) -> None:
    """Adds to `reasons` the modules of experts that cannot be converted."""
    for slot in (x for x in slots if x.is_stack):
        module = model.get_submodule(slot.owner)
        if hasattr(module, "_hf_hook") and not isinstance(module, experts.Experts):
            reasons.setdefault(slot.owner, HOOKED)  # its hook would go on calling the old `forward`
            if slot in given:
                raise ValueError(f"{slot.owner} cannot be filled: {HOOKED}.")
        if target.is_scaled and (reason := target.misfit(slot)):
            reasons.setdefault(slot.owner, reason)


def _needs_converting(
    model: Module, slot: Slot, target: Target, activations: str | None, fp8_training: bool | str
) -> bool:
    module, weight = model.get_submodule(slot.owner), _parameter(model, slot)
    if slot.is_stack:
        is_offloaded = offload.offload_hooks(getattr(module, "_hf_hook", None))
        is_frozen = any(isinstance(x, QuantizedWeight) for x in module.parameters())
        trains = bool(fp8_training) and not is_frozen
        if is_offloaded or not (target.is_scaled or trains):
            return False
    if not isinstance(weight, QuantizedWeight):
        return bool(target.format or fp8_training)
    is_same = target.holds(weight) and activations in ("auto", getattr(module, "activations", 0))
    return bool(target.format) and not is_same


def _warn_of_second_rounding(converted: list[Tensor], target: Target) -> None:
    weights, format = (
        [x for x in converted if isinstance(x, QuantizedWeight)],
        target.format,
    )
    if formats := {x.whole().format for x in weights if not target.holds(x)}:
        warnings.warn(
            f"Layers in {' and '.join(sorted(formats))} are rounded a second time, to {format}. "
            "Start from the 16-bit model for the best accuracy, or name them in skip to keep them.",
            stacklevel=3,
        )


def _check_placement(model: Module, slots: list[Slot], reasons: dict[str, str]) -> None:
    """Refuses weights whose values are not all within reach."""
    if name := next((name for name, why in reasons.items() if why == swap.SHARDED), None):
        raise ValueError(
            f"{name} is sharded, as by tp_plan or fully_shard, which cannot follow a "
            "change of layers. Quantise the whole model first, then call fully_shard or "
            "parallelize_module."
        )
    hooked = {x for x in model.modules() if offload.offload_hooks(getattr(x, "_hf_hook", None))}
    for slot in slots if hooked else ():
        if model.get_submodule(slot.owner) not in hooked and _parameter(model, slot).is_meta:
            raise ValueError(
                f"{slot.owner} is offloaded with its parent. Quantise before offloading."
            )
