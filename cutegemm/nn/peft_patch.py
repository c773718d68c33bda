"""`patch_peft`, and what PEFT needs of quantised layers without it."""

from torch.nn import Module, ModuleDict
from torch.nn.modules.module import register_module_module_registration_hook

from cutegemm.nn.linear import is_linear
from cutegemm.nn.swap import Model, dequantize_layers
from cutegemm.nn.weight import QuantizedWeight

HOLDS_COPIES = "_holds_trainable_copies"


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


def _dequantize_copies(parent: Module, name: str, child: Module | None) -> Module | None:
    """PEFT trains copies of its `modules_to_save`, and a quantised copy would stay frozen."""
    if name == "modules_to_save" and isinstance(child, ModuleDict):
        setattr(child, HOLDS_COPIES, True)
    elif child is not None and HOLDS_COPIES in vars(parent):
        if any(isinstance(x, QuantizedWeight) for x in child.parameters()):
            return dequantize_layers(child)
    return None


register_module_module_registration_hook(_dequantize_copies)  # type: ignore[arg-type]
