"""What the calls share for `torch.library`, which they use when traced or differentiated.

An op's schema is flat, and released schemas are fixed. This module turns operands into flat
arguments and back, and lets fake and gradient functions see an op's arguments by name.
"""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.library import CustomOpDef

from cutegemm.core.compat import OPERAND_TYPES, OperandType
from cutegemm.core.kernel import T
from cutegemm.core.torch_private import untraced
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import Scaled
from cutegemm.ops.operands import RawScale

Arguments: TypeAlias = SimpleNamespace  # an op's arguments, as attributes
Context: TypeAlias = SimpleNamespace  # autograd's `ctx`, which also takes any attribute
Gradients: TypeAlias = dict[str, Tensor | list[Tensor] | None]  # by the argument's name


def define_op(
    name: str, function: Callable[..., object], fake: Callable[[Arguments], object],
    save: Callable[[Context, Arguments, set[str]], None] | None = None,
    backward: Callable[[Context, Tensor, set[str]], Gradients] | None = None,
    mutates: tuple[str, ...] = (),
) -> CustomOpDef:  # fmt: skip
    """Registers `torch.ops.cutegemm.<name>`. It costs 60 µs, so eager calls use `function` itself.

    `save` and `backward` are given the names of the arguments that need a gradient. `save` also
    finds the op's result in `arguments.output`. Inductor passes an argument that has a default by
    keyword, so none of those may be called `kernel`, as one of its own parameters is.
    """
    names = list(inspect.signature(function).parameters)
    op = torch.library.custom_op(f"cutegemm::{name}", untraced(function), mutates_args=mutates)
    op.register_fake(lambda *values: fake(Arguments(**dict(zip(names, values, strict=False)))))
    if backward is None:
        return op

    def needed(ctx: Context) -> set[str]:
        return {name for name, needs in zip(names, ctx.needs_input_grad, strict=False) if needs}

    def setup_context(ctx: Context, inputs: Sequence[object], output: object) -> None:
        if save:
            save(
                ctx, Arguments(**dict(zip(names, inputs, strict=False)), output=output), needed(ctx)
            )

    def differentiate(ctx: Context, dy: Tensor, *_: Tensor) -> tuple[object, ...]:
        found = backward(ctx, dy, needed(ctx))
        return tuple(found.get(name) for name in names[: len(ctx.needs_input_grad)])

    op.register_autograd(differentiate, setup_context=setup_context)
    return op


class FlatOperand(NamedTuple):
    """An operand as an op takes it. `label` names its entry in `OPERAND_TYPES`.

    Narrow floats are passed as bytes, because torch's tracing tools lack kernels for them.
    """

    data: Tensor
    scale: Tensor | None
    global_scale: Tensor | None
    label: str

    @property
    def is_plain(self) -> bool:
        """Whether it is a float tensor, which can have a gradient."""
        return self.label in PLAIN_LABELS

    def restore(self) -> tuple[Matrix, Tensor | None]:
        """The operand as `mm` takes it, and its scale if that is a raw one."""
        if (kind := OPERAND_TYPES.get(self.label)) is None:  # the op's checks will name the fault
            return self.data, self.scale
        data = _as_dtype(self.data, kind.dtype)
        scale = None if self.scale is None else _as_dtype(self.scale, kind.scale_dtype)
        if kind.format is None:
            return data, scale
        parts = Scaled(kind.format, data, scale, self.global_scale, kind.swizzled)
        return Quantized.wrap(parts, kind.transposed), None


PLAIN_LABELS = tuple(OperandType(dtype).label for dtype in FLOATS)


def flatten_operand(x: Matrix, scale: RawScale = None) -> FlatOperand:
    if isinstance(x, Quantized):
        if scale is not None:
            raise ValueError("An operand is a Quantized, which has its scale. Leave out the other.")
        format, data, scale, global_scale, swizzled = x.parts
        kind = OperandType(data.dtype, None, format, swizzled, x.transposed)
    else:
        data, global_scale, kind = x, None, OperandType(x.dtype)
    if isinstance(scale, int | float):
        scale = data.new_full((), scale, dtype=torch.float32)
    if scale is None:
        return FlatOperand(traceable(data), None, global_scale, kind.label)
    label = OperandType(data.dtype, scale.dtype, kind.format, kind.swizzled, kind.transposed).label
    return FlatOperand(traceable(data), traceable(scale), global_scale, label)


def data_of(x: Matrix) -> Tensor:
    return x.parts.data if isinstance(x, Quantized) else x


def tensors_of(x: object) -> tuple[object, ...]:
    """Whatever in an operand could need a gradient."""
    return (x.parts.data, x.parts.scale, x.parts.global_scale) if isinstance(x, Quantized) else (x,)


def traceable(x: Tensor) -> Tensor:
    """Views a narrow float as bytes, unless that would silently drop a gradient."""
    is_narrow = x.is_floating_point() and x.dtype.itemsize == 1
    return x.view(torch.uint8) if is_narrow and not x.requires_grad else x


def _as_dtype(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.view(dtype) if dtype and x.dtype == torch.uint8 else x


def autocast(x: T) -> T:
    """Under autocast, converts a float tensor to its dtype, as torch's own products do."""
    if not isinstance(x, Tensor) or x.is_meta or x.dtype not in FLOATS:
        return x
    is_on = torch.is_autocast_enabled(x.device.type)
    return cast(T, x.to(torch.get_autocast_dtype(x.device.type))) if is_on else x
