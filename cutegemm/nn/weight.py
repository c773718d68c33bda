"""`QuantizedWeight`, the tensor that a quantised layer has as its `weight`."""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from inspect import getattr_static
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeGuard, cast

import numpy
import torch
from torch import Tensor

from cutegemm.core import torch_private
from cutegemm.core.checks import has_dtensor
from cutegemm.core.gpu import CPU, gpu_of
from cutegemm.core.torch_private import OpOverload, local_of, pytree
from cutegemm.formats.checkpoints import state_dict
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Quantized, as_quantized
from cutegemm.formats.slicing import with_own_blocks
from cutegemm.nn.prepare import prepare_weight
from cutegemm.ops.gemm.dequantize import values_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Geometry = tuple[Sequence[int], Sequence[int], int]  # the arguments of `as_strided`
# Tensor's own properties, which a `QuantizedWeight` overrides.
_DATA, _REQUIRES_GRAD = (getattr_static(Tensor, name) for name in ("data", "requires_grad"))


class Kind(NamedTuple):
    """All of a quantised weight but its tensors."""

    template: Operand
    parts: tuple[str, ...]  # the fields of that operand which hold a tensor
    shards: tuple[int, ...] = ()  # in a `DTensor`: its first row, after each split that made it

    def operand(
        self, attributes: "Mapping[str, Tensor] | _Attributes", transposed: bool
    ) -> Operand:
        """The operand, from a weight's attributes. It can be traced."""
        template, parts, _ = self
        return Operand(
            template.format,
            attributes["bits"],
            attributes["scale"],
            attributes["global_scale"] if "global_scale" in parts else None,
            template.swizzled,
            attributes["zero_point"] if "zero_point" in parts else None,
            attributes["order"] if "order" in parts else None,
            template.input_format,
            attributes["input_amax"] if "input_amax" in parts else None,
            template.dtypes,
            transposed,
        )


class _Attributes(NamedTuple):
    """`torch.export` sees a weight's tensors only where they are read as attributes."""

    weight: "QuantizedWeight"

    def __getitem__(self, name: str) -> Tensor:  # type: ignore[override]
        return cast(Tensor, getattr(self.weight, name))


# A weight holds only a key, which is its notes as JSON. Dynamo then guards one string for each
# layer, and each entry once.
KINDS: dict[str, Kind] = {}
# The attribute for each tensor of an operand. Exported programs read these.
ATTRIBUTES = {"data": "bits"} | {
    name: name for name in ("scale", "global_scale", "zero_point", "order", "input_amax")
}
# An attribute that a weight has while its `__dict__` is the one that a layer's mirror refers to.
MIRRORED = "_is_mirrored"
AS_B = "_as_b"  # holds the operand that a layer multiplies by, until a tensor of it is replaced
# An attribute of the storage of a whole tensor's scale: a tensor that repeats it for each row.
BY_ROW = "_cutegemm_by_row"
IS_PART = "_is_part"  # it is a slice, and shares any scale of the whole tensor with the rest


@dataclass(frozen=True)
class Address:
    """What `data_ptr()` gives. It tells weights apart, but no kernel can read through it."""

    of_bits: int

    def refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "A quantised weight has no memory that holds its values. Pass weight.dequantize() to "
            "a kernel that reads floats, or use layer.operand for the quantised data."
        )

    __index__ = __int__ = __mod__ = __and__ = __add__ = __radd__ = __sub__ = __rsub__ = refuse


class QuantizedWeight(Tensor):
    """A frozen float tensor whose values are stored quantised. docs/models.md lists its rules.

    Args:
        weight: `[..., N, K]` in a scaled format. It is copied only if it is not contiguous.
        dtype: the float dtype that it shows. The default is torch's, or that of a tensor `weight`.
        requires_grad: as in `torch.nn.Parameter`. A layer never trains a quantised weight.

    Example:
        >>> weight = QuantizedWeight(cutegemm.quantize(torch.full((4, 32), 3.0), "mxfp4"))
        >>> weight.T.shape, weight.sum()
        (torch.Size([32, 4]), tensor(384.))
    """

    key: str
    # As integers, so that no cast changes them. Those that a weight lacks are empty, because
    # `torch.export` expects the same attributes of all tensors of a class.
    bits: Tensor
    scale: Tensor
    global_scale: Tensor
    input_amax: Tensor
    zero_point: Tensor
    order: Tensor

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls,
        weight: "Quantized | QuantizedWeight",
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> "QuantizedWeight":
        if isinstance(weight, Quantized) and weight.scale is not None and not weight.transposed:
            weight = from_operand(weight.parts, dtype or torch.get_default_dtype())
        if not isinstance(weight, QuantizedWeight):  # accelerate rebuilds a parameter from one
            raise TypeError(
                "A quantised weight takes a Quantized in a scaled format, with no .T. To give a "
                "layer plain values, use layer.weight.copy_(values) or assign a new Parameter."
            )
        new = weight.map_parts(Tensor.contiguous, dtype)
        return cast(QuantizedWeight, torch.nn.Parameter(new, requires_grad))

    def __init__(self, *arguments: object, **options: object) -> None:
        """`__new__` has done all the work."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__dict__":  # `torch.utils.swap_tensors` exchanges those of two tensors
            for attributes in (vars(self), cast(dict, value)):
                attributes.pop(MIRRORED, None)
        elif name in ATTRIBUTES.values():
            vars(self).pop(AS_B, None)
        super().__setattr__(name, value)

    @property
    def parts(self) -> dict[str, Tensor]:
        """The stored tensors, by their names in an operand."""
        return {name: getattr(self, ATTRIBUTES[name]) for name in KINDS[self.key].parts}

    @property
    def quantization(self) -> str:
        """Its notes. A distributed checkpoint looks up each key of a state dict as an attribute."""
        return self.key

    def stored(self, transposed: bool = False) -> Operand:
        """The tensors that it holds, as integers, whatever view of them this is."""
        found, shards = self.held(transposed), KINDS[self.key].shards
        return with_own_blocks(found, shards[-1]) if shards and found.format.rows > 1 else found

    def held(self, transposed: bool = False) -> Operand:
        """The same, but a shard has the block scales of all the rows of its weight."""
        return KINDS[self.key].operand(_Attributes(self), transposed)

    def whole(self) -> Quantized:
        """The same as a `Quantized`, which shares their memory."""
        return as_quantized(self.stored().typed())

    @property
    def operand(self) -> Quantized | None:
        """Its values as a `Quantized`, or None for a view that cuts through blocks."""
        if type(self) is QuantizedView:
            return None
        return self.whole().T if type(self) is QuantizedTranspose else self.whole()

    def dequantize(self) -> Tensor:
        """Returns the values as a plain tensor."""
        return self.view_of(self.all_values(self.dtype))

    def map_parts(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> "QuantizedWeight":
        """The same weight with `function` applied to each stored tensor, as to move it."""
        parts = {name: function(x) for name, x in self.parts.items()}
        new = wrap(self.key, parts, dtype or self.dtype, self.geometry())
        if IS_PART in vars(self) and parts["scale"] is self.scale:
            vars(new)[IS_PART] = True
        return new

    def prepared(self, activations: str | None, device: torch.device) -> "QuantizedWeight":
        """The same weight in the form that a device reads fastest, which may be this one."""
        whole, gpu = self.whole().parts, gpu_of(device) if device.type == "cuda" else CPU
        if (new := prepare_weight(whole, activations, gpu)) is whole:
            return self
        return QuantizedWeight(from_operand(new, self.dtype, self.geometry()))

    def all_values(self, dtype: torch.dtype) -> Tensor:
        """Those of all that it holds, even if this view shows fewer."""
        return values_of(self.stored(), dtype if dtype in FLOATS else torch.float32).to(dtype)

    def view_of(self, values: Tensor) -> Tensor:
        geometry = self.geometry()
        return values if geometry is None else values.as_strided(*geometry)

    def geometry(self) -> Geometry | None:
        return None if type(self) is QuantizedWeight else geometry_of(self)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """Another quantised weight brings its format. Plain values are quantised to this one's."""
        if not isinstance(new, QuantizedWeight) or type(new) is QuantizedView:
            if new.shape != self.shape or not new.is_floating_point():
                raise ValueError(
                    f"A quantised weight of {list(self.shape)} cannot take {new.dtype} data of "
                    f"{list(new.shape)}. Assign a new Parameter to the layer's weight instead."
                )
            target = self.map_parts(lambda x: _copy_to(x, new.device), new.dtype)
            new = cast(QuantizedWeight, target.copy_(new.detach()))
        _DATA.__set__(self, new)
        own = {name: x for name, x in vars(new).items() if name in OWN and name != MIRRORED}
        for name in (AS_B, IS_PART):
            vars(self).pop(name, None)
        vars(self).update(own)
        self.__class__ = type(new)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return _REQUIRES_GRAD.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and isinstance(self, torch.nn.Parameter):
            warnings.warn(
                "A quantised weight stays frozen. To train it, call cutegemm.dequantize_model on "
                "its layer first, or add a LoRA adapter.",
                stacklevel=2,
            )
            value = False
        _REQUIRES_GRAD.__set__(self, value)

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeight":  # type: ignore[override]
        self.requires_grad = requires_grad
        return self

    def data_ptr(self) -> Address:  # type: ignore[override]
        """accelerate tells tied weights apart by it, and a Triton kernel would read through it."""
        return Address(self.bits.data_ptr())

    def __dlpack__(self, *arguments: object, **options: object) -> NoReturn:
        self.data_ptr().refuse()

    def _cast(self, dtype: torch.dtype) -> Tensor:
        """A plain copy, because callers go on to compute with it in place."""
        return self if dtype == self.dtype else self.view_of(self.all_values(dtype))

    def float(self) -> Tensor:  # type: ignore[override]
        return self._cast(torch.float32)

    def double(self) -> Tensor:  # type: ignore[override]
        return self._cast(torch.float64)

    def numpy(self, *, force: bool = False) -> numpy.ndarray:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def tolist(self) -> list:
        return self.dequantize().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        format = KINDS[self.key].template.format.name
        where = f"dtype={self.dtype}, device={self.device}"
        return f"QuantizedWeight({format}, shape={list(self.shape)}, {where})"

    def __reduce_ex__(self, protocol: object) -> tuple:
        parts = {name: _alone(x) for name, x in self.parts.items()}
        return wrap, (self.key, parts, self.dtype, self.geometry()), self._extras()

    def __setstate__(self, extras: dict[str, object]) -> None:
        vars(self).update(extras)

    def __deepcopy__(self, memo: dict[int, object]) -> "QuantizedWeight":
        new = self.map_parts(lambda x: deepcopy(x, memo) if (own := _alone(x)) is x else own)
        memo[id(self)] = new
        vars(new).update(deepcopy(self._extras(), memo))
        return new

    def _extras(self) -> dict[str, object]:
        """What others have set on it, such as torch's mark of a parameter."""
        return {name: x for name, x in vars(self).items() if name not in OWN}

    def fsdp_pre_all_gather(
        self, mesh: "DeviceMesh", size: torch.Size, stride: object, module: object, policy: object
    ) -> object:
        return SHARD_RULES["before gather"](self, size, mesh.size())

    def fsdp_post_all_gather(
        self,
        gathered: Sequence[Tensor],
        how: object,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> object:
        target = local_of(cast(Tensor, out)) if has_dtensor(out) else out
        return SHARD_RULES["after gather"](self, gathered, how, dtype, target)

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return list(ATTRIBUTES.values()), (self.key, self.dtype, self.geometry())

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: tuple, size: object, stride: object
    ) -> "QuantizedWeight":
        key, dtype, geometry = context
        return wrap(key, {name: tensors[x] for name, x in ATTRIBUTES.items()}, dtype, geometry)

    @classmethod
    @torch_private.untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs, written = kwargs or {}, torch_private.written_by(op, args, kwargs or {})
        if any(isinstance(x, QuantizedWeight) for x in written):
            return cast(Callable, RULES[WRITE])(op, args, kwargs, written)
        # Under `inference_mode`, ops such as `linear` and `to` arrive whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op in SHARD_RULES and is_whole(args[0]) and KINDS[args[0].key].shards:
            if (result := SHARD_RULES[op](*args, **kwargs)) is not None:
                return result
        if op in RULES and (result := RULES[op](*args, **kwargs)) is not None:
            return result
        is_view = op.is_view and op is not torch.ops.aten.view.dtype
        if is_view and isinstance(args[0], QuantizedWeight):
            return _view(op, *args, **kwargs)
        args, kwargs = pytree.tree_map_only(QuantizedWeight, _values, (args, kwargs))
        return op(*args, **kwargs)


class QuantizedView(QuantizedWeight):
    """A view that no operand can express. Its strides say which of its tensors' values it shows."""


class QuantizedTranspose(QuantizedView):
    """The `.mT` of a weight."""


OWN = frozenset(("key", MIRRORED, AS_B, IS_PART, *ATTRIBUTES.values()))
# The ops that need not dequantise, from `weight_rules.py`. Each returns None where it must.
RULES: dict[object, Callable[..., object]] = {}
SHARD_RULES: dict[object, Callable[..., object]] = {}  # likewise, from `shard_rules.py`
WRITE = "write"  # the key of the rule for every op that changes a weight


def geometry_of(x: Tensor) -> Geometry:
    return tuple(x.shape), x.stride(), int(x.storage_offset())


@torch_private.untraced
def is_whole(x: object) -> TypeGuard[QuantizedWeight]:
    """Whether it shows just what it holds. Dynamo guards `type` more slowly."""
    return isinstance(x, QuantizedWeight) and not isinstance(x, QuantizedView)


def from_operand(
    x: Operand, dtype: torch.dtype, geometry: Geometry | None = None
) -> QuantizedWeight:
    """It shares the operand's memory."""
    notes, parts = state_dict.encode(x)
    if x.transposed:
        geometry = geometry_of(torch.empty(x.shape, device="meta").mT)
    return wrap(json.dumps(notes), parts, dtype, geometry)


def wrap(
    key: str, parts: Mapping[str, Tensor], dtype: torch.dtype, geometry: Geometry | None = None
) -> QuantizedWeight:
    """Pickles name this function."""
    if key not in KINDS:
        notes = json.loads(key)
        KINDS[key] = Kind(
            state_dict.template(notes), tuple(notes["dtypes"]), tuple(notes.get("shards", ()))
        )
    bits = parts["data"]
    shape = *bits.shape[:-1], bits.shape[-1] * KINDS[key].template.format.packing
    whole = geometry_of(like := torch.empty(shape, device="meta"))
    kind = QuantizedWeight if geometry in (None, whole) else QuantizedView
    if kind is QuantizedView and like.dim() > 1 and geometry == geometry_of(like.mT):
        kind = QuantizedTranspose
    self = torch_private.make_wrapper(kind, *(geometry or whole), dtype=dtype, device=bits.device)
    self.key = key
    for name, attribute in ATTRIBUTES.items():
        setattr(self, attribute, parts[name] if name in parts else bits.new_empty(0))
    # Dynamo's guards on a subclass take three times as long as those on its tensors alone.
    torch_private.trace_as_object(kind)
    return self


def refresh_by_row(parts: Iterable[object]) -> None:
    """Follows a write to these parts of a weight."""
    for part in parts:
        if type(part) is Tensor and not part.dim():
            if (by_row := vars(part.untyped_storage()).get(BY_ROW)) is not None:
                by_row.copy_(part)


def _values(x: QuantizedWeight) -> Tensor:
    return x.dequantize()


def _alone(part: Tensor) -> Tensor:
    """A copy or a pickle of a slice would otherwise take all the memory of the whole."""
    is_slice = type(part) is Tensor and part.untyped_storage().nbytes() > part.nbytes
    return part.clone(memory_format=torch.contiguous_format) if is_slice else part


def _copy_to(part: Tensor, device: torch.device) -> Tensor:
    return torch.zeros_like(part, device=device) if part.is_meta else part.to(device, copy=True)


def _view(op: OpOverload, x: QuantizedWeight, *args: object, **kwargs: object) -> object:
    like = x.view_of(torch.empty(x.stored().shape, dtype=x.dtype, device="meta"))
    views, parts = op(like, *args, **kwargs), {k: getattr(x, v) for k, v in ATTRIBUTES.items()}

    def view(like: Tensor) -> QuantizedWeight:
        new = wrap(x.key, parts, x.dtype, geometry_of(like))
        vars(new).update({IS_PART: True} if IS_PART in vars(x) else {})
        return new

    with torch.inference_mode(x.is_inference()):  # torch requires that of a view
        return pytree.tree_map(view, views)
