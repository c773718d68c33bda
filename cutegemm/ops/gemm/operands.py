"""Works out what an operand and its raw scale mean, or says why that is not clear."""

from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from cutegemm.formats import layouts
from cutegemm.formats.descriptors import FORMATS, Format
from cutegemm.formats.numeric import E8M0, FLOATS, FP4, ceil_div, dtype_name
from cutegemm.formats.operand import Operand, RawScale

ScaleLayout: TypeAlias = str | tuple[str | None, str | None] | None


def read_operands(a: Operand, b: Operand, layout: ScaleLayout) -> tuple[Operand, Operand]:
    """Both operands as `[..., rows, K]`, so `b` comes back transposed."""
    layout_a, layout_b = layout_pair(layout)
    shapes = _shape(a, "a"), _shape(b, "b")
    if shapes[0][-1] != shapes[1][-2]:
        flip = "b.T" if len(shapes[1]) == 2 else "b.mT"
        fix = f" For a weight of [N, K], pass {flip}." if shapes[0][-1] == shapes[1][-1] else ""
        raise ValueError(
            f"a holds {list(shapes[0])} values and b holds {list(shapes[1])}, "
            f"but they must be [..., M, K] and [..., K, N].{fix}"
        )
    parts = read_operand(a, layout_a, "a"), read_operand(b, layout_b, "b")
    for name, given, found in zip("ab", (a, b), parts, strict=True):
        is_stack = len(shapes[1]) > 2 and prod(found.shape[:-2]) > 1
        if is_stack and not given.is_quantized and found.swizzled and found.shape[-2] % 128:
            raise ValueError(
                f"scale_{name} is swizzled, but each matrix of {name} ends inside a block of 128 "
                'rows, so its padding is not clear. Pass the scale in the "linear" layout.'
            )
    _check_pair(*parts)
    _check_layout_was_used(layout, *parts)
    return parts


def check_is_operand(x: Operand, name: str) -> None:
    if not isinstance(x.data, Tensor):
        given = type(x.data).__name__
        raise TypeError(f"{name} must be a torch.Tensor or a Quantized, not {given}.")
    if isinstance(x.scale, bool) or not isinstance(x.scale, Tensor | float | int | None):
        raise TypeError(f"scale_{name} must be a tensor or a float, not {type(x.scale).__name__}.")


def _shape(x: Operand, name: str) -> tuple[int, ...]:
    shape = list(x.shown_shape)
    if len(shape) < 2:
        fits = "[..., M, K]. Use a[None]" if name == "a" else "[..., K, N]. Use b[:, None]"
        raise ValueError(f"{name} has shape {shape}, but must be {fits}.")
    if not x.is_quantized:
        _check_data_dtype(dtype := x.typed().data.dtype, name)
        shape[-1 if name == "a" else -2] *= 2 if dtype == FP4 else 1
    return tuple(shape)


def _check_data_dtype(dtype: torch.dtype, name: str) -> None:
    if dtype == torch.uint8:
        raise TypeError(
            f"{name} is uint8, which names no format. Use {name}.view(torch.float4_e2m1fn_x2) "
            f"or {name}.view(torch.float8_e4m3fn), or Quantized(data, scale, format)."
        )
    if not any(dtype in format.dtypes for format in FORMATS.values()):
        raise TypeError(
            f"{name} is {dtype_name(dtype)}, but must be float32, bfloat16, float16, FP8, FP4 "
            f"or int8. Convert it with {name}.to(...) or cutegemm.quantize."
        )


def layout_pair(layout: ScaleLayout) -> tuple[str | None, str | None]:
    pair = tuple(layout) if isinstance(layout, tuple | list) else (layout, layout)
    if len(pair) != 2 or any(item not in (None, *layouts.LAYOUTS) for item in pair):
        raise ValueError(f'scale_layout must be "linear", "swizzled" or a pair, not {layout!r}.')
    return pair[0], pair[1]


def _check_layout_was_used(layout: ScaleLayout, a: Operand, b: Operand) -> None:
    """A layout that was named must never be silently ignored."""
    found = [x.scale is not None and layouts.LAYOUTS[x.swizzled] for x in (a, b)]
    if isinstance(layout, str):
        agrees = layout in found or (layout == "linear" and not any(found))
    else:
        agrees = all(
            x in (None, y) or not y for x, y in zip(layout_pair(layout), found, strict=True)
        )
    if not agrees:
        raise ValueError(
            f"scale_layout={layout!r} does not describe the scales of {a.format.name} x "
            f"{b.format.name}. It is for raw E8M0 and E4M3 scales only: leave it out."
        )


def read_operand(x: Operand, layout: str | None, name: str) -> Operand:
    """The operand `name` of a product, which is "a" or "b", with its format and K last."""
    x = x.typed()
    if x.is_quantized:
        x.check()
        return _along_k(x, name)
    data, scale = x.data if x.transposed == (name == "b") else x.data.mT, x.scale
    formats = _formats(data.dtype, scale, name)
    parts = Operand(formats[0], data, scale)
    if not isinstance(scale, Tensor):
        return parts
    if parts.format.microscaled:
        parts.format.check_k(parts.shape[-1])
        if _is_swizzled(scale, layout, name):
            *rows, columns = parts.format.scale_shape(parts.shape)
            flat = layouts.flatten_swizzled(scale, prod(rows), columns, f"scale_{name}")
            return parts._replace(scale=flat, swizzled=True)
    return _with_linear_scale(parts, scale, formats, name)


def _along_k(x: Operand, name: str) -> Operand:
    parts = x._replace(transposed=False, input_amax=None)
    if x.transposed == (name == "b"):
        return parts
    if x.format.rows == x.format.group and not x.has_global_rows:
        # These scales cover squares, so they serve either way round.
        scale = x.scale.mT if isinstance(x.scale, Tensor) and x.scale.dim() > 1 else x.scale
        return parts._replace(data=x.data.mT, scale=scale)
    fix = "Quantise the weight as [N, K] and pass its .T" if name == "b" else "Quantise a as [M, K]"
    raise ValueError(f"{name} is {x.format.name} with scales that do not run along K. {fix}.")


def _formats(dtype: torch.dtype, scale: RawScale, name: str) -> list[Format]:
    """The formats that raw data and a raw scale of these dtypes can be, coarsest first."""
    formats = [format for format in FORMATS.values() if dtype in format.dtypes]
    if scale is None and dtype != FP4:
        return formats[:1]
    if dtype in FLOATS:
        raise ValueError(
            f"{name} is {dtype_name(dtype)}, which takes no scale_{name}. Leave it out."
        )
    kind = scale.dtype if isinstance(scale, Tensor) else scale is not None and torch.float32
    if kind == torch.uint8:
        raise TypeError(
            f"scale_{name} is uint8, which names no format. Use .view(torch.float8_e8m0fnu) for MX "
            "or .view(torch.float8_e4m3fn) for NVFP4, or Quantized(data, scale, format)."
        )
    if fitting := [
        f for f in formats if kind in f.scale_dtypes and (f.microscaled or kind != E8M0)
    ]:
        return fitting
    fits = dict.fromkeys(dtype_name(scale) for format in formats for scale in format.scale_dtypes)
    raise TypeError(
        f"scale_{name} is {dtype_name(kind) if kind else 'missing'}, but {dtype_name(dtype)} data "
        f"needs a scale of {' or '.join(fits)}. A global scale goes in a Quantized."
    )


def _is_swizzled(scale: Tensor, layout: str | None, name: str) -> bool:
    if scale.dim() == 1 and layout != "linear":
        return True
    if layout is None:
        raise ValueError(
            f"scale_{name} is {dtype_name(scale.dtype)} of shape {list(scale.shape)}, which can "
            'hold either layout. Pass scale_layout="linear" (as checkpoints store scales) '
            'or scale_layout="swizzled" (as vLLM\'s quantisers return them).'
        )
    return layout == "swizzled"


def _with_linear_scale(parts: Operand, given: Tensor, formats: list[Format], name: str) -> Operand:
    if given.numel() == 1 and not formats[0].rows:
        return parts._replace(scale=given.view(()))
    if name == "a":  # [1, K/128] would be both a block's and a row's, and M must not matter
        formats = [format for format in formats if format.rows <= 1]
    shapes = {format: format.scale_shape(parts.shape) for format in formats if format.rows}
    scale = given.mT if name == "b" and given.dim() > 1 else given
    may_drop_k = name == "a" or given.dim() == 1  # a batch's [B, N] could be read either way
    for format, shape in shapes.items():
        if scale.shape == shape or (may_drop_k and not format.group and scale.shape == shape[:-1]):
            found = parts._replace(format=format, scale=scale.view(shape))
            if name == "b" and format.group:
                _refuse_doubtful(found, given)
            return found

    one_each = *parts.shape[:-2], 1, 1
    if scale.shape == one_each and not formats[0].rows:  # each row takes its matrix's scale
        by_row = next(format for format in shapes if not format.group)
        return parts._replace(format=by_row, scale=scale.expand(shapes[by_row]))

    def as_given(shape: tuple[int, ...]) -> list[int]:
        return [*shape[:-2], *shape[-2:][:: 1 if name == "a" else -1]]

    fits = [f"{as_given(shape)} for {format.name}" for format, shape in shapes.items()]
    if not formats[0].rows:
        fits = ["one element", *[f"{list(one_each)} for each matrix"] * (len(one_each) > 2), *fits]
    fix = "Other scalings, such as groups of 64, go in a Quantized(data, scale, format)"
    if scale.dim() > 1 and scale.mT.shape in shapes.values():
        fix = f"It fits when transposed: pass scale_{name}.{'T' if scale.dim() == 2 else 'mT'}"
    raise ValueError(
        f"scale_{name} has shape {list(given.shape)}, but {name} of {as_given(parts.shape)} "
        f"values takes {', or '.join(fits)}. {fix}."
    )


def _refuse_doubtful(b: Operand, scale: Tensor) -> None:
    """Refuses a raw `scale_b` whose shape fits, but probably by accident."""
    (n, k), format = b.shape[-2:], b.format.name
    if n > 1 and scale.shape[-2:] == (n, 1) and n == ceil_div(k, 128):
        raise ValueError(
            f"scale_b of shape [{n}, 1] could be for channels, or for 128x128 blocks. Pass "
            'Quantized(b.T, scale_b, "fp8_row").T or Quantized(b.T, scale_b.T, "fp8_block").T as b.'
        )
    data_order = b.data.stride(-1) - b.data.stride(-2)
    scale_order = scale.stride(-2) - scale.stride(-1)
    square = scale.shape[-2] == scale.shape[-1] > 1
    if square and data_order * scale_order < 0 and 0 not in scale.stride()[-2:]:
        raise ValueError(
            f"scale_b is square and its strides {scale.stride()} run the other way from b's, as "
            "when only the weight was transposed. If so, pass as b "
            f'Quantized(b.T, scale_b, "{format}").T. '
            f'If it has the orientation of b, pass Quantized(b.T, scale_b.T, "{format}").T.'
        )


def _check_pair(a: Operand, b: Operand) -> None:
    format_a, format_b = a.format, b.format
    if format_b.pairs_with(format_a):
        return
    fix = "Quantise both alike, or keep a in bfloat16 or float16 with a quantised b"
    if format_a.has_zero_point or format_b.has_zero_point:
        fix = "INT4 is for b alone, with an a in bfloat16, float16 or scaled FP8"
    if "int8_group" in (format_a.name, format_b.name):
        fix = "int8_group is for b alone, with an a in bfloat16 or float16"
    for name, bare, other in (("a", format_a, format_b), ("b", format_b, format_a)):
        weight_only = (
            name == "b" and other.name in ("bf16", "fp16") and bare.name in ("fp8", "int8")
        )
        lacks_scale = other.takes_fp8 and name == "a" and bare.name == "fp8"
        if weight_only or lacks_scale or other.family == f"scaled {bare.name}":
            fix = f"scale_{name} is missing; pass scale_{name}=1.0 if {name} really has none"
    if a.data.dtype in FLOATS and b.data.dtype in FLOATS:
        fix = f"Convert one of them, as in b.to({a.data.dtype})"
    raise TypeError(
        f"a is {format_a.name} and b is {format_b.name}, which is no legal pair. {fix}."
    )
