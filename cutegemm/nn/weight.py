"""`QuantizedWeight`, the tensor that a quantised layer has as its `weight`."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple, TypeGuard, cast

import numpy
import torch
from torch import Tensor

from cutegemm.core import torch_private
from cutegemm.core.compat import OperandType
from cutegemm.core.gpu import CPU, gpu_of
from cutegemm.core.torch_private import OpOverload, pytree
from cutegemm.formats.checkpoints import state_dict
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS, HALVES, without_minus_zero
from cutegemm.formats.quantized import WEIGHT_ONLY, Quantized
from cutegemm.formats.scaled import in_original_order
from cutegemm.ops.input_formats import prepare_weight
from cutegemm.ops.library import FlatOperand
from cutegemm.ops.mm import mm
from cutegemm.ops.quantize import requantize, values_of

aten = torch.ops.aten


class Stored(NamedTuple):
    """What a call needs to know of a quantised weight, beside its tensors."""

    label: str
    declared: str | None  # the format of the activations, if a checkpoint named one
    parts: tuple[str, ...]  # those of `state_dict.PARTS` that it has
    notes: state_dict.Notes
    aux: str | None  # the attribute that holds `Scaled.aux`

    @staticmethod
    def register(notes: state_dict.Notes) -> str:
        """Returns the key of its entry in `STORED`, which is the notes as JSON."""
        data, scale = (getattr(torch, notes["dtypes"][x]) for x in ("weight", "weight_scale"))
        kind = OperandType(data, scale, state_dict.format_of(notes), notes["layout"] != "linear")
        key = json.dumps(notes)
        parts = tuple(notes["dtypes"])
        aux = next(
            (ATTRIBUTES[x] for x in ("weight_scale_2", "weight_zero_point") if x in parts), None
        )
        STORED.setdefault(key, Stored(kind.label, notes["activations"], parts, notes, aux))
        return key


def resolve_activations(declared: str | None, activations: str | None) -> str | None:
    """A layer's `activations`, with what its checkpoint declared in place of "auto"."""
    if declared and activations == "auto":
        return None if declared == WEIGHT_ONLY else declared
    return activations


# A weight holds only a key. Dynamo then guards one string for each layer, and each entry once.
STORED: dict[str, Stored] = {}
# The attribute that holds each of `state_dict.PARTS`.
_NAMES = "bits", "scale", "global_scale", "input_amax", "zero_point", "order"
ATTRIBUTES = dict(zip(state_dict.PARTS, _NAMES, strict=True))
# An attribute that a weight has while its `__dict__` is the one that a layer's mirror refers to.
MIRRORED = "_is_mirrored"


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
    # As integers, so that no cast changes them. A weight has only those that it needs.
    bits: Tensor
    scale: Tensor
    global_scale: Tensor
    input_amax: Tensor
    zero_point: Tensor
    order: Tensor

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls, weight: "Quantized | QuantizedWeight", dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> "QuantizedWeight":  # fmt: skip
        if isinstance(weight, QuantizedWeight):  # accelerate rebuilds a parameter in this way
            new = _wrap(weight.key, weight.parts, dtype or weight.dtype, weight._geometry())
        elif isinstance(weight, Quantized) and weight.scale is not None and not weight.transposed:
            notes, parts = state_dict.encode(weight)
            new = _wrap(json.dumps(notes), parts, dtype or torch.get_default_dtype())
        else:
            raise TypeError(
                "A quantised weight takes a Quantized in a scaled format, with no .T. To give a "
                "layer plain values, use layer.weight.copy_(values) or assign a new Parameter."
            )
        return cast(QuantizedWeight, torch.nn.Parameter(new, requires_grad))

    def __init__(self, *arguments: object, **options: object) -> None:
        """`__new__` has done all the work."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__dict__":  # `torch.utils.swap_tensors` exchanges those of two tensors
            for attributes in (vars(self), cast(dict, value)):
                attributes.pop(MIRRORED, None)
        super().__setattr__(name, value)

    @property
    def parts(self) -> dict[str, Tensor]:
        """The stored tensors, by their names in a state dict."""
        return {name: getattr(self, ATTRIBUTES[name]) for name in STORED[self.key].parts}

    @property
    def operand(self) -> Quantized | None:
        """The same values as a `Quantized`, or None for a view that would cut through blocks."""
        whole = self.whole()
        if type(self) is QuantizedWeight:
            return whole
        if type(self) is QuantizedTranspose:
            return whole.T
        k = whole.shape[-1]
        if self.dim() != 2 or len(whole.shape) != 2 or self.stride() not in ((k, 1), (1, k)):
            return None
        is_transposed = self.stride() != (k, 1)
        rows, columns = self.shape[::-1] if is_transposed else self.shape
        row, column = divmod(int(self.storage_offset()), k)
        try:
            part = whole[row : row + rows, column : column + columns]
        except ValueError:
            return None
        return None if part.shape != (rows, columns) else part.T if is_transposed else part

    def dequantize(self) -> Tensor:
        """Returns the values as a plain tensor."""
        return self._view_of(self._all_values(self.dtype))

    def map_parts(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> "QuantizedWeight":
        """The same weight with `function` applied to each stored tensor, as to move it."""
        parts = {name: function(x) for name, x in self.parts.items()}
        return _wrap(self.key, parts, dtype or self.dtype, self._geometry())

    def prepared(self, activations: str | None, device: torch.device) -> "QuantizedWeight":
        """The same weight in the form that a device reads fastest, which may be this one."""
        whole, gpu = self.whole(), gpu_of(device) if device.type == "cuda" else CPU
        if (new := prepare_weight(whole, activations, gpu)) is whole:
            return self
        notes, parts = state_dict.encode(new)
        return QuantizedWeight(_wrap(json.dumps(notes), parts, self.dtype, self._geometry()))

    def whole(self) -> Quantized:
        """The whole weight, even if this is a view. It shares the stored tensors."""
        return state_dict.assemble(STORED[self.key].notes, self.parts)

    def _all_values(self, dtype: torch.dtype) -> Tensor:
        """Those of the whole weight, even if this is a view."""
        label, *_, aux = STORED[self.key]
        flat = FlatOperand(self.bits, self.scale, getattr(self, aux) if aux else None, label)
        values = values_of(flat, None, "a", dtype if dtype in FLOATS else torch.float32)
        return in_original_order(values, self.parts.get("weight_order")).to(dtype)

    def _view_of(self, values: Tensor) -> Tensor:
        geometry = self._geometry()
        return values if geometry is None else values.as_strided(*geometry)

    def _geometry(self) -> "Geometry | None":
        return None if type(self) is QuantizedWeight else _geometry_of(self)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return torch_private.tensor_data.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """Another quantised weight brings its format. Plain values are quantised to this one's."""
        if type(new) is not QuantizedWeight:
            if new.shape != self.shape or not new.is_floating_point():
                raise ValueError(
                    f"A quantised weight of {list(self.shape)} cannot take {new.dtype} data of "
                    f"{list(new.shape)}. Assign a new Parameter to the layer's weight instead."
                )
            target = self.map_parts(lambda x: _copy_to(x, new.device), new.dtype)
            new = cast(QuantizedWeight, target.copy_(new.detach()))
        torch_private.tensor_data.__set__(self, new)
        for name in ATTRIBUTES.values():
            vars(self).pop(name, None)
        vars(self).update({ATTRIBUTES[name]: x for name, x in new.parts.items()}, key=new.key)
        self.__class__ = type(new)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return torch_private.tensor_requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and isinstance(self, torch.nn.Parameter):
            warnings.warn(
                "A quantised weight stays frozen. To train it, call cutegemm.dequantize_model on "
                "its layer first, or add a LoRA adapter.", stacklevel=2,
            )  # fmt: skip
            value = False
        torch_private.tensor_requires_grad.__set__(self, value)

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeight":  # type: ignore[override]
        self.requires_grad = requires_grad
        return self

    def data_ptr(self) -> int:
        """That of the stored data. accelerate tells tied weights apart by it."""
        return self.bits.data_ptr()

    def _cast(self, dtype: torch.dtype) -> Tensor:
        """A plain copy, because callers go on to compute with it in place."""
        return self if dtype == self.dtype else self._view_of(self._all_values(dtype))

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
        format = STORED[self.key].notes["format"]
        where = f"dtype={self.dtype}, device={self.device}"
        return f"QuantizedWeight({format}, shape={list(self.shape)}, {where})"

    def __reduce_ex__(self, protocol: object) -> tuple:
        return _wrap, (self.key, self.parts, self.dtype, self._geometry()), self._extras()

    def __setstate__(self, extras: dict[str, object]) -> None:
        vars(self).update(extras)

    def __deepcopy__(self, memo: dict[int, object]) -> "QuantizedWeight":
        new = memo[id(self)] = self.map_parts(lambda x: deepcopy(x, memo))
        vars(new).update(deepcopy(self._extras(), memo))
        return new

    def _extras(self) -> dict[str, object]:
        """What others have set on it, such as torch's mark of a parameter."""
        own = "key", MIRRORED, *ATTRIBUTES.values()
        return {k: v for k, v in vars(self).items() if k not in own}

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        names = [ATTRIBUTES[name] for name in STORED[self.key].parts]
        return names, (self.key, self.dtype, self._geometry())

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: tuple, size: object, stride: object
    ) -> "QuantizedWeight":
        key, dtype, geometry = context
        parts = {name: tensors[x] for name, x in ATTRIBUTES.items() if x in tensors}
        return _wrap(key, parts, dtype, geometry)

    @classmethod
    @torch_private.untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs, written = kwargs or {}, torch_private.written_by(op, args, kwargs or {})
        if any(isinstance(x, QuantizedWeight) for x in written):
            return _write(op, args, kwargs, written)
        # Under `inference_mode`, ops such as `linear` and `to` arrive whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op in RULES and (result := RULES[op](*args, **kwargs)) is not None:
            return result
        if op.is_view and op is not aten.view.dtype and isinstance(args[0], QuantizedWeight):
            return _view(op, *args, **kwargs)
        args, kwargs = pytree.tree_map_only(QuantizedWeight, _values, (args, kwargs))
        return op(*args, **kwargs)


class QuantizedView(QuantizedWeight):
    """A view holds all of its weight's tensors, and its strides say which values it shows.

    So a write through any view reaches the weight, and a layer tells the two apart by their type.
    """


class QuantizedTranspose(QuantizedView):
    """The `.mT` of a whole weight."""


Geometry = tuple[Sequence[int], Sequence[int], int]  # the arguments of `as_strided`


def _geometry_of(x: Tensor) -> Geometry:
    return tuple(x.shape), x.stride(), int(x.storage_offset())


@torch_private.untraced
def is_whole(x: object) -> TypeGuard[QuantizedWeight]:
    """Whether it is a quantised weight and no view of one. Dynamo guards `type` more slowly."""
    return isinstance(x, QuantizedWeight) and not isinstance(x, QuantizedView)


def _wrap(
    key: str, parts: Mapping[str, Tensor], dtype: torch.dtype, geometry: Geometry | None = None
) -> QuantizedWeight:
    """Pickles name this function."""
    notes, bits = json.loads(key), parts["weight"]
    shape = *bits.shape[:-1], bits.shape[-1] * find_format(notes["format"]).packing
    whole = _geometry_of(like := torch.empty(shape, device="meta"))
    kind = QuantizedWeight if geometry in (None, whole) else QuantizedView
    if kind is QuantizedView and like.dim() > 1 and geometry == _geometry_of(like.mT):
        kind = QuantizedTranspose
    self = torch_private.make_wrapper(kind, *(geometry or whole), dtype=dtype, device=bits.device)
    self.key = Stored.register(notes)
    for name, part in parts.items():
        setattr(self, ATTRIBUTES[name], part)
    # Dynamo's guards on a subclass take three times as long as those on its tensors alone.
    torch_private.trace_as_object(kind)
    return self


def _values(x: QuantizedWeight) -> Tensor:
    return x.dequantize()


def _copy_to(part: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    if part.is_meta:
        return torch.zeros_like(part, device=device)
    return part.to(device, non_blocking=non_blocking, copy=True)


def _view(op: OpOverload, x: QuantizedWeight, *args: object, **kwargs: object) -> object:
    like = x._view_of(torch.empty(x.whole().shape, dtype=x.dtype, device="meta"))
    views = op(like, *args, **kwargs)
    with torch.inference_mode(x.is_inference()):  # torch requires that of a view
        return pytree.tree_map(lambda y: _wrap(x.key, x.parts, x.dtype, _geometry_of(y)), views)


def _to_copy(
    x: QuantizedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None,
    non_blocking: bool = False, memory_format: torch.memory_format | None = None, **_: object,
) -> Tensor | None:  # fmt: skip
    keeps_strides = memory_format in (None, torch.preserve_format) or x.is_contiguous()
    if (dtype or x.dtype) not in FLOATS or not keeps_strides or x.operand is None:
        return None
    return x.map_parts(lambda y: y.to(device, non_blocking=non_blocking, copy=True), dtype)


def _mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """The activations stay in 16 bits, so the result is that of the dequantised weight."""
    if isinstance(a, QuantizedWeight) and not isinstance(b, QuantizedWeight) and bias is None:
        product = _mm(b.T, a.T)
        return None if product is None else product.T.contiguous()
    operand = b.operand if isinstance(b, QuantizedWeight) else None
    if operand is None or not operand.transposed or isinstance(a, QuantizedWeight):
        return None
    if a.dtype != b.dtype or a.dtype not in HALVES:
        return None
    with torch.no_grad():  # autograd has recorded the op already
        return mm(a, operand, bias=bias)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    is_usual = bias.shape == b.shape[1:] and bias.dtype == a.dtype and beta == alpha == 1
    return _mm(a, b, bias) if is_usual else None


# The ops that need not dequantise. Each returns None where it must.
RULES: dict[OpOverload, Callable[..., Tensor | None]] = {
    aten._to_copy.default: _to_copy,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
}


def _write(op: OpOverload, args: tuple, kwargs: dict, written: list[Tensor]) -> object:
    """Runs an in-place op on the dequantised values, and quantises the result."""
    if op is aten.detach_.default:
        return args[0]
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(
            f"{op} would change the shape or the memory of a quantised weight. Use the op that "
            "returns a new tensor, or call cutegemm.dequantize_model first."
        )
    if op is aten.copy_.default and _are_alike(*args[:2]):
        for name, part in args[0].parts.items():
            part.copy_(args[1].parts[name])
        return args[0]
    targets = {(id(x.bits), x.dtype): x for x in written if isinstance(x, QuantizedWeight)}
    values = {key: x._all_values(x.dtype) for key, x in targets.items()}
    originals: dict[int, Tensor] = {}

    def plain(x: QuantizedWeight) -> Tensor:
        whole = values.get((id(x.bits), x.dtype))
        originals[id(view := x.dequantize() if whole is None else x._view_of(whole))] = x
        return view

    plain_args, plain_kwargs = pytree.tree_map_only(QuantizedWeight, plain, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for key, x in targets.items():
        if not x.is_meta:
            _store(x, values[key])
    return pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    if type(a) is not type(b) or type(a) not in (QuantizedWeight, QuantizedTranspose):
        return False
    return cast(QuantizedWeight, a).key == cast(QuantizedWeight, b).key and a.shape == b.shape


def _store(x: QuantizedWeight, values: Tensor) -> None:
    """Unchanged values keep their bits, because DDP and others write back what they have read."""
    old, whole = x._all_values(torch.float32), x.whole()
    if values.shape != old.shape:
        raise RuntimeError(f"A quantised weight of {list(old.shape)} cannot be resized by out=.")
    if not (changed := values != old.to(values.dtype)).any():
        return
    wanted = torch.where(changed, values.float(), old)
    if not wanted.isfinite().all():
        raise ValueError("A quantised weight cannot hold NaN or infinity. It is left as it was.")
    new = requantize(wanted, whole.parts)
    if whole.parts.format.fnuz_safe:
        new = new._replace(data=without_minus_zero(new.data))
    _, parts = state_dict.encode(Quantized.wrap(new))
    for name, part in parts.items():
        x.parts[name].copy_(part)
    # In steps, so that Python's filter shows a few warnings for a whole model.
    share = float((x._all_values(torch.float32) - wanted).norm() / (wanted - old).norm())
    if step := next((each for each in (100, 50, 20, 5) if 100 * share > each), None):
        warnings.warn(
            f"New values were rounded to {whole.format}, as in a merge into a quantised weight. "
            f"That loses accuracy: the rounding error is over {step}% of the change. To keep the "
            "whole change, call cutegemm.dequantize_model first, or leave an adapter unmerged.",
            stacklevel=1,
        )
