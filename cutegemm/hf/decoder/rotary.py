"""A model's cosines and sines in three launches, where its own module takes eight or more."""

from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.hf.decoder import proofs
from cutegemm.hf.decoder.layer import is_fusable
from cutegemm.nn.fusion import Fused, fused_subclass

FIXED_KINDS = "default", "linear", "llama3", "yarn"  # the others change with the length
NAMES = {"inv_freq", "attention_scaling", "torch", "cat", "cos", "sin", "to", "float", "float32"}
NAMES |= {"device", "dtype", "type", "shape", "expand", "transpose"}
NO_GRAD_CODE = torch.no_grad()(lambda: None).__code__


def tables(
    positions: Tensor, frequencies: Tensor, scaling: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """They have the bits of transformers' own, which also rounds once from FP32."""
    angles = (positions[..., None, None] * frequencies.float().expand(2, -1)).flatten(-2)
    if scaling != 1:
        return (angles.cos() * scaling).to(dtype), (angles.sin() * scaling).to(dtype)
    cos, sin = angles.new_empty((2, *angles.shape), dtype=dtype).unbind()
    return torch.cos(angles, out=cos), torch.sin(angles, out=sin)


def fuse(module: Module) -> None:
    if not isinstance(module, Fused) and _has_usual_form(type(module).forward):
        module.__class__ = _fused_class(type(module))


@cache
def _has_usual_form(forward: Callable[..., object]) -> bool:
    function = proofs.unwrapped(forward)
    while function.__code__ is NO_GRAD_CODE:  # ours runs only where no gradient is needed
        function = proofs.unwrapped(vars(function)["__wrapped__"])
    # Some releases of transformers also turn autocast off, by the name of the device.
    names = {*NAMES, "isinstance", "str", "maybe_autocast", "autocast"}
    if not set(function.__code__.co_names) <= names or function.__closure__:
        return False
    x, frequencies = torch.zeros(1, dtype=torch.bfloat16, device="cpu"), proofs.random(0, 4).float()
    positions = torch.tensor([[0, 1, 70000], [5, 3, 2]], device="cpu")
    try:
        found = function(SimpleNamespace(inv_freq=frequencies, attention_scaling=1.5), x, positions)
        expected = tables(positions, frequencies, 1.5, x.dtype)
        return len(cast(tuple, found)) == 2 and all(map(torch.equal, cast(tuple, found), expected))
    except proofs.WRONG_FORM:
        return False


def _make_class(kind: type[Module]) -> type[Module]:
    @wraps(kind.forward)
    def forward(
        self: Module, x: Tensor, position_ids: Tensor, *more: object, **named: object
    ) -> object:
        frequencies = self._buffers.get("inv_freq")
        is_fixed = getattr(self, "rope_type", None) in FIXED_KINDS and not (more or named)
        if is_fixed and is_fusable(x, self) and frequencies is not None:
            is_usual = position_ids.dim() == 2 and not position_ids.is_floating_point()
            if is_usual and frequencies.device == x.device and _has_usual_form(kind.forward):
                scaling = cast(float, self.attention_scaling)
                return tables(position_ids, frequencies, scaling, x.dtype)
        return kind.forward(self, x, position_ids, *more, **named)

    return fused_subclass(kind, Fused, (_new_module, (kind,)), {"forward": forward})


_fused_class: Callable[..., type[Module]] = cache(_make_class)


def _new_module(kind: type[Module]) -> Module:
    """Pickles name this function."""
    return kind.__new__(_fused_class(kind))
