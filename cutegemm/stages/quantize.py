"""The stages that quantise a product's input and its result."""

from dataclasses import replace
from typing import NamedTuple, cast

from torch import Tensor

from cutegemm.core.checks import check_option
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.records import record
from cutegemm.formats.descriptors import FORMATS, Format, find_format, fnuz_safe, with_e8m0_scales
from cutegemm.formats.numeric import E8M0
from cutegemm.formats.operand import WEIGHT_ONLY, Operand

OUT_FORMATS = "fp8_group", "mxfp8"


@record
class QuantizeInput(NamedTuple):
    """Quantises `a` to suit the weight. Its rounding counts as the identity in a gradient."""

    activations: str | None  # as in `cutegemm.linear`

    def name_for(self, weight: Operand) -> str | None:
        """The format once it is known to pair; "auto" if the GPU decides; or None for no change."""
        stored, activations = weight.format, self.activations
        if activations == "auto":  # INT8 and 4 bits cost accuracy, so they are named or declared
            if weight.input_format is not None:
                return None if weight.input_format == WEIGHT_ONLY else weight.input_format
            return "auto" if stored.auto_activations else None
        if activations is None:
            return None
        format = find_format(activations)
        if not (format.scale_dtypes and stored.pairs_with(format)):
            given = stored.name if weight.is_quantized else "not quantised"
            fix = 'Pass "fp8_row"' if stored.takes_fp8 else "Quantise both to one kind"
            fix = 'Use "int8_row" for both' if stored.name == "int8_group" else fix
            raise ValueError(
                f"activations={activations!r} does not pair with a weight that is {given}. "
                f"{fix}, or pass activations=None."
            )
        return activations

    def format_for(self, weight: Operand, gpu: Gpu) -> Format | None:
        """What `a` becomes on this GPU."""
        stored, name = weight.format, self.name_for(weight)
        if (name := auto_format(stored, gpu) if name == "auto" else name) is None:
            return None
        format = format_beside(stored, name)
        # Blackwell's MMA applies the scales itself, if both operands have them in E8M0.
        if weight.scale_dtype == E8M0 and stored.family == format.family and gpu.capability >= 100:
            return with_e8m0_scales(format) if format.rows == 1 else format
        # On gfx942 they are written as fnuz, NaN included. Any NaN also reaches its row's scale.
        is_by_row = format.family == "scaled fp8" and format.rows == 1
        return fnuz_safe(format) if is_by_row and gpu.arch == "gfx942" else format

    def is_calibrated(self, weight: Operand) -> bool:
        """Whether the weight's `input_amax` stands in for the largest magnitude of `a`."""
        return weight.input_amax is not None and self.name_for(weight) == weight.input_format

    def is_bounded(self, weight: Operand) -> bool:
        """Whether it is instead an upper bound on the largest magnitude of each row."""
        return (
            self.is_calibrated(weight) and not FORMATS[str(weight.input_format)].needs_tensor_amax
        )


def bounded(x: Tensor, weight: Operand) -> tuple[Tensor, Operand]:
    """The input within the weight's bound, and the weight without that bound.

    Clamping the values has the same effect as limiting their scale, which saturates them.
    """
    bound = cast(Tensor, weight.typed().input_amax).amax()
    return x.clamp(-bound, bound), weight._replace(input_amax=None)


AUTO = (QuantizeInput("auto"),)  # the usual input stages, which need not be made for each call


def auto_format(stored: Format, gpu: Gpu) -> str | None:
    has_mma = gpu.has_scaled_mma if stored.microscaled else gpu.has_fp8 or gpu.arch == "gfx942"
    return stored.auto_activations if has_mma else None


def format_beside(stored: Format, name: str) -> Format:
    """Activations in groups take the weight's group size, if they can."""
    return find_format(name, stored.group if stored.group in FORMATS[name].group_sizes else None)


def swizzles_input(format: Format, weight: Operand, gpu: Gpu) -> bool:
    """tcgen05 always gains from swizzled scales, and sm120 where the weight's are too."""
    gains = weight.swizzled or gpu.capability < 120
    return format.microscaled and gpu.capability >= 100 and gains


@record
class QuantizeOutput(NamedTuple):
    """The last stage. The product's `out` and `out_scale` receive its data and its scales."""

    format: str

    def check(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        check_option("out_format", self.format, (None, *OUT_FORMATS))
        format = FORMATS[self.format]
        if format.microscaled and shape[-1] % format.group:
            raise ValueError(
                f"out_format={self.format!r} needs the result's {shape[-1]} columns to be a "
                f'multiple of {format.group}. Pad the weight, or use "fp8_group".'
            )
        return shape

    def reference(self, x: Tensor) -> Tensor:
        """The values are left as they are, for a quantiser to write."""
        return x

    def describe(self, problem: GemmProblem) -> GemmProblem:
        return replace(problem, out_format=self.format)

    @staticmethod
    def is_in(problem: GemmProblem) -> bool:
        return problem.out_format is not None

    @staticmethod
    def remove(problem: GemmProblem) -> GemmProblem:
        return problem.with_fp32_out()
