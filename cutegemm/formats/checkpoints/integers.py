"""Weights of 4 or 8 bits, as GPTQ, AWQ and compressed-tensors pack them.

All three put several codes in an INT32, with the first in its lowest bits.
"""

from math import gcd

import torch
from torch import Tensor

from cutegemm.formats.checkpoints.layer import Layer
from cutegemm.formats.descriptors import FORMATS, WHOLE_ROW, Int4, Int8
from cutegemm.formats.numeric import FLOATS, ceil_div, dtype_name, pack_nibbles, unpack_nibbles
from cutegemm.formats.quantized import Quantized

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight columns
WIDTHS = "Only 4 bits are read, and 8 bits from GPTQ and compressed-tensors"
MARLIN = "is packed for Marlin, which is not read. Use the checkpoint that it was made from"


def read_qweight(layer: Layer, scheme: dict) -> Quantized:
    """GPTQ packs along K and AWQ along N, so the shapes tell them apart."""
    if "qweight" not in layer.tensors:
        raise layer.error("B", MARLIN)
    shape, scales = layer.peek("qweight").shape, _scales(layer, "scales")
    if len(shape) == 2 and shape[1] == 2 * scales.shape[1] and "qzeros" not in layer.tensors:
        raise layer.error("qweight", MARLIN)
    # The first GEMV packing has N rows in all its tensors, and the second has 16-bit words.
    is_gemv = shape[:1] == scales.shape[:1] or layer.peek("qweight").dtype == torch.int16
    if is_gemv and "g_idx" not in layer.tensors:
        raise layer.error("qweight", "has AWQ's GEMV packing. Only its GEMM packing is read")
    words, zeros, n = _words(layer, "qweight"), _words(layer, "qzeros"), scales.shape[1]
    method = "gptq" if words.shape[1] == n else "awq"
    bits = 32 * zeros.shape[1] // max(n, 1)
    if len(zeros) != len(scales) or bits * n != 32 * zeros.shape[1] or not 2 <= bits <= 8:
        raise layer.error("qzeros", f"is {list(zeros.shape)} beside {list(scales.shape)} scales")
    if bits not in ((4, 8) if method == "gptq" else (4,)):
        raise layer.error("qweight", f"is {bits}-bit {method.upper()}. {WIDTHS}")
    if words.shape[1] not in (n, n // 8) or scheme.get("quant_method", method) != method:
        named = scheme.get("quant_method", "gptq or awq")
        raise layer.error("qweight", f"is {list(words.shape)}, which is not {named} for N={n}")
    if method == "awq":
        data = _awq_codes(words)
        zero_point = _awq_columns(_codes(zeros))
    else:
        data = _bytes(words.T)
        zero_point = _gptq_zero_points(zeros, scheme, bits)
    g_idx, size = layer.tensors.pop("g_idx", None), scheme.get("group_size")
    return _weight(layer, "scales", bits, data, scales.T, zero_point.T, g_idx, size)


def read_compressed(layer: Layer, arguments: dict) -> Quantized:
    """compressed-tensors' codes are signed. `arguments` is the `weights` of its config group."""
    read = _packed if "weight_packed" in layer.tensors else _unpacked
    data, bits = read(layer, arguments.get("num_bits"))
    n = len(data)
    if layer.peek("weight_scale").numel() == 1:
        layer.tensors["weight_scale"] = layer.take("weight_scale").view(1, 1).expand(n, 1)
    scales, zero_point = _scales(layer, "weight_scale"), None
    if "weight_zero_point" in layer.tensors or arguments.get("symmetric") is False:
        zeros = layer.take("weight_zero_point")
        if zeros.dtype == torch.int32 and zeros.shape == (ceil_div(n * bits, 32), scales.shape[1]):
            zero_point = _codes(zeros.T, bits).T[:n]
        elif zeros.dtype == torch.int8 and (zeros.shape == scales.shape or zeros.numel() == 1):
            zero_point = (zeros.view(torch.uint8) + 2 ** (bits - 1)).expand(scales.shape)
        else:
            given = f"is {dtype_name(zeros.dtype)} of {list(zeros.shape)}"
            raise layer.error("weight_zero_point", f"{given}, beside {list(scales.shape)} scales")
    g_idx = layer.tensors.pop("weight_g_idx", None)
    g_idx = None if g_idx is None or (g_idx == -1).all() else g_idx  # it was never set
    size = arguments.get("group_size")
    weight = _weight(layer, "weight_scale", bits, data, scales, zero_point, g_idx, size)
    is_by_row = size in (None, WHOLE_ROW) and scales.shape[1] == 1 and weight.zero_point is None
    if bits == 8 and is_by_row:  # this format also takes INT8 activations
        return Quantized((weight.data ^ Int8.middle).view(torch.int8), weight.scale, "int8_row")
    return weight


def _packed(layer: Layer, declared: int | None) -> tuple[Tensor, int]:
    """In `pack-quantized`, each code is stored with half of its range added."""
    words, shape = _words(layer, "weight_packed"), layer.peek("weight_shape").tolist()
    if not (isinstance(shape, list) and len(shape) == 2 and shape[1] > 0 and shape[1] % 2 == 0):
        raise layer.error("weight_shape", f"is {shape}, but must be N and an even K")
    (n, k), bits = shape, declared or 4
    if bits in (4, 8) and words.shape[1] != ceil_div(k * bits, 32):  # groups may differ in this
        bits = round(32 * words.shape[1] / k)
    if bits not in (4, 8):
        raise layer.error("weight_packed", f"holds {bits}-bit integers. {WIDTHS}")
    if words.shape != (n, ceil_div(k * bits, 32)):
        raise layer.error("weight_packed", f"is {list(words.shape)}, which is not {shape} codes")
    return _bytes(words)[:, : k * bits // 8], bits


def _unpacked(layer: Layer, declared: int | None) -> tuple[Tensor, int]:
    """In `int-quantized`, each code has a byte of its own."""
    codes = layer.take("weight")
    if declared == 8 and codes.dim() == 2:
        return codes.view(torch.uint8) ^ Int8.middle, 8
    if codes.dim() != 2 or codes.shape[1] % 2 or ((codes < -8) | (codes > 7)).any():
        raise layer.error("weight", "is declared as 4-bit, but is no [N, even K] of -8 to 7")
    return pack_nibbles((codes + Int4.middle).view(torch.uint8)), 4


def to_words(codes: Tensor) -> Tensor:
    """Packs bytes into INT32s along the last dimension, with zeros as padding."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 4))
    return padded.contiguous().view(torch.int32)


def _weight(
    layer: Layer,
    name: str,
    bits: int,
    data: Tensor,
    scales: Tensor,
    zero_point: Tensor | None,
    g_idx: Tensor | None,
    declared: int | None,
) -> Quantized:
    """The tensors are `[N, ...]`, and `name` is that of the scales."""
    format = FORMATS[f"int{bits}_group"]
    k, groups, order = format.packing * data.shape[1], scales.shape[1], None
    if g_idx is not None and g_idx.shape != (k,):
        raise layer.error(name, f"is beside a g_idx of {list(g_idx.shape)}, but K is {k}")
    if g_idx is not None:
        size = int((g_idx == 0).sum())
    elif declared and declared > 0 and ceil_div(k, declared) == groups:
        size = min(declared, k)
    else:  # a layer may have a size of its own
        size = k // groups if groups and k % groups == 0 else 0
    if not size or ceil_div(k, size) != groups or len(scales) != len(data):
        given = f"has {groups} groups for each of {len(scales)} rows"
        raise layer.error(name, f"{given}, which does not fit a weight of {[len(data), k]}")
    if g_idx is not None:
        ordered, order = g_idx.long().sort(stable=True)
        if not ordered.equal(torch.arange(k, device=g_idx.device) // size):
            raise layer.error(name, "is beside a g_idx whose groups differ in size")
        order = None if ordered.equal(g_idx.long()) else order.int()
    if order is not None:  # rows of the transpose are quicker to gather
        codes = unpack_nibbles(data) if bits == 4 else data
        codes = codes.T.contiguous().index_select(0, order).T
        data = pack_nibbles(codes) if bits == 4 else codes
    if zero_point is not None and (zero_point == format.middle).all():
        zero_point = None
    group = gcd(size, 128) if groups > 1 else WHOLE_ROW
    if 0 < group < 32:
        raise layer.error(name, f"has groups of {size}, but only multiples of 32 are read")

    def by_group(x: Tensor) -> Tensor:
        """A larger group is several of ours, with one scale."""
        repeated = (
            x.repeat_interleave(size // group, 1)[:, : ceil_div(k, group)] if group > 0 else x
        )
        return repeated.contiguous()

    zero_point = None if zero_point is None else by_group(zero_point)
    try:
        return Quantized(
            data.contiguous(),
            by_group(scales),
            format.name,
            group_size=group,
            zero_point=zero_point,
            order=order,
        )
    except ValueError as error:
        raise layer.error(name, f"cannot be read: {error}") from None


def _gptq_zero_points(words: Tensor, scheme: dict, bits: int) -> Tensor:
    """The first format stores one less than each zero point."""
    if (scheme.get("checkpoint_format") or scheme.get("format")) == "gptq_v2":
        return _codes(words, bits)
    if "gptqmodel" in str((scheme.get("meta") or {}).get("quantizer")):
        ones = 0xFFFFFFFF // (2**bits - 1)
        return _codes(words + ones, bits)  # it subtracts from whole words, so a 0 borrows
    return (_codes(words, bits) + 1) & (2**bits - 1)


def _awq_codes(words: Tensor) -> Tensor:
    """From `[K, N / 8]` words to `[N, K / 2]` bytes. Rows are paired before they are transposed."""
    even, odd = _codes(words[0::2]), _codes(words[1::2])
    rows = (even | odd << 4).T.contiguous()
    return rows.unflatten(0, (-1, 8))[:, AWQ_NIBBLES].flatten(0, 1)


def _awq_columns(codes: Tensor) -> Tensor:
    return codes.unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1)


def _codes(words: Tensor, bits: int = 4) -> Tensor:
    return unpack_nibbles(_bytes(words)) if bits == 4 else _bytes(words)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)


def _words(layer: Layer, name: str) -> Tensor:
    x = layer.take(name)
    if x.dtype != torch.int32 or x.dim() != 2 or not x.numel():
        given = f"is {dtype_name(x.dtype)} of {list(x.shape)}"
        raise layer.error(name, f"{given}, but packed codes must be a matrix of int32")
    return x


def _scales(layer: Layer, name: str) -> Tensor:
    x = layer.take(name)
    if x.dtype not in FLOATS or x.dim() != 2:
        given = f"is {dtype_name(x.dtype)} of {list(x.shape)}"
        raise layer.error(
            name, f"{given}, but integer groups have a matrix of FP16, BF16 or FP32 scales"
        )
    return x
