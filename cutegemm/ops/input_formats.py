"""Which format a weight's activations take on a GPU, and the form of the weight that suits it."""

from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.formats.descriptors import FORMATS, Format, find_format, fnuz_safe
from cutegemm.formats.layouts import swizzle
from cutegemm.formats.numeric import E4M3, as_bytes, without_minus_zero
from cutegemm.formats.quantized import WEIGHT_ONLY, Matrix, Quantized


def input_format(weight: Matrix, name: str | None, gpu: Gpu) -> tuple[Format | None, bool]:
    """What an `activation_format` stands for on this GPU, and whether its scales are swizzled."""
    if name is None or not isinstance(weight, Quantized):
        return None, False
    stored = weight.parts.format
    if (name := auto_format(stored, gpu) if name == "auto" else name) is None:
        return None, False
    format = format_beside(stored, name)
    # tcgen05 always gains from swizzled scales, and sm120 where the weight's are too.
    gains = weight.parts.swizzled or gpu.capability < 120
    return as_read_by(format, gpu), format.microscaled and gpu.capability >= 100 and gains


def as_read_by(format: Format, gpu: Gpu) -> Format:
    """The format of activations that only a GEMM will read.

    On gfx942 they are written as fnuz, NaN included. Any NaN also reaches its row's scale.
    """
    is_by_row = format.family == "scaled fp8" and format.rows == 1
    return fnuz_safe(format) if is_by_row and gpu.arch == "gfx942" else format


def prepare_weight(weight: Quantized, activations: str | None, gpu: Gpu) -> Quantized:
    """The same values in the form that this GPU reads fastest. Every other GPU can read it too."""
    parts, name = weight.parts, activation_format(weight, activations)
    if gpu.vendor == "cpu" or (format := input_format(weight, name, gpu)[0]) is None:
        return weight
    if gpu.arch == "gfx942" and parts.format.family == "scaled fp8":
        codes = as_bytes(parts.data)
        if parts.format.fnuz_safe or parts.data.dtype != E4M3 or _has_nan(codes):
            return weight
        parts = parts._replace(format=fnuz_safe(parts.format), data=without_minus_zero(parts.data))
    elif format.microscaled and gpu.capability >= 100 and not parts.swizzled:
        if len(parts.shape) != 2 or parts.shape[0] % 128 or parts.shape[1] % (4 * format.group):
            return weight
        parts = parts._replace(scale=swizzle(parts.linear_scale()), swizzled=True)
    else:
        return weight
    return Quantized.wrap(parts, weight.transposed, weight.inputs)


def _has_nan(codes: Tensor) -> bool:
    return not codes.is_meta and bool(((codes & 0x7F) == 0x7F).any())


def auto_format(stored: Format, gpu: Gpu) -> str | None:
    has_mma = gpu.has_scaled_mma if stored.microscaled else gpu.has_fp8 or gpu.arch == "gfx942"
    return stored.auto_activations if has_mma else None


def format_beside(stored: Format, name: str) -> Format:
    """Activations in groups take the weight's group size, if they can."""
    return find_format(name, stored.group if stored.group in FORMATS[name].group_sizes else None)


def activation_format(weight: Matrix, activations: str | None) -> str | None:
    """`activations`, once it is known to pair with the weight; or None if it changes nothing."""
    stored = weight.parts.format if isinstance(weight, Quantized) else None
    if activations == "auto":  # INT8 and 4 bits cost accuracy, so they must be named or declared
        if isinstance(weight, Quantized) and weight.inputs is not None:
            return None if weight.inputs.format == WEIGHT_ONLY else weight.inputs.format
        return "auto" if stored is not None and stored.auto_activations else None
    if activations is None:
        return None
    format = find_format(activations)
    if stored is None or not (format.scale_dtypes and stored.pairs_with(format)):
        given = "not quantised" if stored is None else stored.name
        fix = 'Pass "fp8_row"' if stored and stored.takes_fp8 else "Quantise both to one kind"
        raise ValueError(
            f"activations={activations!r} does not pair with a weight that is {given}. "
            f"{fix}, or pass activations=None."
        )
    return activations
