"""Gives a model's decoder layers, its rotary embedding and its last norm their fused `forward`."""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import ClassVar, cast

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from cutegemm.hf.attention import NAME, REPLACED
from cutegemm.hf.decoder import proofs, rotary
from cutegemm.hf.decoder.calls import calls_of
from cutegemm.hf.decoder.layer import Attention, is_fusable, norm_of, normalize, run_layer
from cutegemm.hf.decoder.proofs import LayerForm
from cutegemm.nn import fusion, joining
from cutegemm.nn.calls import Call
from cutegemm.nn.fusion import Fused, fused_subclass
from cutegemm.nn.projection import plain_class_of


class FusedLayer(Fused):
    """The mark of a fused decoder layer's class."""

    form: ClassVar[LayerForm]

    def calls(self) -> Iterable[Call]:
        return calls_of(cast(Module, self), self.form)

    def release(self) -> None:
        attention = cast(Module, self).get_submodule("self_attn")
        joining.forget(attention.get_submodule(proofs.PROJECTIONS[0]))
        replaced, config = vars(attention).pop(REPLACED, None), attention.config
        if replaced and config._attn_implementation == NAME:  # type: ignore[union-attr]
            config._attn_implementation = replaced  # type: ignore[union-attr]


def fuse(model: Module, keep_attention: bool = False) -> None:
    """All the fusions of a model that holds transformers' modules."""
    fusion.fuse(model)
    for owner in (x for x in model.modules() if isinstance(x, PreTrainedModel)):
        layers = getattr(owner, "layers", None)
        layers = list(layers.children()) if isinstance(layers, Module) else []
        found = [x for x in layers if _is_decoder_layer(x)]
        for layer in found:
            layer.__class__ = _layer_class(type(layer), type(layer).forward)
            _join(layer)
        if found and isinstance(norm := getattr(owner, "norm", None), Module):
            if proofs.norm_form(cast(type, type(norm)), type(norm).forward):
                norm.__class__ = _norm_class(type(norm))
        if found and isinstance(embedding := getattr(owner, "rotary_emb", None), Module):
            rotary.fuse(embedding)
        # transformers does not record whether it was the user who named its default.
        usual = "sdpa" if owner._supports_sdpa else "eager"
        is_usual = owner.config._attn_implementation == usual and not keep_attention
        if found and is_usual and len(found) == len(layers):
            owner.config._attn_implementation = NAME
            for layer in found:
                vars(layer.self_attn)[REPLACED] = usual


def _is_decoder_layer(layer: Module) -> bool:
    if isinstance(layer, Fused) or not (form := proofs.layer_form(type(layer).forward)):
        return False
    names = {"self_attn", "mlp", *filter(None, form.norms)}
    if not names <= dict(layer.named_children()).keys():
        return False
    attention = layer.get_submodule("self_attn")
    return bool(proofs.attention_form(plain_class_of(attention).forward))


def _join(layer: Module) -> None:
    if attention := Attention.of(layer.get_submodule("self_attn")):
        joining.join(attention.layers())


def _make_layer_class(kind: type[Module], proved: Callable[..., object]) -> type[Module]:
    if not (form := proofs.layer_form(proved)):
        return kind

    @wraps(proved)
    def forward(self: Module, *args: Tensor, **kwargs: object) -> object:
        if len(args) == 1 and kind.forward is proved:
            if (result := run_layer(self, form, args[0], kwargs)) is not None:
                return result
        return kind.forward(self, *args, **kwargs)

    def apply(self: Module, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        """Weights that have moved are joined again."""
        first = self.get_submodule("self_attn").get_submodule(proofs.PROJECTIONS[0])
        before = [x.data_ptr() for x in first.parameters()]
        result = kind._apply(self, function, recurse)
        if before != [x.data_ptr() for x in first.parameters()]:
            _join(self)
        return cast(Module, result)

    def set_state(self: Module, state: dict[str, object]) -> None:
        kind.__setstate__(self, state)
        _join(self)

    members = {"forward": forward, "_apply": apply, "__setstate__": set_state, "form": form}
    return fused_subclass(kind, FusedLayer, (_new_layer, (kind,)), members)


def _make_norm_class(kind: type[Module]) -> type[Module]:
    def forward(self: Module, *args: Tensor, **kwargs: object) -> object:
        if len(args) == 1 and not kwargs and is_fusable(args[0], self) and norm_of(self, args[0]):
            return normalize(self, args[0])
        return kind.forward(self, *args, **kwargs)

    members = {"forward": wraps(kind.forward)(forward)}
    return fused_subclass(kind, Fused, (_new_norm, (kind,)), members)


_layer_class: Callable[..., type[Module]] = cache(_make_layer_class)
_norm_class: Callable[..., type[Module]] = cache(_make_norm_class)


def _new_layer(kind: type[Module]) -> Module:
    """Pickles name this function. The class may have changed since, so its form is proved again."""
    return kind.__new__(_layer_class(kind, kind.forward))


def _new_norm(kind: type[Module]) -> Module:
    """Pickles name this function."""
    return kind.__new__(_norm_class(kind))
