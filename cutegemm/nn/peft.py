"""`patch_peft`, and what PEFT needs of quantised layers without it."""

from collections.abc import Callable
from functools import wraps
from typing import cast

from torch.nn import Module, ModuleDict, Parameter
from torch.nn.modules.module import register_module_module_registration_hook

from cutegemm.nn.holder import WeightHolder, on_first_weight
from cutegemm.nn.linear import is_linear
from cutegemm.nn.swap import Model, dequantize_layers
from cutegemm.nn.weight import QuantizedWeight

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
    _merge_in_16_bits(PeftLinear)
    return model


def _adapt_to_peft(parent: Module, name: str, child: Module | None) -> Module | None:
    """It sees each module that is given to another, because PEFT has no hook for either case."""
    if name == "base_layer" and type(parent).__module__.startswith("peft."):
        _merge_in_16_bits(type(parent))
    elif name == "modules_to_save" and isinstance(child, ModuleDict):
        setattr(child, HOLDS_COPIES, True)
    elif child is not None and HOLDS_COPIES in vars(parent):
        # PEFT trains copies of these, and a quantised copy would stay frozen.
        if any(isinstance(x, QuantizedWeight) for x in child.parameters()):
            return dequantize_layers(child)
    return None


def _merge_in_16_bits(kind: type) -> None:
    """Rounding the sum would lose most of an adapter's change. An unmerge restores the old bits."""
    for name, wrapper in (("merge", _before_merge), ("unmerge", _after_unmerge)):
        method = getattr(kind, name, None)
        if method is not None and not hasattr(method, BEFORE_MERGE):
            setattr(new := wraps(method)(wrapper(method)), BEFORE_MERGE, True)
            setattr(kind, name, new)


def _target(layer: Module) -> tuple[Module, str]:
    base = cast(Callable[[], Module], layer.get_base_layer)()
    return base, getattr(layer, "parameter_name", "weight")


def _before_merge(method: Callable[..., None]) -> Callable[..., None]:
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


on_first_weight.append(lambda: register_module_module_registration_hook(_adapt_to_peft))  # type: ignore[arg-type]
