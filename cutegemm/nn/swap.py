"""Which of a model's layers to quantise, and how one layer takes another's place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeVar, cast

import torch
from torch.nn import Module, Parameter

from cutegemm.core.checks import has_dtensor
from cutegemm.core.torch_private import adopt_hooks
from cutegemm.formats.quantized import Matrix
from cutegemm.nn import experts, offload
from cutegemm.nn.fusion import unfuse
from cutegemm.nn.linear import Linear, is_linear, is_transposed
from cutegemm.nn.shards import quantized_shard, shard_like
from cutegemm.nn.weight import QuantizedWeight

Model = TypeVar("Model", bound=Module)

# Why a layer stays unquantised. These ones are intended, so nothing warns of them.
SKIPPED, HEAD, ROUTER, ADAPTER = "named in skip", "an output head", "a router", "a PEFT adapter"
IN_CHECKPOINT = "the checkpoint has it unquantised"
TIED = "tied to a tensor that is not quantised"
SHARDED = "it is sharded"
ADAPTER_NAMES = "lora_A", "lora_B", "modules_to_save"
ROUTER_NAMES = "gate", "router", "shared_expert_gate"


def linear_layers(model: Module) -> dict[str, Module]:
    """A layer with several names appears under each."""
    return {k: v for k, v in model.named_modules(remove_duplicate=False) if is_linear(v)}


def weight_name(layer_name: str) -> str:
    return f"{layer_name}.weight".lstrip(".")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def left_out(model: Module, skip: str | Iterable[str] = ()) -> dict[str, str]:
    """The linear layers and modules of experts that are to stay as they are, with the reasons."""
    layers, skip = linear_layers(model), [skip] if isinstance(skip, str) else list(skip)
    stacks = experts.expert_modules(model)
    if unused := [x for x in skip if not any(matches(name, [x]) for name in layers | stacks)]:
        example = next(iter(layers), "")
        raise ValueError(
            f"skip={unused[0]!r} matches no linear layer. They are named like {example!r}."
        )
    heads, routers = set(_heads(model)), set(_routers(model))
    in_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    # FSDP2 and transformers' `tp_plan` refer to the layers themselves, so none can be swapped.
    has_fsdp = any(hasattr(type(x), "unshard") for x in model.modules())
    reasons = {}
    for name, layer in layers.items():
        if matches(name, skip):
            reasons[name] = SKIPPED
        elif matches(name, ADAPTER_NAMES):
            reasons[name] = ADAPTER
        elif matches(name, ["lm_head"]) or layer in heads:
            reasons[name] = HEAD
        elif layer in routers:
            reasons[name] = ROUTER
        elif matches(name, in_fp32):
            reasons[name] = "the model requires it in FP32"
        elif has_dtensor(layer.weight) and (has_fsdp or "forward" in vars(layer)):
            reasons[name] = SHARDED
        elif not isinstance(layer.weight, Parameter):
            reasons[name] = "its weight is computed by a hook"
        elif "forward" in vars(layer) and not hasattr(layer, "_hf_hook"):
            reasons[name] = "its forward method was replaced"
    for name, module in stacks.items():
        if matches(name, skip):
            reasons[name] = SKIPPED
        elif matches(name, ADAPTER_NAMES):
            reasons[name] = ADAPTER
        elif has_dtensor(*module.parameters()):
            reasons[name] = SHARDED
        elif "forward" in vars(module) and not hasattr(module, "_hf_hook"):
            reasons[name] = "its forward method was replaced"
    chosen = {weight_name(name) for name in layers if name not in reasons}
    for names in tied_names(model):
        if not names <= chosen:
            reasons |= {x.removesuffix("weight").rstrip("."): TIED for x in names & chosen}
    return reasons


def tied_names(model: Module) -> list[set[str]]:
    """The names of each shared parameter. transformers ties a model only once it is loaded."""
    names = defaultdict(set)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].add(name)
    declared: dict[str, set[str]] = defaultdict(set)
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        declared[source] |= {target, source}
    return [each for each in (*names.values(), *declared.values()) if len(each) > 1]


def is_transformers_model(module: Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _heads(model: Module) -> Iterator[object]:
    """A transformers model's layers that lie outside its base model, such as a classifier."""
    for each in filter(is_transformers_model, model.modules()):
        yield cast(object, each.get_output_embeddings())  # type: ignore[operator]
        if each.base_model is not each:
            inner = [x for x in each.modules() if x is not each and is_transformers_model(x)]
            inner.append(cast(Module, each.base_model))
            yield from set(each.modules()).difference(*(x.modules() for x in inner))


def _routers(model: Module) -> Iterator[Module]:
    for each in model.modules():
        children = dict(each.named_children())
        if children.keys() & {"experts", "input_linear"}:
            yield from (
                x for name in ROUTER_NAMES if name in children for x in children[name].modules()
            )


def swapped(
    layer: Module,
    weight: Matrix,
    dtype: torch.dtype,
    activations: str | None = "auto",
    fp8_training: bool | str = False,
) -> Linear:
    """A `Linear` with this `[N, K]` weight, and with the layer's bias, hooks and attributes."""
    new = Linear.from_weight(
        weight,
        offload.loaded(layer, "bias"),
        activations=activations,
        fp8_training=fp8_training,
        dtype=dtype,
    )
    if has_dtensor(layer.weight) and not has_dtensor(new.weight):
        new.weight = Parameter(shard_like(new.weight, layer.weight), new.weight.requires_grad)  # type: ignore[arg-type]
    plain_class = getattr(layer, "plain_class", type(layer))
    if plain_class is not Linear.plain_class:
        new.plain_class = plain_class
    _inherit(layer, new, ("activations", "fp8_training"))
    return new


def _inherit(old: Module, new: Module, but: tuple[str, ...]) -> None:
    """The dictionaries of hooks are shared, so that the handles of hooks still remove them."""
    dropped = *but, "_parameters", "_mirror", "_compiled_call_impl", *offload.HOOK_ATTRIBUTES
    vars(new).update({k: v for k, v in vars(old).items() if k not in dropped})
    for name, parameter in old.named_parameters(recurse=False):
        if name not in ("weight", "bias"):
            new.register_parameter(name, parameter)
    adopt_hooks(new)
    offload.move_hook(old, new)


def replace(model: Model, name: str, layer: Module) -> Model:
    """Returns the model, or the new layer if it takes the whole model's place."""
    if not name:
        return cast(Model, layer)
    model.set_submodule(name, layer)
    parent, _, leaf = name.rpartition(".")
    if leaf == "base_layer":  # PEFT has noted which way round the old layer's weight was
        for each in model.get_submodule(parent).modules():
            if hasattr(each, "fan_in_fan_out"):
                vars(each)["fan_in_fan_out"] = is_transposed(layer)
    return model


def dequantize_layers(model: Model) -> Model:
    """Puts back the layers that were swapped, and leaves no quantised weight anywhere."""
    unfuse(model)
    values: dict[int, Parameter] = {}  # by the quantised weight's id, so that ties are kept
    parameters = list(model.parameters())  # this keeps their ids from being reused
    # A model with frozen layers of its own, as under PEFT, does not gain trainable ones.
    is_trainable = all(x.requires_grad for x in parameters if type(x) is Parameter)

    def plain(layer: Module, name: str, transposed: bool = False) -> Parameter:
        key, weight = id(getattr(layer, name)), offload.loaded(layer, name)
        if key not in values:
            is_quantized = isinstance(weight, QuantizedWeight)
            new = weight.dequantize() if is_quantized else weight
            if quantized_shard(weight) is not None:
                is_quantized, new = True, weight * 1  # any arithmetic gives the values
            if is_quantized or transposed:
                new = (new.detach().T if transposed else new).contiguous()
                new = Parameter(new, is_trainable if is_quantized else weight.requires_grad)
            values[key] = cast(Parameter, new)
        return values[key]

    done: dict[Module, Module] = {}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if type(layer) is Linear and layer not in done:
            done[layer] = new = torch.nn.Linear(
                layer.in_features, layer.out_features, device="meta"
            )
            new.__class__ = layer.plain_class  # type: ignore[assignment]
            new.weight = plain(layer, "weight", is_transposed(new))
            new.bias = cast(Parameter, offload.loaded(layer, "bias"))
            _inherit(layer, new, ("activations", "fp8_training", "plain_class"))
        elif layer not in done:
            for key, parameter in list(layer.named_parameters(recurse=False)):
                if isinstance(parameter, QuantizedWeight) or quantized_shard(parameter) is not None:
                    setattr(layer, key, plain(layer, key))
            experts.restore_class(layer)
        model = replace(model, name, done[layer]) if layer in done else model
    return model
