"""The formats by name: which dtypes they hold and how much one scale covers."""

from dataclasses import dataclass, replace

import torch

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
FP4 = torch.float4_e2m1fn_x2
FP8 = (E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Format:
    """One scale covers `rows` rows by `group` values of K. 0 means all of them."""

    name: str
    family: str  # formats of one family can be multiplied together
    data: tuple[torch.dtype, ...]
    scales: tuple[torch.dtype, ...] = ()
    rows: int = 0
    group: int = 0

    @property
    def micro(self) -> bool:
        """Whether this is an MX or NVFP4 format, whose scales may be swizzled."""
        return self.family in ("mx", "nvfp4")

    @property
    def packing(self) -> int:
        """Values in one element of the data."""
        return 2 if self.data == (FP4,) else 1

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the linear scale of a `[..., rows, K]` tensor."""
        if not self.rows:
            return ()
        columns = ceil_div(shape[-1], self.group) if self.group else 1
        if self.rows == 1:
            return *shape[:-1], columns
        return *shape[:-2], ceil_div(shape[-2], self.rows), columns


FORMATS = {
    format.name: format
    for format in (
        Format("fp32", "fp32", (torch.float32,)),
        Format("bf16", "bf16", (torch.bfloat16,)),
        Format("fp16", "fp16", (torch.float16,)),
        Format("fp8", "fp8", FP8),
        Format("int8", "int8", (torch.int8,)),
        Format("fp8_tensor", "scaled fp8", FP8, FLOATS),
        Format("fp8_row", "scaled fp8", FP8, FLOATS, 1),
        Format("fp8_group", "scaled fp8", FP8, (*FLOATS, E8M0), 1, 128),
        Format("fp8_block", "scaled fp8", FP8, (*FLOATS, E8M0), 128, 128),
        Format("int8_tensor", "scaled int8", (torch.int8,), FLOATS),
        Format("int8_row", "scaled int8", (torch.int8,), FLOATS, 1),
        Format("mxfp8", "mx", FP8, (E8M0,), 1, 32),
        Format("mxfp4", "mx", (FP4,), (E8M0,), 1, 32),
        Format("nvfp4", "nvfp4", (FP4,), (E4M3,), 1, 16),
    )
}


def find_format(name: str, group_size: int | None = None) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}. Use one of: {', '.join(FORMATS)}.")
    format = FORMATS[name]
    if group_size is None or (format.group and group_size == format.group):
        return format
    if format.group == 128 and group_size == 64:
        return replace(format, rows=min(format.rows, 64), group=64)
    fits = {0: "has no groups", 128: "takes 64 or 128"}.get(format.group, f"has {format.group}")
    raise ValueError(f"group_size={group_size!r} does not fit {name}, which {fits}. Leave it out.")


def check_whole_groups(format: Format, k: int) -> None:
    if format.micro and k % format.group:
        raise ValueError(
            f"{format.name} needs K to be a multiple of {format.group}, but K is {k}. "
            f"Pad K with zeros to {ceil_div(k, format.group) * format.group}."
        )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
