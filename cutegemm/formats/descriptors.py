"""The formats. Each one describes its own storage, its reference arithmetic and its kernels' needs.

No other module works out a format from a bit width or a group size: it asks the descriptor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from math import log2
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from cutegemm.formats.numeric import (
    E4M3,
    E8M0,
    FLOATS,
    FP4,
    FP8,
    ceil_div,
    decode,
    encode,
    largest,
    pack_nibbles,
    unpack_nibbles,
)

MIN_AMAX = 1e-10  # keeps the scale of an all-zero group above zero
WHOLE_ROW = -1  # as a `group_size`, it stands for K, as it does in GPTQ
ROUNDINGS = "up", "even", "floor"  # the ways to take an MX scale's power of two


class Scaling(NamedTuple):
    """The scales that a quantiser chose, and what it divides the values by."""

    scale: Tensor
    divisor: Tensor
    global_scale: Tensor | None = None
    zero_point: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Format:
    """A format with no scale, and the base class of the others.

    One scale covers `rows` rows by `group` values of K, where 0 means all of them. Each format
    exists once, in `VARIANTS`, so formats are compared and hashed by identity, which is quick.
    """

    name: str
    family: str  # formats of one family can be multiplied together
    dtypes: tuple[torch.dtype, ...]  # of the data; `quantize` writes the first
    scale_dtypes: tuple[torch.dtype, ...] = ()
    rows: int = 0
    group: int = 0
    group_sizes: tuple[int, ...] = ()  # what `group_size=` may choose
    packing: int = 1  # values in one element of the data
    mma_kind: str | None = None  # PTX's name for the block-scaled MMA that takes this format
    auto_activations: str | None = None  # what `linear` quantises `x` to, if the GPU has the MMA
    rounding: str | None = None  # the default among ROUNDINGS, if its scales are powers of two
    takes_fp8: bool = False  # whether a weight in this other family can be multiplied by scaled FP8
    # Its E4M3 data has no -0 and no NaN. Read as fnuz, as gfx942 does, each value is then halved.
    fnuz_safe: bool = False
    text: str = field(init=False, repr=False)  # its key in `VARIANTS`, as exported programs hold it

    # The name of its routines in `common/device/dequant.py` and in the Triton quantiser.
    routine: ClassVar[str] = "plain"
    # Whether each scale is one byte. Such scales may be swizzled, and need whole groups.
    microscaled: ClassVar[bool] = False
    has_global_scale: ClassVar[bool] = False  # whether `quantize` gives it one
    # Whether its codes are offset by a zero point. Only weights can be, and with no global scale.
    has_zero_point: ClassVar[bool] = False
    middle: ClassVar[int] = 0  # the zero point of a symmetric weight
    # The dtypes that hold a value times its block scale exactly. A kernel that dequantises to any
    # other dtype must apply the scale to its accumulators instead.
    scales_exactly_in: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        # Traced code cannot make this itself, as Dynamo may turn `group` into a symbol.
        object.__setattr__(self, "text", f"Format{self.key}")

    @property
    def key(self) -> tuple[str | int, ...]:
        return self.name, self.group, self.fnuz_safe

    @property
    def group_size(self) -> int | None:
        """What `find_format` takes to give this format."""
        return self.group or (WHOLE_ROW if self.group_sizes else None)

    @property
    def required_rounding(self) -> str | None:
        """The `rounding` that a quantiser needs, beside the name, to write this format."""
        return None

    @property
    def needs_tensor_amax(self) -> bool:
        """Whether a scale follows from the largest magnitude of the whole tensor."""
        return self.has_global_scale or bool(self.scale_dtypes and not self.rows)

    @property
    def k_multiple(self) -> int:
        return self.group if self.microscaled else self.packing

    def pairs_with(self, activations: "Format") -> bool:
        """Whether a weight in this format can be multiplied by activations in that one."""
        if activations.family == self.family:
            return not self.has_zero_point
        is_half = activations.name in ("bf16", "fp16") and bool(self.scale_dtypes)
        return is_half or (self.takes_fp8 and activations.family == "scaled fp8")

    def choose_scales(
        self, amax: Tensor, tensor_amax: Tensor | None, rounding: str | None
    ) -> Scaling:
        """The reference scales, from the largest magnitude under each scale.

        `tensor_amax` is a calibrated stand-in for the largest magnitude of the whole tensor.
        """
        raise NotImplementedError(f"{self.name} has no scale.")

    def choose_range(self, below: Tensor, above: Tensor, symmetric: bool) -> Scaling:
        """In a format with zero points: from how far each group reaches below and above 0."""
        raise NotImplementedError(f"{self.name} has no zero point.")

    def encode(self, x: Tensor, dtype: torch.dtype, zero_point: Tensor | None = None) -> Tensor:
        """The data for values that have been divided by their scales."""
        return encode(x, dtype)

    def decode(self, data: Tensor, dtype: torch.dtype, zero_point: Tensor | None = None) -> Tensor:
        """The values of `[..., rows, K]` data, before their scales."""
        return decode(data, dtype)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the linear scale of a `[..., rows, K]` tensor."""
        if not self.rows:
            return ()
        columns = ceil_div(shape[-1], self.group) if self.group else 1
        if self.rows == 1:
            return *shape[:-1], columns
        return *shape[:-2], ceil_div(shape[-2], self.rows), columns

    def broadcast(self, scale: Tensor, shape: Sequence[int]) -> Tensor:
        """Repeats a linear scale so that it broadcasts over `[..., rows, K]`."""
        if self.rows > 1:
            scale = scale.repeat_interleave(self.rows, -2)[..., : shape[-2], :]
        if self.group:
            scale = scale.repeat_interleave(self.group, -1)[..., : shape[-1]]
        return scale

    def check_k(self, k: int) -> None:
        if k % (step := self.k_multiple):
            raise ValueError(
                f"{self.name} needs K to be a multiple of {step}, but K is {k}. "
                f"Pad K with zeros to {ceil_div(k, step) * step}."
            )

    def __reduce__(self) -> tuple[Callable[..., "Format"], tuple[str, int | None]]:
        """A pickle holds only the name and the group size, so these classes are free to change."""
        return find_format, (self.name, self.group_size)


class FloatScaled(Format):
    """FP8 or INT8 data, with a float scale for each tensor, row, group or block."""

    routine = "float"

    def choose_scales(
        self, amax: Tensor, tensor_amax: Tensor | None, rounding: str | None
    ) -> Scaling:
        amax = amax if tensor_amax is None or self.rows else tensor_amax
        scale = _divide(amax.clamp(min=MIN_AMAX), largest(self.dtypes[0]))
        return Scaling(scale, scale)


class Mx(Format):
    """The OCP MX formats, with a power of two in E8M0 for every 32 values."""

    routine, microscaled = "mx", True
    scales_exactly_in: ClassVar[tuple[str, ...]] = ("bfloat16",)

    def carry(self, rounding: str | None = None) -> int:
        """What is added to amax's FP32 bits, so that it carries wherever the scale rounds up."""
        top = largest(self.dtypes[0])
        mantissa = int((top / 2 ** int(log2(top)) - 1) * 2**23)
        carries = {"up": 2**23 - 1 - mantissa, "even": 2**21, "floor": 0}
        return carries[rounding or str(self.rounding)]

    def choose_scales(
        self, amax: Tensor, tensor_amax: Tensor | None, rounding: str | None
    ) -> Scaling:
        """The scale is 2^(the rounded exponent of amax - the data's largest exponent)."""
        bits = amax.view(torch.int32) & 0x7FFFFFFF
        exponent = ((bits + self.carry(rounding)) >> 23).clamp(max=254)
        biased = (exponent - int(log2(largest(self.dtypes[0])))).clamp(min=0)
        scale = biased.masked_fill(bits >> 23 == 0xFF, 0xFF).to(torch.uint8).view(E8M0)
        return Scaling(scale, scale.float())


class PowerScaled(Mx):
    """How FP8 in groups or blocks is quantised where its scales are to be E8M0, as MX's are."""

    microscaled, scales_exactly_in = False, ()

    @property
    def key(self) -> tuple[str | int, ...]:
        return *super().key, "e8m0"

    @property
    def required_rounding(self) -> str | None:
        return self.rounding


class Nvfp4(Format):
    """FP4 data, with an E4M3 scale for every 16 values and one FP32 scale for the tensor."""

    routine, microscaled, scales_exactly_in = "nvfp4", True, ("bfloat16", "float16")
    has_global_scale = True

    def choose_scales(
        self, amax: Tensor, tensor_amax: Tensor | None, rounding: str | None
    ) -> Scaling:
        if tensor_amax is None:
            tensor_amax = amax.max() if amax.numel() else amax.new_zeros(())
        global_scale = _divide(tensor_amax.clamp(min=MIN_AMAX), largest(E4M3) * largest(FP4))
        scale = encode(_divide(amax, largest(FP4)) / global_scale, E4M3)
        divisor = scale.float() * global_scale
        # A group whose scale underflows becomes zeros.
        return Scaling(scale, divisor.masked_fill(divisor == 0, torch.inf), global_scale)


class Integers(Format):
    """Unsigned codes, with a float scale and a zero point for each group."""

    has_zero_point, MIN_RANGE = True, 1e-30

    def choose_range(self, below: Tensor, above: Tensor, symmetric: bool) -> Scaling:
        if symmetric:  # the value of largest magnitude gets code 0, which has no positive twin
            size = torch.maximum(below, above).clamp(min=self.MIN_RANGE) / self.middle
            scale = torch.where(above > below, -size, size)
            return Scaling(scale, scale)
        half_range = below / 2 + above / 2  # the whole one could overflow
        scale = _divide(half_range.clamp(min=self.MIN_RANGE), self.middle - 0.5)
        zero_point = (below / scale).nan_to_num(0).round().to(torch.uint8)
        return Scaling(scale, scale, zero_point=zero_point)

    def encode(self, x: Tensor, dtype: torch.dtype, zero_point: Tensor | None = None) -> Tensor:
        codes = x.nan_to_num(0).round() + self._offsets(zero_point, x.shape)
        codes = codes.clamp(0, 2 * self.middle - 1).to(dtype)
        return pack_nibbles(codes) if self.packing == 2 else codes

    def decode(self, data: Tensor, dtype: torch.dtype, zero_point: Tensor | None = None) -> Tensor:
        codes = (unpack_nibbles(data) if self.packing == 2 else data).to(dtype)
        return codes - self._offsets(zero_point, codes.shape)

    def _offsets(self, zero_point: Tensor | None, shape: Sequence[int]) -> Tensor | int:
        return self.middle if zero_point is None else self.broadcast(zero_point, shape)


class Int4(Integers):
    routine, middle = "int4", 8


class Int8(Integers):
    routine, middle = "int8", 128


_integers = (torch.uint8,), FLOATS, 1, 128, (32, 64, 128, WHOLE_ROW)
_fp8 = partial(FloatScaled, family="scaled fp8", dtypes=FP8)
_fp8_groups = partial(_fp8, scale_dtypes=(*FLOATS, E8M0), group=128, group_sizes=(64, 128))
_mx = partial(Mx, family="mx", scale_dtypes=(E8M0,), rows=1, group=32)
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format("fp32", "fp32", (torch.float32,)),
        Format("bf16", "bf16", (torch.bfloat16,)),
        Format("fp16", "fp16", (torch.float16,)),
        Format("fp8", "fp8", FP8),
        Format("int8", "int8", (torch.int8,)),
        _fp8("fp8_tensor", scale_dtypes=FLOATS, auto_activations="fp8_row"),
        _fp8("fp8_row", scale_dtypes=FLOATS, rows=1, auto_activations="fp8_row"),
        _fp8_groups("fp8_group", rows=1, auto_activations="fp8_group"),
        _fp8_groups("fp8_block", rows=128, auto_activations="fp8_group"),
        FloatScaled("int8_tensor", "scaled int8", (torch.int8,), FLOATS),
        FloatScaled("int8_row", "scaled int8", (torch.int8,), FLOATS, rows=1),
        _mx("mxfp8", dtypes=FP8, mma_kind="mxf8f6f4", auto_activations="mxfp8", rounding="up"),
        _mx("mxfp4", dtypes=(FP4,), packing=2, mma_kind="mxf4", takes_fp8=True, rounding="even"),
        Nvfp4("nvfp4", "nvfp4", (FP4,), (E4M3,), 1, 16, packing=2, mma_kind="mxf4nvf4"),
        Int4("int4_group", "int4", *_integers, packing=2, takes_fp8=True),
        Int8("int8_group", "int8 codes", *_integers),
    )
}


# The format of a tensor whose dtype and scale have yet to be read.
RAW = Format("raw", "raw", ())


def _variants(usual: Format) -> Iterator[Format]:
    for size in usual.group_sizes or [usual.group]:
        group = 0 if size == WHOLE_ROW else size
        rows = min(usual.rows, group or 1) if usual.rows > 1 else usual.rows  # blocks stay square
        format = usual if group == usual.group else replace(usual, rows=rows, group=group)
        yield format
        if usual.family == "scaled fp8":
            yield replace(format, fnuz_safe=True)
        if usual.family == "scaled fp8" and group:
            own: dict = {x.name: getattr(format, x.name) for x in fields(format) if x.init}
            yield replace(PowerScaled(**own), scale_dtypes=(E8M0,), rounding="up")


VARIANTS = {x.key: x for usual in (*FORMATS.values(), RAW) for x in _variants(usual)}


def find_format(name: str, group_size: int | None = None, k: int | None = None) -> Format:
    """Where a format may have one group in each row, a `group_size` of `k` asks for that."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}. Use one of: {', '.join(FORMATS)}.")
    format = FORMATS[name]
    if group_size is None or (format.group and group_size == format.group):
        return format
    if WHOLE_ROW in format.group_sizes and group_size in (WHOLE_ROW, k):
        if group_size == WHOLE_ROW or group_size not in format.group_sizes:
            return VARIANTS[name, 0, False]
    if group_size in format.group_sizes:
        return VARIANTS[name, int(group_size), False]
    if format.group_sizes:
        sizes = (f"K ({x} for any K)" if x == WHOLE_ROW else str(x) for x in format.group_sizes)
        fits = f"takes {' or '.join(sizes)}"
    else:
        fits = f"has {format.group or 'no groups'}"
    raise ValueError(f"group_size={group_size!r} does not fit {name}, which {fits}. Leave it out.")


def mx_carry(format: Format, rounding: str | None = None) -> int:
    """`Mx.carry`, for the kernels that quantise to any format."""
    return format.carry(rounding) if isinstance(format, Mx) else 0


def fnuz_safe(format: Format) -> Format:
    return VARIANTS[format.name, format.group, True]


def with_e8m0_scales(format: Format) -> Format:
    """The same format, unless it may have either E8M0 or float scales."""
    return VARIANTS.get((format.name, format.group, False, "e8m0"), format)


@cache
def written_as(format: Format, dtype: torch.dtype) -> Format:
    """What a quantiser follows, where it writes another of the format's dtypes than the first."""
    return format if dtype == format.dtypes[0] else replace(format, dtypes=(dtype,))


def with_group(name: str, group: int) -> Format:
    """The format whose `group` field has this value."""
    return find_format(
        name, group or (WHOLE_ROW if WHOLE_ROW in FORMATS[name].group_sizes else None)
    )


def _divide(x: Tensor, number: float) -> Tensor:
    # On a GPU, torch would multiply by a Python number's rounded reciprocal.
    return x / x.new_full((), number)
