"""A quantised tensor that carries its own format, so nothing is left to infer."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from cutegemm.formats import layouts
from cutegemm.formats.names import Format, check_whole_groups, dtype_name, find_format
from cutegemm.formats.scaled import Scaled
from cutegemm.formats.slicing import shard_index, take


class Inputs(NamedTuple):
    """How a checkpoint says that the activations of one of its weights are to be quantised."""

    format: str
    amax: Tensor | None = None  # calibrated, in place of each input's own largest magnitude


class Quantized:
    """The value `data * scale * global_scale`, quantised along the last dimension.

    A weight is `[N, K]`, as checkpoints store it, and `weight.T` is the `b` of `mm`.
    The tensors are held as they are: nothing is copied.
    """

    __slots__ = ("inputs", "memo", "parts", "transposed")
    parts: Scaled  # as before any `.T`
    transposed: bool
    inputs: Inputs | None
    memo: dict[str, Any]  # what calls have worked out about `parts`; shared with `.T`

    def __init__(
        self,
        data: Tensor,
        scale: Tensor | float | None,
        format: str,
        *,
        global_scale: Tensor | float | None = None,
        layout: str = "linear",
        group_size: int | None = None,
    ) -> None:
        kind = find_format(format, group_size)
        layouts.check_layout(layout, kind)
        data = _with_dtype(data, "data", kind.data, kind)
        if data.dim() < (2 if kind.rows > 1 else 1):
            raise ValueError(f"data has shape {list(data.shape)}; {format} needs [..., rows, K].")
        parts = Scaled(kind, data, swizzled=layout == "swizzled")
        check_whole_groups(kind, parts.shape[-1])
        if not kind.scales and (scale is not None or global_scale is not None):
            raise ValueError(f"{format} has no scale. Pass None, or name a scaled format.")
        if kind.scales:
            parts = _with_scale(parts, scale, infer_group=group_size is None)
        if global_scale is not None:
            parts = parts._replace(global_scale=_one_float(global_scale, data.device))
        self.parts, self.transposed, self.inputs, self.memo = parts, False, None, {}

    @classmethod
    def wrap(
        cls, parts: Scaled, transposed: bool = False, inputs: Inputs | None = None
    ) -> "Quantized":
        """From parts that are already checked."""
        self = cls.__new__(cls)
        self.parts, self.transposed, self.inputs, self.memo = parts, transposed, inputs, {}
        return self

    @property
    def data(self) -> Tensor:
        return self.parts.data.mT if self.transposed else self.parts.data

    @property
    def scale(self) -> Tensor | None:
        """A linear scale lies the way the data does."""
        scale: Any = self.parts.scale
        return scale.mT if self.transposed and scale is not None and scale.dim() > 1 else scale

    @property
    def global_scale(self) -> Tensor | None:
        return self.parts.global_scale

    @property
    def input_amax(self) -> Tensor | None:
        return None if self.inputs is None else self.inputs.amax

    @property
    def format(self) -> str:
        return self.parts.format.name

    @property
    def layout(self) -> str:
        return "swizzled" if self.parts.swizzled else "linear"

    @property
    def group_size(self) -> int | None:
        return self.parts.format.group or None

    @property
    def device(self) -> torch.device:
        return self.parts.data.device

    @property
    def shape(self) -> torch.Size:
        shape = self.parts.shape
        return torch.Size((*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape)

    @property
    def T(self) -> "Quantized":
        """A view with the last two dimensions swapped."""
        if self.parts.data.dim() < 2:
            raise ValueError(f".T needs two dimensions, but the shape is {list(self.shape)}.")
        view = Quantized.wrap(self.parts, not self.transposed, self.inputs)
        view.memo = self.memo
        return view

    mT = T

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Quantized":
        if isinstance(device, torch.dtype):
            raise TypeError(
                f"Quantized.to takes a device. For {device}, use .dequantize({device})."
            )
        moved = self.parts.copied(lambda part: part.to(device, non_blocking=non_blocking))
        inputs = self.inputs
        if inputs and inputs.amax is not None:
            inputs = inputs._replace(amax=inputs.amax.to(device, non_blocking=non_blocking))
        return Quantized.wrap(moved, self.transposed, inputs)

    def shard(self, dim: int, rank: int, ranks: int) -> "Quantized":
        """One of `ranks` equal parts along `dim`, as a copy, so that the whole can be freed."""
        index = shard_index(self.parts, self.transposed, dim, rank, ranks)
        part = take(self.parts, index, self.transposed)
        dense = part.copied(lambda x: x.clone(memory_format=torch.contiguous_format))
        return Quantized.wrap(dense, self.transposed, self.inputs)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.parts.values(torch.promote_types(dtype, torch.float32)).to(dtype)
        return values.mT if self.transposed else values

    def __getitem__(self, index: Any) -> "Quantized":
        """Slices count values, and must keep each scale's block whole."""
        return Quantized.wrap(
            take(self.parts, index, self.transposed), self.transposed, self.inputs
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the memo, which holds addresses."""
        return Quantized.wrap, (self.parts, self.transposed, self.inputs)

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={list(self.shape)}, device={self.device})"


def _with_dtype(x: Any, name: str, dtypes: tuple[torch.dtype, ...], format: Format) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"The {name} of {format.name} must be a tensor, not {type(x).__name__}.")
    if x.dtype == torch.uint8 and format.micro and len(dtypes) == 1:
        return x.view(dtypes[0])  # the format leaves only one meaning for these bytes
    if x.dtype not in dtypes:
        fits = " or ".join(map(dtype_name, dtypes))
        fix = f".view({dtypes[0]})" if x.dtype == torch.uint8 else "cutegemm.quantize"
        raise TypeError(
            f"The {name} of {format.name} must be {fits}, not {dtype_name(x.dtype)}. Use {fix}."
        )
    return x


def _with_scale(parts: Scaled, scale: Any, infer_group: bool) -> Scaled:
    format, shape = parts.format, parts.shape
    if isinstance(scale, float | int) and not format.rows:
        scale = _one_float(scale, parts.data.device)
    scale = _with_dtype(scale, "scale", format.scales, format)
    if scale.device != parts.data.device:
        raise ValueError(
            f"data is on {parts.data.device} but scale is on {scale.device}. Move one with .to()."
        )
    wanted = format.scale_shape(shape)
    if parts.swizzled:
        flat = layouts.flatten_swizzled(scale, prod(wanted[:-1]), wanted[-1], "scale")
        return parts._replace(scale=flat)
    if scale.shape == wanted:
        return parts._replace(scale=scale)
    if not format.group and (scale.shape == wanted[:-1] or scale.numel() == prod(wanted) == 1):
        return parts._replace(scale=scale.view(wanted))
    if infer_group and format.group == 128:
        finer = find_format(format.name, 64)
        if scale.shape == finer.scale_shape(shape):
            return parts._replace(format=finer, scale=scale)
    fix = "Check the format"
    if scale.dim() > 1 and scale.mT.shape == wanted:
        fix = "Pass scale.T; or, if the data is [K, N], Quantized(data.T, scale.T, ...).T"
    elif format.micro:
        fix = 'If the scale is swizzled, pass layout="swizzled"'
    raise ValueError(
        f"scale has shape {list(scale.shape)}, but {format.name} data of {list(shape)} values "
        f"needs {list(wanted) or 'one element'}. {fix}."
    )


def _one_float(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, float | int):
        return torch.full((), value, dtype=torch.float32, device=device)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        came = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"global_scale must be one float, not {came}.")
    return value.to(device, torch.float32).view(())


def _flatten(x: Quantized) -> tuple[list[Any], Any]:
    format, declared = x.parts.format, x.inputs and x.inputs.format
    notes = [format.name, format.group, x.parts.swizzled, x.transposed, declared]
    return [x.data, x.scale, x.global_scale, x.input_amax], notes


def _flatten_with_keys(x: Quantized) -> tuple[list[Any], Any]:
    (leaves, notes), names = _flatten(x), ("data", "scale", "global_scale", "input_amax")
    return list(zip(map(pytree.GetAttrKey, names), leaves, strict=True)), notes


def _unflatten(leaves: Any, notes: Any) -> Quantized:
    (*tensors, amax), (name, group, swizzled, transposed, declared) = leaves, notes
    data, scale, global_scale = (
        x.mT if transposed and isinstance(x, Tensor) and x.dim() > 1 else x for x in tensors
    )
    parts = Scaled(find_format(name, group or None), data, scale, global_scale, swizzled)
    return Quantized.wrap(parts, transposed, Inputs(declared, amax) if declared else None)


# So that a Quantized can be an input or an output of `torch.export`.
pytree.register_pytree_node(
    Quantized, _flatten, _unflatten, serialized_type_name="cutegemm.Quantized",
    flatten_with_keys_fn=_flatten_with_keys,
)  # fmt: skip
