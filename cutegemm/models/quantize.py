"""`quantize_model` and `dequantize_model`."""

import warnings
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutegemm.formats.checkpoints.schemes import is_spare
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.models import experts as model_experts
from cutegemm.models.target import Target
from cutegemm.nn import experts, fusion, offload, swap
from cutegemm.nn.linear import Linear, convert, is_transposed, weight_of
from cutegemm.nn.summary import REASON, warn_of_unquantized
from cutegemm.nn.swap import Model, weight_name
from cutegemm.nn.weight import QuantizedWeight


def quantize_model(
    model: Model, format: str | None = None, *, activations: str | None = "auto",
    skip: str | Iterable[str] = (), weights: Mapping[str, Tensor | Quantized] | None = None,
    fp8_training: bool = False, group_size: int | None = None, symmetric: bool = True,
    fuse: bool = True,
) -> Model:  # fmt: skip
    """Quantises the model's linear layers and experts, in place. See docs/models.md.

    Args:
        model: any module. Its output heads, routers and embeddings are left as they are.
        format: the format to quantise each `[N, K]` weight to.
        activations: the format to quantise each layer's input to, as in `cutegemm.linear`.
        skip: glob patterns for the names of layers to leave as they are.
        weights: a checkpoint from `cutegemm.load`, to fill the model from.
        fp8_training: whether unquantised layers train in block-scaled FP8.
        group_size: as in `cutegemm.quantize`.
        symmetric: as in `cutegemm.quantize`.
        fuse: whether MLPs get the gated epilogue, and layers with one input share its quantiser.

    Returns:
        The same model, or its replacement if it is itself one linear layer.

    Example:
        >>> cutegemm.quantize_model(torch.nn.Sequential(torch.nn.Linear(512, 256)), "fp8_block")[0]
        Linear(in_features=512, out_features=256, bias=True, format=fp8_block)
    """
    if format is None and weights is None and not fp8_training:
        raise ValueError("Name a format, or pass weights=load(path), or fp8_training=True.")
    layers, reasons = swap.linear_layers(model), swap.left_out(model, skip)
    if weights is not None:
        weights = experts.with_stacks(model, _named_as_in(model, weights))
    stored = {k: v for k, v in (weights or {}).items() if isinstance(v, Quantized)}
    given = {name: stored[weight_name(name)] for name in layers if weight_name(name) in stored}
    target = Target(format, group_size, symmetric)
    chosen = [
        name for name, layer in layers.items()
        if name not in reasons and name not in given
        and _needs_converting(layer, target, activations, fp8_training)
    ]  # fmt: skip
    _check_placement(model, {name: layers[name] for name in (*given, *chosen)}, reasons)

    def new_weight(name: str, device: str | None = None) -> Matrix:
        layer = layers[name]
        weight = cast(Tensor, layer.weight if device else offload.loaded(layer, "weight"))
        if name in given:
            return given[name].to(device or (given[name] if weight.is_meta else weight).device)
        weight = (weight.T if is_transposed(layer) else weight).to(device or weight.device)
        if isinstance(weight, QuantizedWeight) and target.holds(weight):
            return weight
        return convert(weight, format, group_size, symmetric) if format else weight

    for name in (*given, *chosen):  # on meta tensors first, so that an error changes nothing
        try:
            weight = new_weight(name, "meta")
            Linear.from_weight(weight, activations=activations, fp8_training=fp8_training)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name}: {error} Or leave it out with skip=[{name!r}].") from None
    stacks = model_experts.plan(model, target, activations, stored, reasons)
    if weights is not None:
        _fill(model, weights, {name: layers[name] for name in given})
    converted = [model.get_parameter(name) for name, x in stacks.items() if x is None]
    _warn_of_second_rounding([*(layers[name].weight for name in chosen), *converted], target)

    # A layer may have several names, and a weight several layers. Ids do not keep the old alive.
    ids = {name: (id(layer), id(layer.weight)) for name, layer in layers.items()}
    new_layers: dict[int, Linear] = {}
    new_weights: dict[int, Matrix] = {}
    for name in (*given, *chosen):
        (layer_id, weight_id), dtype = ids[name], cast(Tensor, layers[name].weight).dtype
        if layer_id not in new_layers:
            is_shared = weight_id in new_weights and name not in given
            weight = new_weights[weight_id] if is_shared else new_weight(name)
            new = swap.swapped(layers[name], weight, dtype, activations, fp8_training)
            new_layers[layer_id], new_weights[weight_id] = new, offload.loaded(new, "weight")
        model = swap.replace(model, name, new_layers[layer_id])
        del layers[name]  # which frees its weight
    model_experts.convert_all(model, stacks, target, activations)
    for name, layer in (layers | experts.expert_modules(model)).items():
        vars(layer).pop(REASON, None)
        vars(layer).update({REASON: reasons[name]} if name in reasons else {})

    (fusion.fuse if fuse else fusion.unfuse)(model)
    for each in _transformers_models(model):
        from cutegemm.hf import quantizer

        quantizer.attach(each, format, group_size, symmetric, fuse)
    if format is None or find_format(format).scale_dtypes:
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
    for each in _transformers_models(model):
        from cutegemm.hf import quantizer

        quantizer.detach(each)
    return model


def _transformers_models(model: Module) -> list[Module]:
    """Those that `cutegemm.hf` can serve, with the outermost first."""
    found = list(filter(swap.is_transformers_model, model.modules()))
    return found if found and int(version("transformers").split(".")[0]) >= 5 else []


def _needs_converting(
    layer: Module, target: Target, activations: str | None, fp8_training: bool
) -> bool:
    if not isinstance(layer.weight, QuantizedWeight):
        return bool(target.format or fp8_training)
    is_same = target.holds(layer.weight)
    return bool(target.format) and not (
        is_same and activations in ("auto", getattr(layer, "activations", 0))
    )


def _warn_of_second_rounding(converted: list[object], target: Target) -> None:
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


def _check_placement(model: Module, layers: dict[str, Module], reasons: dict[str, str]) -> None:
    """Refuses weights whose values are not all within reach."""
    if name := next((name for name, why in reasons.items() if why == swap.SHARDED), None):
        raise ValueError(
            f"{name} is sharded, as by tp_plan or fully_shard, and a DTensor cannot be "
            "quantised. Quantise the whole model first, or use device_map."
        )
    hooked = [x for x in model.modules() if offload.offload_hooks(getattr(x, "_hf_hook", None))]
    for name, layer in layers.items():
        if hooked and layer not in hooked and cast(Tensor, layer.weight).is_meta:
            raise ValueError(f"{name} is offloaded with its parent. Quantise before offloading.")


def _named_as_in(model: Module, weights: Mapping[str, Matrix]) -> dict[str, Matrix]:
    names = model.state_dict().keys()
    found = {k: v for k, v in weights.items() if k in names or not is_spare(k, v)}
    if model in _transformers_models(model) and not found.keys() <= names:
        from cutegemm.hf import loading

        return loading.renamed(model, found)
    return found


def _fill(model: Module, weights: Mapping[str, Matrix], quantised: dict[str, Module]) -> None:
    """Loads all but the quantised layers' weights, after checking every name and shape."""
    state = dict(model.state_dict(keep_vars=True))
    for name, layer in swap.linear_layers(model).items():
        if isinstance(layer.weight, QuantizedWeight):  # its state has several keys
            prefix = weight_name(name).removesuffix("weight")
            state = {k: v for k, v in state.items() if k.rpartition(".")[0] != name}
            state |= {prefix + k: v for k, v in layer.named_parameters(recurse=False)}
    replaced = {weight_name(name): weight_of(x).shape for name, x in quantised.items()}
    for name, shape in experts.stack_shapes(model).items():
        state = {k: v for k, v in state.items() if name not in (k, k.rpartition(".")[0])}
        key = f"{name}.weight" if isinstance(weights.get(f"{name}.weight"), Quantized) else name
        state[key] = model.get_parameter(name)
        replaced |= {key: torch.Size(shape)} if key != name else {}
    shapes = {key: tuple(x.shape) for key, x in state.items()}
    shapes |= {key: tuple(shape) for key, shape in replaced.items()}
    for key, value in weights.items():
        if isinstance(value, Quantized) and key not in replaced:
            raise ValueError(
                f"{key} is not a weight that this model can hold. Pop it, for grouped_mm."
            )
        if shapes.get(key) != tuple(value.shape):
            has = f"it as {list(shapes[key])}" if key in shapes else "no place for it"
            raise ValueError(f"{key} is {list(value.shape)}, but the model has {has}. Pop it.")
    # Tied names share one source, and a plain one comes first.
    ordered = sorted(weights.items(), key=lambda item: isinstance(item[1], Tensor))
    sources = {id(state[key]): value for key, value in ordered}
    for names in swap.tied_names(model):  # a model on the meta device may not be tied yet
        for source in [weights[key] for key in sorted(names & weights.keys())][:1]:
            sources = {id(state[key]): source for key in names & state.keys()} | sources
    if missing := [key for key, x in state.items() if id(x) not in sources]:
        raise ValueError(f"The weights lack {missing[0]}, and {len(missing) - 1} more.")
    if any(offload.offload_hooks(getattr(x, "_hf_hook", None)) for x in model.modules()):
        raise ValueError("An offloaded model cannot be filled. Pass weights= before offloading it.")
    if model in _transformers_models(model):
        from cutegemm.hf import loading

        loading.compute_meta_buffers(model)
    for target in {id(x): x for key, x in state.items() if key not in replaced}.values():
        value = sources[id(target)]
        value = value.dequantize() if isinstance(value, Quantized) else value
        if target.is_meta:
            new = value.to(target.dtype)
            new = (
                Parameter(new, target.requires_grad)
                if isinstance(target, Parameter)
                else new.clone()
            )
            torch.utils.swap_tensors(target, new)
        else:
            target.detach().copy_(value)
