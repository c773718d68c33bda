"""`quantize_model`."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from cutegemm.formats.quantized import Quantized
from cutegemm.nn.layers import Model, is_linear, weight_of
from cutegemm.nn.linear import Linear, convert

ALWAYS_SKIPPED = "lm_head", "lora_A", "lora_B"


def quantize_model(
    model: Model, format: str | None = None, *, activations: str | None = "auto",
    skip: str | Iterable[str] = (), weights: Mapping[str, Tensor | Quantized] | None = None,
    fp8_training: bool = False,
) -> Model:  # fmt: skip
    """Swap the model's linear layers for `cutegemm.nn.Linear`, in place. See docs/models.md."""
    if format is None and weights is None and not fp8_training:
        raise ValueError("Name a format, or pass weights=load(path), or fp8_training=True.")
    options: dict[str, Any] = {"activations": activations, "fp8_training": fp8_training}
    layers = {k: v for k, v in model.named_modules(remove_duplicate=False) if is_linear(v)}
    chosen = _chosen(model, layers, [skip] if isinstance(skip, str) else list(skip))
    stored = {k: v for k, v in (weights or {}).items() if isinstance(v, Quantized)}
    given = {name: stored[_key(name)] for name in layers if _key(name) in stored}
    names = [*given, *(x for x in chosen if x not in given and (format or fp8_training))]

    def swapped(name: str, device: Any = None) -> Linear:
        layer = layers[name]
        weight = given.get(name) or weight_of(layer)
        weight = weight.to(device or (weight if layer.weight.is_meta else layer.weight).device)
        if format and isinstance(weight, Tensor):
            weight = convert(weight, format)
        return Linear.from_weight(weight, layer.bias, **options).train(layer.training)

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


def _chosen(model: torch.nn.Module, layers: dict[str, Any], skip: list[str]) -> list[str]:
    """Not those that are skipped, quantised already, or tied to an embedding."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    if idle := [x for x in skip if not any(matches(name, x) for name in layers)]:
        example = next(iter(layers), "")
        raise ValueError(
            f"skip={idle[0]!r} matches no linear layer. They are named like {example!r}."
        )
    tied = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    return [
        name
        for name, layer in layers.items()
        if not any(matches(name, pattern) for pattern in (*skip, *ALWAYS_SKIPPED))
        and id(layer.weight) not in tied
        and isinstance(weight_of(layer), Tensor)
    ]


def _fill(model: torch.nn.Module, weights: Mapping[str, Any], quantised: dict[str, Any]) -> None:
    """Load all but the quantised layers' weights, once every name and shape is seen to fit."""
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
