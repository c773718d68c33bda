"""`patch_peft`, and what PEFT needs of quantised layers without it."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import cast

from torch import Tensor
from torch.nn import Module, ModuleDict, Parameter
from torch.nn.modules.module import register_module_module_registration_hook

from cutegemm.nn.experts import Experts
from cutegemm.nn.holder import WeightHolder, on_first_weight
from cutegemm.nn.linear import is_linear
from cutegemm.nn.swap import Model, dequantize_layers
from cutegemm.nn.weight import QuantizedWeight
from cutegemm.ops.moe.moe import Adapter

HOLDS_COPIES = "_holds_trainable_copies"
BEFORE_MERGE = "_quantized_before_merge"  # on an adapter's layer: the weight that it replaced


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
    _adapt(PeftLinear)
    return model


def _adapt_to_peft(parent: Module, name: str, child: Module | None) -> Module | None:
    """It sees each module that is given to another, because PEFT has no hook for either case."""
    if name == "base_layer" and type(parent).__module__.startswith("peft."):
        _adapt(type(parent))
    elif name == "modules_to_save" and isinstance(child, ModuleDict):
        setattr(child, HOLDS_COPIES, True)
    elif child is not None and HOLDS_COPIES in vars(parent):
        # PEFT trains copies of these, and a quantised copy would stay frozen.
        if any(isinstance(x, QuantizedWeight) for x in child.parameters()):
            return dequantize_layers(child)
    return None


def _adapt(kind: type) -> None:
    """Wraps the methods of an adapter's layer that would misuse a quantised weight."""
    wrappers: dict[str, Callable] = {"merge": _before_merge, "unmerge": _after_unmerge}
    if kind.__name__ == "ParamWrapper":
        wrappers["forward"] = _with_low_rank_experts
    for name, wrapper in wrappers.items():
        method = getattr(kind, name, None)
        if method is not None and not hasattr(method, BEFORE_MERGE):
            setattr(new := wraps(method)(wrapper(method)), BEFORE_MERGE, True)
            setattr(kind, name, new)


def _target(layer: Module) -> tuple[Module, str]:
    base = cast(Callable[[], Module], layer.get_base_layer)()
    return base, getattr(layer, "parameter_name", "weight")


def _with_low_rank_experts(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PEFT would add the adapter to a 16-bit copy of the stack, and keep that for the backward."""

    def forward(self: Module, *arguments: object, **options: object) -> Tensor:
        base, name = _target(self)
        is_off = self.disable_adapters or self.merged or "adapter_names" in options
        if is_off or not isinstance(base, Experts) or name not in base.stored():
            return method(self, *arguments, **options)
        before = base.adapters
        base.adapters = {**before, name: _adapters(self, base)}
        try:
            return cast(Tensor, self.get_submodule("base_layer")(*arguments, **options))
        finally:
            base.adapters = before

    return forward


def _adapters(layer: Module, base: Experts) -> list[Adapter]:
    """PEFT holds the factors of all the experts in two linear layers."""
    found, count = [], cast(int, layer.num_experts)
    is_swapped = getattr(layer, "_did_swap_in_out_features", False)
    for name in cast(list[str], layer.active_adapters):
        if name in cast(ModuleDict, layer.lora_A):
            a, b = (cast(Tensor, layer.get_submodule(f"lora_{x}.{name}").weight) for x in "AB")
            a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
            b = b * cast(dict[str, float], layer.scaling)[name]
            is_by_row = is_swapped != base.holds_transposes()
            found.append(Adapter(a, b) if is_by_row else Adapter(b.mT, a.mT))
    return found


def _before_merge(method: Callable[..., None]) -> Callable[..., None]:
    """Rounding the sum would lose most of an adapter's change. An unmerge restores the old bits."""

    def merge(self: Module, *arguments: object, **options: object) -> None:
        base, name = _target(self)
        if isinstance(base, WeightHolder) and (weight := base.stored().get(name)) is not None:
            vars(self)[BEFORE_MERGE] = weight
            setattr(base, name, Parameter(weight.dequantize().contiguous(), requires_grad=False))
        try:
            method(self, *arguments, **options)
        finally:
            _restore_unless_merged(self)

    return merge


def _after_unmerge(method: Callable[..., None]) -> Callable[..., None]:
    def unmerge(self: Module, *arguments: object, **options: object) -> None:
        method(self, *arguments, **options)
        _restore_unless_merged(self)

    return unmerge


def _restore_unless_merged(layer: Module) -> None:
    if BEFORE_MERGE in vars(layer) and not layer.merged:
        (base, name), weight = _target(layer), vars(layer).pop(BEFORE_MERGE)
        now = getattr(base, name)  # the model may have been moved since
        weight.data = weight.map_parts(lambda x: x.to(now.device), now.dtype)
        setattr(base, name, weight)


def _watch_peft() -> None:
    """Experts keep their module as they are quantised, so their adapters may exist already."""
    register_module_module_registration_hook(_adapt_to_peft)  # type: ignore[arg-type]
    if kind := getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None):
        _adapt(kind)


on_first_weight.append(_watch_peft)
