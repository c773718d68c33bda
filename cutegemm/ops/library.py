"""What the calls share for `torch.library`, which they use when traced or differentiated.

An op's schema is flat, and released schemas are fixed. This module turns operands into flat
arguments and back, for ops and for prepared calls. It also lets fake and gradient functions see an
op's arguments by name.
"""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.compiler import is_compiling

from cutegemm.core.compat import OPERAND_TYPES, OperandType
from cutegemm.core.kernel import T
from cutegemm.core.torch_private import forward_ad_level, pytree, untraced
from cutegemm.formats.descriptors import FORMATS, Format
from cutegemm.formats.numeric import FLOATS, with_dtype
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops.checks import has_tangent, needs_gradient, one_device, refuse_second_scale

Arguments: TypeAlias = SimpleNamespace  # an op's arguments, as attributes
Context: TypeAlias = SimpleNamespace  # autograd's `ctx`, which also takes any attribute
Gradients: TypeAlias = dict[str, Tensor | list[Tensor] | None]  # by the argument's name
# The fields of an `OperandType`, or None for a raw tensor. A plain tuple is quicker to make.
OperandKind: TypeAlias = (
    tuple[torch.dtype | None, torch.dtype | None, Format | None, bool, bool] | None
)
Result = TypeVar("Result")
Output: TypeAlias = torch.dtype | str  # a product's `out_dtype`, or else its `out_format`
ADDENDS = "bias", "residual"


def define_op(
    name: str, function: Callable[..., Result], fake: Callable[[Arguments], object],
    save: Callable[[Context, Arguments, set[str]], None] | None = None,
    backward: Callable[[Context, Tensor, set[str]], Gradients] | None = None,
    mutates: tuple[str, ...] = (), linear_in: tuple[str, ...] = (),
) -> Callable[..., Result]:  # fmt: skip
    """Registers `torch.ops.cutegemm.<name>`. It costs 60 µs, so plain eager calls do without it.

    `save` and `backward` are given the names of the arguments that need a gradient. `save` also
    finds the op's result in `arguments.output`. Inductor passes an argument that has a default by
    keyword, so none of those may be called `kernel`, as one of its own parameters is.

    Forward-mode gradients are computed for the factors of a product, which `linear_in` names, and
    for its bias and residual. torch would silently drop any other tangent, so those are refused.
    """
    parameters = inspect.signature(function).parameters
    names = list(parameters)
    defaults = {key: x.default for key, x in parameters.items() if x.default is not x.empty}
    op = torch.library.custom_op(f"cutegemm::{name}", untraced(function), mutates_args=mutates)

    def named(values: Sequence[object]) -> dict[str, object]:
        return dict(zip(names, values, strict=False))

    @op.register_fake
    def checked_fake(*values: object) -> object:
        # One meta tensor among real ones brings a call here, and nothing would fill its result.
        one_device(**{key: x for key, x in named(values).items() if isinstance(x, Tensor)})
        return fake(Arguments(**defaults | named(values)))

    def needed(ctx: Context) -> set[str]:
        return {name for name, needs in named(ctx.needs_input_grad).items() if needs}

    def setup_context(ctx: Context, inputs: Sequence[object], output: object) -> None:
        if save:
            save(ctx, Arguments(**defaults | named(inputs), output=output), needed(ctx))

    def differentiate(ctx: Context, dy: Tensor, *_: Tensor) -> tuple[object, ...]:
        found = backward(ctx, dy, needed(ctx)) if backward else {}
        return tuple(found.get(name) for name in names[: len(ctx.needs_input_grad)])

    if backward:
        op.register_autograd(differentiate, setup_context=setup_context)
    overload = getattr(torch.ops.cutegemm, name).default

    def call(*values: object) -> Result:
        if is_compiling() or forward_ad_level() < 0 or not has_tangent(*pytree.tree_leaves(values)):
            return overload(*values)
        return cast(Result, _with_tangent(overload, name, named(values), linear_in))

    return call


def define_product(
    name: str, function: Callable[..., Tensor], fake: Callable[[Arguments], Tensor],
    save: Callable[[Context, Arguments, set[str]], None],
    backward: Callable[[Context, Tensor, set[str]], Gradients], linear_in: tuple[str, ...] = (),
) -> Callable[..., Tensor]:  # fmt: skip
    """Registers a product's op, and returns a function that takes an `Output` as `out_dtype`.

    A schema has one type of result, so an `out_format` goes to a second op, `<name>_quantized`.
    """
    signature = inspect.signature(function)
    position = list(signature.parameters).index("out_dtype")

    def quantized(*values: object) -> list[Tensor]:
        return flat_parts(cast(Quantized, function(*values)).parts)

    def fake_quantized(op: Arguments) -> list[Tensor]:
        like = fake(Arguments(**vars(op) | {"out_dtype": torch.float32}))
        return flat_parts(Scaled.empty_like(like, FORMATS[op.out_dtype]))

    parameters = list(signature.parameters.values())
    parameters[position] = parameters[position].replace(annotation=str)
    vars(quantized)["__signature__"] = inspect.Signature(parameters, return_annotation=list[Tensor])
    usual_op = define_op(name, function, fake, save, backward, linear_in=linear_in)
    quantized_op = define_op(f"{name}_quantized", quantized, fake_quantized)

    def call(*values: object) -> Tensor:
        if not isinstance(format := values[position], str):
            return usual_op(*values)
        if needs_gradient(*values):
            raise ValueError(
                "out_format cannot be used with gradients. Use torch.no_grad(), or leave it out."
            )
        return cast(Tensor, from_flat(quantized_op(*values), FORMATS[format]))

    return call


def addend_gradients(ctx: Context, dy: Tensor, needed: set[str]) -> Gradients:
    found: Gradients = {"residual": dy if "residual" in needed else None}
    if "bias" in needed:
        found["bias"] = dy.flatten(0, -2).sum(0, dtype=torch.float32).view(ctx.bias_shape)
    return found


def split_output(output: Output) -> tuple[torch.dtype | None, str | None]:
    return (None, output) if isinstance(output, str) else (output, None)


def flat_parts(parts: Scaled) -> list[Tensor]:
    """A quantised result as an op returns it: its data, then any scale and `Scaled.aux`."""
    return [traceable(x) for x in parts.tensors().values()]


def from_flat(parts: Sequence[Tensor], format: Format, swizzled: bool = False) -> Quantized:
    data, *scales = parts
    scale = scales[0].view(format.scale_dtypes[0]) if scales else None
    aux = scales[1] if len(scales) > 1 else None
    return Quantized.wrap(Scaled.of(format, data.view(format.dtypes[0]), scale, aux, swizzled))


def _with_tangent(
    op: Callable[..., Tensor], name: str, values: dict[str, object], linear_in: tuple[str, ...]
) -> Tensor:
    duals = [key for key, x in values.items() if has_tangent(*pytree.tree_leaves(x))]
    if refused := [key for key in duals if not linear_in or key not in linear_in + ADDENDS]:
        raise NotImplementedError(
            f"cutegemm's {name} has no forward-mode gradient for {refused[0]}. Detach it."
        )
    pairs = {key: unpack_dual(cast(Tensor, values[key])) for key in duals}
    values |= {key: pair.primal for key, pair in pairs.items()}
    result = op(*values.values())
    tangent = torch.zeros_like(result, dtype=torch.float32)
    for key, (_, part) in pairs.items():
        if key not in ADDENDS:  # a calibrated scale says nothing about the size of a tangent
            changes = dict.fromkeys((*ADDENDS, "amax")) | {key: part, "out_dtype": torch.float32}
            part = op(*(changes.get(each, x) for each, x in values.items()))
        tangent = tangent + part
    return make_dual(result, tangent.to(result.dtype))


class FlatOperand(NamedTuple):
    """An operand as an op takes it. `label` names its entry in `OPERAND_TYPES`.

    Narrow floats are passed as bytes, because torch's tracing tools lack kernels for them. Any
    other part may come as integers too, which is how a layer holds it. Released schemas call `aux`
    the global scale, but it may be the zero point: see `Scaled.aux`.
    """

    data: Tensor
    scale: Tensor | None
    aux: Tensor | None
    label: str

    @property
    def is_plain(self) -> bool:
        """Whether it is a float tensor, which can have a gradient."""
        return self.label in PLAIN_LABELS

    @property
    def kind(self) -> OperandKind:
        """It is None for an unknown label, and then the op's checks name the fault."""
        return OPERAND_TYPES.get(self.label)

    def restore(self) -> tuple[Matrix, Tensor | None]:
        return restore_operand(self.kind, self.data, self.scale, self.aux)


def split_operand(
    x: Matrix, scale: RawScale = None, name: str = "a"
) -> tuple[OperandKind, Tensor, RawScale, Tensor | None]:
    """An operand as a prepared call takes it: its kind, data, scale and `Scaled.aux`."""
    if not isinstance(x, Quantized):
        return None, x, scale, None
    if scale is not None:
        refuse_second_scale(name)
    format, data, scale, aux, swizzled, zero_point, order = x.parts
    if order is not None:
        _refuse_order(name)
    kind = None, None, format, swizzled, x.transposed
    return kind, data, scale, aux if zero_point is None else zero_point


def _refuse_order(name: str) -> NoReturn:
    raise ValueError(f"{name} has activation ordering, so it must be the weight. Pass its .T as b.")


def restore_operand(
    kind: OperandKind, data: Tensor, scale: T, aux: Tensor | None
) -> tuple[Matrix, T | None]:
    """The operand as `mm` takes it, and its scale if that is a raw one."""
    if kind is None:
        return data, scale
    dtype, scale_dtype, format, swizzled, transposed = kind
    data, scale = from_bits(data, dtype), from_bits(scale, scale_dtype)
    if format is None:
        return data, scale
    aux = from_bits(aux, dtype and (torch.uint8 if format.has_zero_point else torch.float32))
    parts = Scaled.of(format, data, cast(RawScale, scale), aux, swizzled)
    return Quantized.wrap(parts, transposed), None


PLAIN_LABELS = tuple(OperandType(dtype).label for dtype in FLOATS)


def flatten_operand(x: Matrix, scale: RawScale = None) -> FlatOperand:
    if isinstance(x, Quantized):
        if scale is not None:
            raise ValueError("An operand is a Quantized, which has its scale. Leave out the other.")
        if x.parts.order is not None:
            _refuse_order("An operand")
        (format, data, scale, _, swizzled, *_), aux = x.parts, x.parts.aux
        kind = OperandType(data.dtype, None, format, swizzled, x.transposed)
    elif isinstance(x, Tensor):
        data, aux, kind = x, None, OperandType(x.dtype)
    else:
        raise TypeError(f"An operand must be a tensor or a Quantized, not {type(x).__name__}.")
    if isinstance(scale, int | float):
        scale = data.new_full((), scale, dtype=torch.float32)
    if scale is None:
        return FlatOperand(traceable(data), None, aux, kind.label)
    label = OperandType(data.dtype, scale.dtype, kind.format, kind.swizzled, kind.transposed).label
    return FlatOperand(traceable(data), traceable(scale), aux, label)


def data_of(x: Matrix) -> Tensor:
    return x.parts.data if isinstance(x, Quantized) else x


def tensors_of(x: object) -> tuple[object, ...]:
    """Whatever in an operand could need a gradient."""
    return (x.parts.data, x.parts.scale, x.parts.aux) if isinstance(x, Quantized) else (x,)


def traceable(x: Tensor) -> Tensor:
    """Views a narrow float as bytes, unless that would silently drop a gradient."""
    is_narrow = x.is_floating_point() and x.dtype.itemsize == 1
    return x.view(torch.uint8) if is_narrow and not x.requires_grad else x


def from_bits(x: T, dtype: torch.dtype | None) -> T:
    """Views integers as the dtype that they store. Any other tensor is left for the checks."""
    is_bits = isinstance(x, Tensor) and not x.is_floating_point()
    return with_dtype(x, dtype) if is_bits and dtype and x.itemsize == dtype.itemsize else x  # type: ignore[attr-defined]


def autocast(x: T) -> T:
    """Under autocast, converts a float tensor to its dtype, as torch's own products do."""
    if not isinstance(x, Tensor) or x.is_meta or x.dtype not in FLOATS:
        return x
    is_on = torch.is_autocast_enabled(x.device.type)
    return cast(T, x.to(torch.get_autocast_dtype(x.device.type))) if is_on else x
