"""`grouped_mm`, with its op and its gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_float, check_tensor, one_device
from cutegemm.core.gemm import Experts, GemmArgs, GroupedOuterArgs, Stage
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Quantized, as_operand, as_quantized
from cutegemm.ops.declaration import Context, Gradients, Op, Paths
from cutegemm.ops.gemm import arguments, gradients
from cutegemm.ops.gemm.arguments import Checked, Product, check
from cutegemm.ops.gemm.calls import Result, gemm_launch, quantized_allocator
from cutegemm.ops.gemm.operands import ScaleLayout
from cutegemm.ops.gemm.product import cast_operands, fake_result, output_stages, unpack_result
from cutegemm.ops.gemm.simplify import simplify
from cutegemm.stages import Bias, QuantizeInput


@record
class GroupedProduct(NamedTuple):
    """A `Product` in which each group of the rows of `a` has its own matrix of `b`."""

    a: Operand  # [T, K]
    b: Operand  # [E, K, N]
    offsets: Tensor  # as in `GemmArgs`
    before: tuple[QuantizeInput, ...] = ()
    after: tuple[Stage, ...] = ()
    scale_layout: ScaleLayout = None
    out_dtype: torch.dtype | None = None
    kernel: KernelOption = None
    # Only `moe`'s products have these. See `Experts` and `GemmArgs`.
    tokens: Tensor | None = None
    top_k: int = 0
    id_dtype: str | None = None
    out: None = None

    @property
    def bias(self) -> Tensor | None:
        return self.after[0].bias if self.after and isinstance(self.after[0], Bias) else None


@record
class GroupedOuter(NamedTuple):
    """`left.T @ right` over each group's rows, which is zero for a group that has none."""

    left: Tensor
    right: Tensor
    offsets: Tensor


def grouped_mm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    offsets: Tensor,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | None = None,
    *,
    scale_layout: ScaleLayout = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Multiplies each group of rows of `a` by its own expert of `b`, in one launch.

    Args:
        a: `[T, K]`, a tensor or a `Quantized`.
        b: `[E, K, N]`. Quantised experts are `quantize(weights, format).mT`, from `[E, N, K]`.
        offsets: `[E]` in INT32, on the device: the row that each group ends before.
        scale_a: the scale of a raw `a`, as in `mm`.
        scale_b: the scale of a raw `b`. It is 3-D: E, then its shape in `mm`.
        scale_layout: as in `mm`.
        bias: `[E, N]`.
        activation: as in `mm`.
        out_dtype: as in `mm`.
        out_format: as in `mm`.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        `[T, N]`, or `[T, N / 2]` after a gate. The rows past the last group are zero.

    Example:
        >>> x, experts = torch.randn(10, 64), torch.randn(3, 32, 64)
        >>> offsets = torch.tensor([4, 4, 10], dtype=torch.int32)
        >>> cutegemm.grouped_mm(x, experts.mT, offsets).shape
        torch.Size([10, 32])
    """
    product = GroupedProduct(
        as_operand(a, scale_a, "a"),
        as_operand(b, scale_b, "b"),
        offsets,
        after=output_stages(bias, activation, None, out_format),
        scale_layout=scale_layout,
        out_dtype=out_dtype,
        kernel=kernel,
    )
    result = GROUPED_PRODUCT.run(product)
    return cast(Tensor, as_quantized(result) if isinstance(result, Operand) else result)


def _check(product: GroupedProduct) -> None:
    a, b, offsets, bias = product.a, product.b, product.offsets, product.bias
    for name, x, dims in (("a", a, "T, K"), ("b", b, "E, K, N")):
        if not isinstance(x.data, Tensor):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(x.data).__name__}.")
        if x.data.dim() != len(dims.split()):
            raise ValueError(f"{name} has shape {list(x.shown_shape)}, but must be [{dims}].")
    experts, scale_b = b.shape[0], None if b.is_quantized else b.scale
    check_tensor("offsets", offsets, "E", (torch.int32,))
    if offsets.shape[0] != experts or experts == 0:
        raise ValueError(
            f"offsets has {offsets.shape[0]} entries, and b has {experts} experts. Give the end "
            "row of each of one or more groups, with no leading 0."
        )
    is_stack = isinstance(scale_b, Tensor) and scale_b.dim() == 3 and scale_b.shape[0] == experts
    if scale_b is not None and not is_stack:
        given = list(scale_b.shape) if isinstance(scale_b, Tensor) else type(scale_b).__name__
        raise ValueError(
            f"scale_b is {given}, but must be 3-D: E={experts}, then its shape in mm. That is "
            "[E, 1, 1] for a scale for each expert, and [E, 1, N] for a scale for each channel."
        )
    if bias is not None:
        check_float("bias", bias, {"E": experts, "N": b.shown_shape[2]})
    one_device(a=a.data, offsets=offsets)
    arguments.check_types(Product(a, b, (), product.after, out_dtype=product.out_dtype))


def check_grouped(product: GroupedProduct) -> Checked:
    """The first expert is checked as `mm` checks it. Each other one is a stride further on."""
    b, bias, after = product.b.typed(), product.bias, product.after
    if b.is_quantized:
        b.check()
        b = _stacked(b if product.before else b._replace(input_amax=None))
    stacks = {k: x for k, x in b.tensors().items() if k in ("data", "scale", "zero_point")}
    global_stride = 0
    if b.has_global_rows:
        stacks["global_scale"] = by_row = cast(Tensor, b.global_scale)
        global_stride = by_row.stride(0)
    first = Product(
        product.a,
        b.with_tensors({name: x[0] for name, x in stacks.items()}),
        product.before,
        after if bias is None else (Bias(bias[0]), *after[1:]),
        scale_layout=product.scale_layout,
        out_dtype=product.out_dtype,
    )
    checked, scales = check(first, may_swizzle=False), stacks.get("scale")
    problem, weight = checked.problem, checked.problem.b
    data, scale, bias_stride = (0 if x is None else x.stride(0) for x in (b.data, scales, bias))
    if weight.scale and scales is not None and scale * scales.itemsize % 4:
        weight = replace(weight, scale=replace(weight.scale, aligned=False))
    strides = data, scale, bias_stride
    experts = Experts(len(b.data), strides, product.top_k, product.id_dtype, global_stride)
    problem = replace(problem, b=weight, experts=experts)
    if product.top_k > 1:
        rows, columns = problem.m * product.top_k, problem.out_shape[1]
        problem = replace(problem, m=rows, out_strides=(columns, 1))
    return checked._replace(problem=problem, shape=problem.out_shape)


def prepare_grouped(product: GroupedProduct) -> Callable[[GroupedProduct], Result]:
    checked, scale = check_grouped(product), product.b.scale
    launch = gemm_launch(checked, product.kernel, product.scale_layout)
    restacks = product.b.is_quantized and isinstance(scale, Tensor) and scale.dim() < 3
    allocate: Callable[[], Result] = allocator(checked.shape, checked.dtype, checked.device)
    if format := checked.problem.out_format:
        allocate = quantized_allocator(checked.shape, format, checked.device)

    def call(product: GroupedProduct) -> Result:
        result, b = allocate(), _stacked(product.b.typed()) if restacks else product.b
        out, scale = (result.data, result.scale) if isinstance(result, Operand) else (result, None)
        routing = product.offsets.contiguous(), product.tokens
        launch(GemmArgs(out, product.a, b, product.after, cast(Tensor, scale), None, *routing))
        return result

    return call


def _stacked(parts: Operand) -> Operand:
    """The same experts, along the first dimension of their scale."""
    scale, count = parts.scale, len(parts.data)
    if not isinstance(scale, Tensor) or scale.dim() == 3:
        return parts
    if parts.swizzled and parts.shape[1] % 128:
        # The experts' scales share swizzled blocks, so they have no common stride.
        return parts._replace(scale=parts.linear_scale(), swizzled=False)
    return parts._replace(scale=scale.view(count, -1) if parts.swizzled else scale.expand(count))


def _fake(product: GroupedProduct) -> Result:
    after = product.after if product.bias is None else product.after[1:]
    like = Product(product.a, product.b, after=after, out_dtype=product.out_dtype)
    return fake_result(like, (product.a.shown_shape[0], product.b.shown_shape[2]))


def _save(ctx: Context, product: GroupedProduct, result: Result, needed: Paths) -> None:
    gradients.save_operands(ctx, cast(Product, product), needed, product.offsets)


def _backward(ctx: Context, gradient: Tensor, needed: Paths) -> Gradients:
    a, b, dy, (offsets,) = gradients.saved_operands(ctx, gradient, needed, "grouped_mm")

    def outer(left: Tensor, right: Tensor) -> Tensor:
        return GROUPED_OUTER.run(GroupedOuter(left, right, offsets))

    found: Gradients = {}
    if b is not None:
        product = GroupedProduct(Operand(RAW, dy), Operand(RAW, b.mT), offsets)
        found["a.data"] = cast(Tensor, GROUPED_PRODUCT.without_autocast(product))
    if a is not None:
        db = outer(dy, a).mT if ctx.b_is_k_major else outer(a, dy)
        found["b.data"] = gradients.as_stored(ctx, db)
    if "after.0.bias" in needed:
        found["after.0.bias"] = outer(dy.new_ones((dy.shape[0], 1)), dy)[:, 0]
    return found


def _fake_outer(inputs: GroupedOuter) -> Tensor:
    left, right, offsets = inputs
    return left.new_empty((offsets.shape[0], left.shape[1], right.shape[1]))


def _prepare_outer(like: GroupedOuter) -> Callable[[GroupedOuter], Tensor]:
    if not (like.left.numel() and like.right.numel()):
        return lambda inputs: _fake_outer(inputs).zero_()
    launch = lazy_launch()

    def call(inputs: GroupedOuter) -> Tensor:
        out, (left, right, offsets) = _fake_outer(inputs), inputs
        launch(GroupedOuterArgs(out, left, right, offsets.contiguous()))
        return out

    return call


GROUPED_PRODUCT: Op[GroupedProduct, Result] = Op(
    "grouped_mm",
    GroupedProduct,
    prepare_grouped,
    _fake,
    check=_check,
    autocast=cast(Callable, cast_operands),
    simplify=cast(Callable, simplify),
    save=_save,
    backward=_backward,
    unpack=cast(Callable, unpack_result),
)
GROUPED_OUTER = Op("grouped_outer", GroupedOuter, _prepare_outer, _fake_outer)
