"""Fills a model from what `load` returned, and accounts for every tensor of both."""

from collections.abc import Mapping, Set
from importlib.metadata import version
from itertools import chain

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutegemm.formats.checkpoints.experts import joined
from cutegemm.formats.checkpoints.schemes import is_code, is_spare
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.nn import experts, offload, swap
from cutegemm.nn.conversion import Slot


def has_transformers_5() -> bool:
    return int(version("transformers").split(".")[0]) >= 5


def transformers_models(model: Module) -> list[Module]:
    """Those that `cutegemm.hf` can serve, with the outermost first."""
    found = list(filter(swap.is_transformers_model, model.modules()))
    return found if found and has_transformers_5() else []


def named_as_in(
    model: Module, slots: Mapping[str, Slot], weights: Mapping[str, Matrix]
) -> dict[str, Matrix]:
    """A checkpoint under the model's own names, with its experts joined into stacks."""
    names = model.state_dict().keys()
    found = {k: v for k, v in weights.items() if k in names or not is_spare(k, v)}
    if model in transformers_models(model) and not found.keys() <= names:
        from cutegemm.hf import loading

        found = loading.renamed(model, found)
    shapes = {name: x.shape for name, x in slots.items() if x.is_stack}
    for stack, parts in experts.stacks_in(model, shapes, found).items():
        if (whole := joined([[found[name] for name in each] for each in parts])) is not None:
            for name in chain(*parts):
                del found[name]
            found[f"{stack}.weight"] = whole
    return found


def fill(
    model: Module, weights: Mapping[str, Matrix], slots: Mapping[str, Slot], given: Set[Slot]
) -> None:
    """Loads all but the given slots' quantised weights, after checking every name and shape."""
    state = dict(model.state_dict(keep_vars=True))
    for slot in given:
        state[slot.key] = state.pop(slot.name)
    replaced = {slot.key: slot.shape for slot in given}
    shapes = {key: tuple(x.shape) for key, x in state.items()} | replaced
    for key, value in weights.items():
        if isinstance(value, Quantized) and key not in replaced:
            raise ValueError(
                f"{key} is not a weight that this model can hold. Pop it, for grouped_mm."
            )
        if shapes.get(key) != tuple(value.shape):
            has = f"it as {list(shapes[key])}" if key in shapes else "no place for it"
            raise ValueError(f"{key} is {list(value.shape)}, but the model has {has}. Pop it.")
        if isinstance(value, Tensor) and _is_weight(state[key]) and is_code(value):
            raise ValueError(f"{key} is {value.dtype} with no scale. Pass it as a Quantized.")
    # Tied names share one source, and a plain one comes first.
    ordered = sorted(weights.items(), key=lambda item: isinstance(item[1], Tensor))
    sources = {id(state[key]): value for key, value in ordered}
    for names in swap.tied_names(model):  # a model on the meta device may not be tied yet
        for source in [weights[key] for key in sorted(names) if key in weights][:1]:
            for key in filter(state.__contains__, names):
                sources.setdefault(id(state[key]), source)
    if missing := [key for key, x in state.items() if id(x) not in sources]:
        raise ValueError(f"The weights lack {missing[0]}, and {len(missing) - 1} more.")
    if any(offload.offload_hooks(getattr(x, "_hf_hook", None)) for x in model.modules()):
        raise ValueError("An offloaded model cannot be filled. Pass weights= before offloading it.")
    if model in transformers_models(model):
        from cutegemm.hf import loading

        loading.compute_meta_buffers(model)
    for target in {id(x): x for key, x in state.items() if key not in replaced}.values():
        _copy_into(target, sources[id(target)])


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, Parameter) and not is_code(x)


def _copy_into(target: Tensor, source: Matrix) -> None:
    value = source.dequantize() if isinstance(source, Quantized) else source
    if not target.is_meta:
        target.detach().copy_(value)
        return
    new = value.to(target.dtype, copy=True)
    new = Parameter(new, target.requires_grad) if isinstance(target, Parameter) else new
    torch.utils.swap_tensors(target, new)
