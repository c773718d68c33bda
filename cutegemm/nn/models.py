"""`quantize_model` and `patch_peft`, which swap the layers of a model."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar, cast

import torch
from torch import Tensor

from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.nn.linear import Linear, convert, is_linear, weight_of

Model = TypeVar("Model", bound=torch.nn.Module)

ALWAYS_SKIPPED = "lm_head", "lora_A", "lora_B"


def quantize_model(
    model: Model, format: str | None = None, *, activations: str | None = "auto",
    skip: str | Iterable[str] = (), weights: Mapping[str, Tensor | Quantized] | None = None,
    fp8_training: bool = False,
) -> Model:  # fmt: skip
    """Swaps the model's linear layers for `cutegemm.nn.Linear`, in place. See docs/models.md.

    Args:
        model: any module. Its output head, and layers tied to an embedding, are left as they are.
        format: the format to quantise each `[N, K]` weight to.
        activations: the format to quantise each layer's input to, as in `cutegemm.linear`.
        skip: glob patterns for the names of layers to leave as they are.
        weights: a checkpoint from `cutegemm.load`, to fill the model from.
        fp8_training: whether unquantised layers train in block-scaled FP8.

    Returns:
        The same model, or its replacement if it is itself one linear layer.

    Example:
        >>> cutegemm.quantize_model(torch.nn.Sequential(torch.nn.Linear(512, 256)), "fp8_block")[0]
        Linear(in_features=512, out_features=256, bias=True, format=fp8_block)
    """
    if format is None and weights is None and not fp8_training:
        raise ValueError("Name a format, or pass weights=load(path), or fp8_training=True.")
    layers = {k: v for k, v in model.named_modules(remove_duplicate=False) if is_linear(v)}
    chosen = _chosen(model, layers, [skip] if isinstance(skip, str) else list(skip))
    stored = {k: v for k, v in (weights or {}).items() if isinstance(v, Quantized)}
    given = {name: stored[_key(name)] for name in layers if _key(name) in stored}
    names = [*given, *(x for x in chosen if x not in given and (format or fp8_training))]

    def swapped(name: str, device: str | None = None) -> Linear:
        layer = cast(torch.nn.Linear, layers[name])
        weight = given.get(name) or weight_of(layer)
        weight = weight.to(device or (weight if layer.weight.is_meta else layer.weight).device)
        if format and isinstance(weight, Tensor):
            weight = convert(weight, format)
        new = Linear.from_weight(
            weight, layer.bias, activations=activations, fp8_training=fp8_training
        )
        return new.train(layer.training)

    for name in names:  # on meta tensors first, so that an error leaves the model as it was
        try:
            swapped(name, "meta")
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name}: {error} Or leave it out with skip=[{name!r}].") from None
    if weights is not None:
        _fill(model, weights, {name: layers[name] for name in given})
    done: dict[int, Linear] = {}
    for name in names:
        number = id(layers[name])  # one layer may have several names
        done[number] = done.get(number) or swapped(name)
        if not name:
            return done[number]  # type: ignore[return-value]
        model.set_submodule(name, done[number])
        del layers[name]  # which frees its weight
    return model


def _key(name: str) -> str:
    return f"{name}.weight".lstrip(".")


def _chosen(
    model: torch.nn.Module, layers: dict[str, torch.nn.Module], skip: list[str]
) -> list[str]:
    """The layers that are not skipped, quantised already, or tied to an embedding."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    if unused := [x for x in skip if not any(matches(name, x) for name in layers)]:
        example = next(iter(layers), "")
        raise ValueError(
            f"skip={unused[0]!r} matches no linear layer. They are named like {example!r}."
        )
    tied = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    return [
        name
        for name, layer in layers.items()
        if not any(matches(name, pattern) for pattern in (*skip, *ALWAYS_SKIPPED))
        and id(layer.weight) not in tied
        and isinstance(weight_of(layer), Tensor)
    ]


def _fill(
    model: torch.nn.Module, weights: Mapping[str, Matrix], quantised: dict[str, torch.nn.Module]
) -> None:
    """Loads all but the quantised layers' weights, after checking every name and shape."""
    state = model.state_dict(keep_vars=True)
    shapes = {key: tuple(x.shape) for key, x in state.items()}
    shapes |= {_key(name): tuple(weight_of(layer).shape) for name, layer in quantised.items()}
    for key, value in weights.items():
        if isinstance(value, Quantized) and key not in map(_key, quantised):
            raise ValueError(f"{key} is not a linear layer's weight here. Pop it, for grouped_mm.")
        if shapes.get(key) != tuple(value.shape):
            has = f"it as {list(shapes[key])}" if key in shapes else "no place for it"
            raise ValueError(f"{key} is {list(value.shape)}, but the model has {has}. Pop it.")
    sources = {id(state[key]): value for key, value in weights.items()}  # tied names share one
    if missing := [key for key, x in state.items() if id(x) not in sources]:
        raise ValueError(f"The weights lack {missing[0]}, and {len(missing) - 1} more.")
    for target in {id(x): x for x in state.values()}.values():
        if isinstance(value := sources[id(target)], Quantized):
            continue
        if target.is_meta:
            new = value.to(target.dtype)
            is_parameter = isinstance(target, torch.nn.Parameter)
            new = torch.nn.Parameter(new, target.requires_grad) if is_parameter else new.clone()
            torch.utils.swap_tensors(target, new)
        else:
            target.detach().copy_(value)


def patch_peft(model: Model) -> Model:
    """Makes each LoRA linear layer of a PEFT model a `LoRALinear`, in place.

    Args:
        model: a model that `peft.get_peft_model` returned. Its state dict keeps its keys.

    Returns:
        The same model.

    Example:
        >>> import peft
        >>> model = torch.nn.Sequential(torch.nn.Linear(512, 256))
        >>> model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
        >>> model = cutegemm.patch_peft(model)
        >>> model(torch.randn(16, 512)).shape
        torch.Size([16, 256])
    """
    from cutegemm.nn.peft_layer import PeftLinear, PeftLoRALinear

    layers = [x for x in model.modules() if type(x) in (PeftLinear, PeftLoRALinear)]
    if not (layers := [layer for layer in layers if is_linear(layer.get_submodule("base_layer"))]):
        raise ValueError("The model has no LoRA linear layer. Call peft.get_peft_model first.")
    for layer in layers:
        layer.__class__ = PeftLoRALinear
    return model
