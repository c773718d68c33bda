"""A quantised tensor that carries its own format, so nothing is left to infer."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from cutegemm.formats import layouts
from cutegemm.formats.descriptors import Format, find_format
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.scaled import Index, Scaled, shard_index, take

WEIGHT_ONLY = "none"  # as the format of `Inputs`, it says that the activations stay as they are


class Inputs(NamedTuple):
    """How a checkpoint says that the activations of one of its weights are to be quantised."""

    format: str
    amax: Tensor | None = None  # calibrated, in place of each input's own largest magnitude


class Quantized:
    """The value `data * scale * global_scale`, quantised along the last dimension.

    A weight is `[N, K]`, as checkpoints store it, and `weight.T` is the `b` of `mm`.
    The tensors are held as they are: nothing is copied.

    Args:
        data: `[..., rows, K]` in one of the format's dtypes. FP4 is `[..., rows, K / 2]` bytes.
        scale: a tensor in the format's scale shape (see docs/formats.md), a Python float for a
            per-tensor format, or None for an unscaled one.
        format: a format's name, such as "fp8_block" or "nvfp4".
        global_scale: one float that multiplies every value.
        layout: "linear", or "swizzled" for MX and NVFP4 scales in NVIDIA's layout.
        group_size: 64 or 128 for "fp8_group" and "fp8_block". The default follows from the scale.

    Example:
        >>> data = torch.ones(256, 512).to(torch.float8_e4m3fn)
        >>> Quantized(data, torch.full((2, 4), 0.5), "fp8_block").T
        Quantized(fp8_block, shape=[512, 256], device=cpu)
    """

    __slots__ = ("inputs", "parts", "transposed")
    parts: Scaled  # in the orientation that it had before any `.T`
    transposed: bool
    inputs: Inputs | None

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
        data = _with_dtype(data, "data", kind.dtypes, kind)
        if data.dim() < (2 if kind.rows > 1 else 1):
            raise ValueError(f"data has shape {list(data.shape)}; {format} needs [..., rows, K].")
        parts = Scaled(kind, data, swizzled=layout == "swizzled")
        kind.check_k(parts.shape[-1])
        if not kind.scale_dtypes and (scale is not None or global_scale is not None):
            raise ValueError(f"{format} has no scale. Pass None, or name a scaled format.")
        if kind.scale_dtypes:
            parts = _with_scale(parts, scale, infer_group=group_size is None)
        if global_scale is not None:
            parts = parts._replace(global_scale=_one_float(global_scale, data.device))
        self.parts, self.transposed, self.inputs = parts, False, None

    @classmethod
    def wrap(
        cls, parts: Scaled, transposed: bool = False, inputs: Inputs | None = None
    ) -> "Quantized":
        """Wraps the `parts` of another `Quantized`, without checking them again."""
        self = cls.__new__(cls)
        self.parts, self.transposed, self.inputs = parts, transposed, inputs
        return self

    @property
    def data(self) -> Tensor:
        return self.parts.data.mT if self.transposed else self.parts.data

    @property
    def scale(self) -> Tensor | None:
        """The scale. A linear one has the same orientation as the data."""
        scale = cast(Tensor | None, self.parts.scale)
        return scale.mT if self.transposed and scale is not None and scale.dim() > 1 else scale

    @property
    def global_scale(self) -> Tensor | None:
        return self.parts.global_scale

    @property
    def input_amax(self) -> Tensor | None:
        return None if self.inputs is None else self.inputs.amax

    @property
    def memo(self) -> dict[str, object]:
        """It is always empty, and is kept because release 71e3fea had it."""
        return {}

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
        return Quantized.wrap(self.parts, not self.transposed, self.inputs)

    mT = T

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Quantized":
        """Moves the data and scales to a device, as `Tensor.to` does.

        Args:
            device: where to move them.
            non_blocking: whether the copies may be asynchronous.

        Example:
            >>> cutegemm.quantize(torch.ones(8, 64), "nvfp4").to("meta").device
            device(type='meta')
        """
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
        """Copies out one of `ranks` equal parts, so that the whole tensor can be freed.

        Args:
            dim: the dimension to divide. Each part must hold whole blocks of scales.
            rank: which part to return, counted from 0.
            ranks: the number of parts.

        Example:
            >>> cutegemm.quantize(torch.ones(256, 512), "fp8_block").shard(1, 0, 4).shape
            torch.Size([256, 128])
        """
        index = shard_index(self.parts, self.transposed, dim, rank, ranks)
        part = take(self.parts, index, self.transposed)
        dense = part.copied(lambda x: x.clone(memory_format=torch.contiguous_format))
        return Quantized.wrap(dense, self.transposed, self.inputs)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns `data * scale * global_scale` as a plain tensor of this object's `shape`.

        Args:
            dtype: the float dtype of the result.

        Example:
            >>> cutegemm.quantize(torch.full((1, 32), 3.0), "mxfp4").dequantize()[0, 0]
            tensor(3.)
        """
        values = self.parts.values(torch.promote_types(dtype, torch.float32)).to(dtype)
        return values.mT if self.transposed else values

    def __getitem__(self, index: Index) -> "Quantized":
        """Slices count values, and must keep each scale's block whole."""
        return Quantized.wrap(
            take(self.parts, index, self.transposed), self.transposed, self.inputs
        )

    def __reduce__(self) -> tuple[Callable[..., "Quantized"], tuple[Scaled, bool, Inputs | None]]:
        return Quantized.wrap, (self.parts, self.transposed, self.inputs)

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={list(self.shape)}, device={self.device})"


Matrix: TypeAlias = Tensor | Quantized


def _with_dtype(x: object, name: str, dtypes: tuple[torch.dtype, ...], format: Format) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"The {name} of {format.name} must be a tensor, not {type(x).__name__}.")
    if x.dtype == torch.uint8 and format.microscaled and len(dtypes) == 1:
        return x.view(dtypes[0])  # the format leaves only one meaning for these bytes
    if x.dtype not in dtypes:
        fits = " or ".join(map(dtype_name, dtypes))
        fix = f".view({dtypes[0]})" if x.dtype == torch.uint8 else "cutegemm.quantize"
        raise TypeError(
            f"The {name} of {format.name} must be {fits}, not {dtype_name(x.dtype)}. Use {fix}."
        )
    return x


def _with_scale(parts: Scaled, scale: object, infer_group: bool) -> Scaled:
    format, shape = parts.format, parts.shape
    if isinstance(scale, float | int) and not format.rows:
        scale = _one_float(scale, parts.data.device)
    scale = _with_dtype(scale, "scale", format.scale_dtypes, format)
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
    for size in format.group_sizes if infer_group else ():
        other = find_format(format.name, size)
        if scale.shape == other.scale_shape(shape):
            return parts._replace(format=other, scale=scale)
    fix = "Check the format"
    if scale.dim() > 1 and scale.mT.shape == wanted:
        fix = "Pass scale.T; or, if the data is [K, N], Quantized(data.T, scale.T, ...).T"
    elif format.microscaled:
        fix = 'If the scale is swizzled, pass layout="swizzled"'
    raise ValueError(
        f"scale has shape {list(scale.shape)}, but {format.name} data of {list(shape)} values "
        f"needs {list(wanted) or 'one element'}. {fix}."
    )


def _one_float(value: object, device: torch.device) -> Tensor:
    if isinstance(value, float | int):
        return torch.full((), value, dtype=torch.float32, device=device)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        given = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"global_scale must be one float, not {given}.")
    return value.to(device, torch.float32).view(())
