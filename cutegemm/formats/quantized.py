"""A quantised tensor that carries its own format, so nothing is left to infer."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.formats import layouts
from cutegemm.formats.descriptors import RAW, WHOLE_ROW, Format, find_format
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.operand import Operand, RawScale, have_one_layout, new_tuple
from cutegemm.formats.slicing import Index, shard_index, take


class Inputs(NamedTuple):
    """How a checkpoint says that the activations of one of its weights are to be quantised."""

    format: str
    amax: Tensor | None = None  # as `Operand.input_amax`


class Quantized:
    """The value `(data - zero_point) * scale * global_scale`, quantised along the last dimension.

    A weight is `[N, K]`, as checkpoints store it, and `weight.T` is the `b` of `mm`.
    The tensors are held as they are, unless a zero point has other strides than the scale.

    Args:
        data: `[..., rows, K]` in one of the format's dtypes. 4-bit data has K / 2 bytes.
        scale: a tensor in the format's scale shape (see docs/formats.md), a Python float for a
            per-tensor format, or None for an unscaled one.
        format: a format's name, such as "fp8_block" or "nvfp4".
        global_scale: one float that multiplies every value; or one for each matrix of a stack, as
            `[...]`; or one for each of R equal ranges of a matrix's rows, as `[..., R, 1]`.
        layout: "linear", or "swizzled" for MX and NVFP4 scales in NVIDIA's layout.
        group_size: as in `cutegemm.quantize`. The default follows from the scale.
        zero_point: for "int4_group" and "int8_group": `uint8` in the scale's shape. None means the
            middle code, which is 8 or 128.
        order: for those with activation ordering: `[K]` in INT32, where stored column `j`
            is the weight's column `order[j]`.

    Example:
        >>> data = torch.ones(256, 512).to(torch.float8_e4m3fn)
        >>> Quantized(data, torch.full((2, 4), 0.5), "fp8_block").T
        Quantized(fp8_block, shape=[512, 256], device=cpu)
    """

    __slots__ = ("parts",)
    parts: Operand

    def __init__(
        self,
        data: Tensor,
        scale: Tensor | float | None,
        format: str,
        *,
        global_scale: Tensor | float | None = None,
        layout: str = "linear",
        group_size: int | None = None,
        zero_point: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        kind = find_format(format)
        layouts.check_layout(layout, kind)
        data = _with_dtype(data, "data", kind.dtypes, kind)
        if data.dim() < (2 if kind.rows > 1 else 1):
            raise ValueError(f"data has shape {list(data.shape)}; {format} needs [..., rows, K].")
        kind = find_format(format, group_size, data.shape[-1] * kind.packing)
        parts = Operand(kind, data, swizzled=layout == "swizzled")
        kind.check_k(parts.shape[-1])
        if not kind.scale_dtypes and (scale is not None or global_scale is not None):
            raise ValueError(f"{format} has no scale. Pass None, or name a scaled format.")
        if kind.scale_dtypes:
            parts = _with_scale(parts, scale, infer_group=group_size is None)
        if kind.has_zero_point and global_scale is not None:
            raise ValueError(f"{format} has no global scale. Multiply the scale by it.")
        if not kind.has_zero_point and (zero_point is not None or order is not None):
            raise ValueError(f"{format} has no zero_point or order. Leave them out.")
        if zero_point is not None:
            parts = _with_zero_point(parts, zero_point)
        if order is not None:
            parts = _with_order(parts, order)
        if global_scale is not None:
            parts = parts._replace(global_scale=_global_scale(global_scale, data))
        self.parts = _for_dynamo(parts)

    @property
    def transposed(self) -> bool:
        return self.parts.transposed

    @property
    def inputs(self) -> Inputs | None:
        declared = self.parts.input_format
        return None if declared is None else Inputs(declared, self.parts.input_amax)

    @inputs.setter
    def inputs(self, inputs: Inputs | None) -> None:
        format, amax = inputs or (None, None)
        self.parts = self.parts._replace(input_format=format, input_amax=amax)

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
        """One float, or else one for each row, in the same orientation as the data."""
        found = self.parts.global_scale
        return found.mT if self.transposed and found is not None and found.dim() else found

    @property
    def zero_point(self) -> Tensor | None:
        """It has the same orientation as the scale."""
        zero_point = self.parts.zero_point
        return zero_point.mT if self.transposed and zero_point is not None else zero_point

    @property
    def order(self) -> Tensor | None:
        return self.parts.order

    @property
    def input_amax(self) -> Tensor | None:
        return self.parts.input_amax

    @property
    def format(self) -> str:
        return self.parts.format.name

    @property
    def layout(self) -> str:
        return "swizzled" if self.parts.swizzled else "linear"

    @property
    def group_size(self) -> int | None:
        size = self.parts.format.group_size
        return self.parts.shape[-1] if size == WHOLE_ROW else size

    @property
    def device(self) -> torch.device:
        return self.parts.data.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.parts.shown_shape)

    @property
    def T(self) -> "Quantized":
        """A view with the last two dimensions swapped."""
        if self.parts.data.dim() < 2:
            raise ValueError(f".T needs two dimensions, but the shape is {list(self.shape)}.")
        return as_quantized(self.parts.T)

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
        return as_quantized(self.parts.copied(lambda x: x.to(device, non_blocking=non_blocking)))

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
        part = take(self.parts, shard_index(self.parts, dim, rank, ranks))
        return as_quantized(part.copied(lambda x: x.clone(memory_format=torch.contiguous_format)))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values as a plain tensor of this object's `shape`.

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
        return as_quantized(take(self.parts, index))

    def __reduce__(self) -> tuple[Callable[..., "Quantized"], tuple[dict[str, object]]]:
        """The parts go by name, so that an operand can gain more."""
        return _unpickle, (self.parts._asdict(),)

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={list(self.shape)}, device={self.device})"


Matrix: TypeAlias = Tensor | Quantized


def as_quantized(parts: Operand) -> Quantized:
    """Wraps an operand that has been checked already."""
    self = Quantized.__new__(Quantized)
    self.parts = _for_dynamo(parts) if is_compiling() else parts
    return self


def as_operand(x: Matrix, scale: RawScale = None, name: str = "a") -> Operand:
    """A caller's operand. What is neither a tensor nor a `Quantized` is left for the checks."""
    if type(x) is Tensor or not isinstance(x, Quantized):
        return new_tuple(Operand, (RAW, x, scale, None, False, None, None, None, None, None, False))
    if scale is not None:
        raise ValueError(f"{name} is a Quantized, which has its scale. Leave out scale_{name}.")
    return x.parts


def _for_dynamo(parts: Operand) -> Operand:
    """In torch 2.11, a tuple that `_replace` made cannot leave a compiled graph."""
    return Operand(*parts)


def _unpickle(parts: dict) -> Quantized:
    """Pickles name this function."""
    return as_quantized(Operand(**parts))


def _with_dtype(x: object, name: str, dtypes: tuple[torch.dtype, ...], format: Format) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"The {name} of {format.name} must be a tensor, not {type(x).__name__}.")
    if x.dtype == torch.uint8 and format.microscaled and len(dtypes) == 1:
        return x.view(dtypes[0])  # the format leaves only one meaning for these bytes
    if x.dtype not in dtypes:
        fits = " or ".join(map(dtype_name, dtypes))
        fix = f".view({dtypes[0]})" if x.dtype == torch.uint8 else "cutegemm.quantize"
        if x.dtype == torch.int8 and format.name == "int8_group":
            fix = "data.view(torch.uint8) ^ 128, which adds 128 to each signed code"
        raise TypeError(
            f"The {name} of {format.name} must be {fits}, not {dtype_name(x.dtype)}. Use {fix}."
        )
    return x


def _with_scale(parts: Operand, scale: object, infer_group: bool) -> Operand:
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
    if infer_group and format.has_zero_point:
        format = _inferred_groups(format, shape[-1], scale)
        parts, wanted, infer_group = parts._replace(format=format), format.scale_shape(shape), False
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


def _inferred_groups(usual: Format, k: int, scale: Tensor) -> Format:
    """Only whole groups are inferred, because ragged ones could be those of another size."""
    columns = scale.shape[-1] if scale.dim() > 1 else 1
    if k == 0 or columns * usual.group == k:
        return usual
    if columns == 1 or (columns and k % columns == 0 and k // columns in usual.group_sizes):
        return find_format(usual.name, k // columns, k)
    raise ValueError(
        f"scale has shape {list(scale.shape)}, but its last dimension must divide K={k} into "
        "groups of 32, 64, 128 or K. If the last group is shorter, pass group_size."
    )


def _with_zero_point(parts: Operand, zero_point: Tensor) -> Operand:
    scale = cast(Tensor, parts.scale)
    _check_integers("zero_point", zero_point, torch.uint8, scale.shape, scale.device)
    is_4_bit = parts.format.packing == 2
    if is_4_bit and _is_readable(zero_point) and zero_point.numel() and zero_point.max() > 15:
        raise ValueError("A zero_point must be from 0 to 15. Unpack it to one for each byte.")
    if not have_one_layout(scale, zero_point):  # a kernel finds both by one offset
        scale, zero_point = scale.contiguous(), zero_point.contiguous()
    return parts._replace(scale=scale, zero_point=zero_point)


def _with_order(parts: Operand, order: Tensor) -> Operand:
    k = parts.shape[-1]
    _check_integers("order", order, torch.int32, (k,), parts.data.device)
    if _is_readable(order) and not order.sort().values.equal(
        torch.arange(k, device=order.device).int()
    ):
        raise ValueError(f"order must hold each of 0 to {k - 1} once. Pass g_idx.argsort().int().")
    return parts._replace(order=order)


def _check_integers(
    name: str, x: object, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    if not isinstance(x, Tensor) or x.dtype != dtype:
        given = dtype_name(x.dtype) if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a tensor of {dtype_name(dtype)}, not {given}. Convert it.")
    if x.shape != shape or x.device != device:
        raise ValueError(
            f"{name} is {list(x.shape)} on {x.device}, but must be {list(shape)} on {device}."
        )


def _is_readable(x: Tensor) -> bool:
    """Whether its values can be checked, which on a GPU waits for them. No graph can wait."""
    if torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta:
        return False
    return x.is_cpu or not torch.cuda.is_current_stream_capturing()


def _global_scale(value: object, data: Tensor) -> Tensor:
    """Ranges are spelled out for each row, so that any slice or join of rows has its own."""
    if not (isinstance(value, Tensor) and value.numel() > 1 and value.is_floating_point()):
        return _one_float(value, data.device)
    leading, rows = data.shape[:-2], data.shape[-2] if data.dim() > 1 else 0
    by_range = value.view(*leading, 1, 1) if value.shape == leading else value
    by_range = value[..., None] if value.shape == data.shape[:-1] else by_range
    count = by_range.shape[-2] if by_range.dim() > 1 else 0
    if not (count and rows) or rows % count or by_range.shape != (*leading, count, 1):
        each = f"{list(leading)} for each matrix, " * bool(leading)
        raise ValueError(
            f"global_scale has shape {list(value.shape)}, but must be one float, {each}or "
            f"{[*leading, 'R', 1]} for R equal ranges of {rows} rows."
        )
    by_range = by_range.to(data.device, torch.float32)
    return by_range if count == rows else by_range.repeat_interleave(rows // count, -2)


def _one_float(value: object, device: torch.device) -> Tensor:
    if isinstance(value, float | int):
        return torch.full((), value, dtype=torch.float32, device=device)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        given = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"global_scale must be one float, not {given}.")
    return value.to(device, torch.float32).view(())
