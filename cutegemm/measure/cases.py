"""Random operands in the formats that a command line names."""

import torch
from torch import Tensor

from cutegemm.formats.names import find_format
from cutegemm.formats.quantized import Quantized
from cutegemm.ops.arguments import check
from cutegemm.ops.quantize import quantize

Matrix = Tensor | Quantized


def format_pair(name: str) -> tuple[str, str]:
    """`bf16:nvfp4` names both operands; `fp8_block` is DeepSeek's groups by blocks."""
    a, colon, b = name.partition(":")
    return (a, b) if colon else ("fp8_group" if name == "fp8_block" else name, name)


def parse_formats(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",") if name.strip()))
    if not names:
        raise ValueError(f"{text!r} names no format. Write them as in bf16,fp8_block,bf16:nvfp4.")
    for name in names:
        try:
            check(*example(name, 128, 128, 128, "meta"))
        except TypeError as error:
            raise ValueError(f"{name}: {error}") from None
    return names


def example(name: str, m: int, n: int, k: int, device: str) -> tuple[Matrix, Matrix]:
    """`a` and `weight.T`, from random normal data: a GPU runs faster on zeros."""
    format_a, format_b = format_pair(name)
    return _random(format_a, m, k, device), _random(format_b, n, k, device).T


def values(x: Matrix) -> Tensor:
    return x.dequantize() if isinstance(x, Quantized) else x.float()


def _random(name: str, rows: int, k: int, device: str) -> Matrix:
    x = torch.randn(rows, k, device=device)
    quantized = quantize(32 * x if name == "int8" else x, name)
    return quantized if find_format(name).scales else quantized.data
