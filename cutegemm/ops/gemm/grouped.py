"""The product whose groups lie along M, and the gradients of both grouped products."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_float, check_tensor, one_device
from cutegemm.core.gemm import Experts, GemmArgs, Stage
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator, reinterpret
from cutegemm.dispatch.choice import KernelOption
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Context, Gradients, Op, Paths
from cutegemm.ops.gemm import arguments, gradients, ragged
from cutegemm.ops.gemm.arguments import Checked, Product, check
from cutegemm.ops.gemm.calls import Result, gemm_launch, into_out, quantized_allocator
from cutegemm.ops.gemm.operands import ScaleLayout
from cutegemm.ops.gemm.product import cast_operands, fake_result, multiply, unpack_result
from cutegemm.ops.gemm.ragged import RaggedProduct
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
    out: Tensor | None = None
    accumulate: str = "fp32"
    masked: bool = False  # `a` is [E, M, K], and `offsets` has the valid rows of each matrix

    @property
    def bias(self) -> Tensor | None:
        return self.after[0].bias if self.after and isinstance(self.after[0], Bias) else None


def by_groups(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`a[group] @ b[e]` for each group, as a step of a gradient."""
    product = GroupedProduct(Operand(RAW, a), Operand(RAW, b), offsets)
    return cast(Tensor, GROUPED_PRODUCT.without_autocast(product))


def outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left[group].T @ right[group]` for each group, likewise."""
    product = RaggedProduct(Operand(RAW, left.mT), Operand(RAW, right), offsets)
    return RAGGED_PRODUCT.without_autocast(product)


def _check(product: GroupedProduct) -> None:
    a, b, offsets, bias = product.a, product.b, product.offsets, product.bias
    for name, x, dims in (("a", a, "E, M, K" if product.masked else "T, K"), ("b", b, "E, K, N")):
        if not isinstance(x.data, Tensor):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(x.data).__name__}.")
        if x.data.dim() != len(dims.split()):
            raise ValueError(f"{name} has shape {list(x.shown_shape)}, but must be [{dims}].")
    experts, scale_b = b.shape[0], None if b.is_quantized else b.scale
    check_tensor("counts" if product.masked else "offsets", offsets, "E", (torch.int32,))
    if product.masked and not a.shape[0] == offsets.shape[0] == experts:
        raise ValueError(
            f"a has {a.shape[0]} matrices, b has {experts}, and counts has {offsets.shape[0]} "
            "entries. Give each of them one for each expert."
        )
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
    arguments.check_types(Product(a, b, (), product.after, product.out, None, product.out_dtype))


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
        product.out,
        product.scale_layout,
        product.out_dtype,
        product.accumulate,
    )
    checked, scales = check(first, may_swizzle=False), stacks.get("scale")
    problem, weight = checked.problem, checked.problem.b
    data, scale, bias_stride = (0 if x is None else x.stride(0) for x in (b.data, scales, bias))
    if weight.scale and scales is not None and scale * scales.itemsize % 4:
        weight = replace(weight, scale=replace(weight.scale, aligned=False))
    strides = data, scale, bias_stride
    routing = product.top_k, product.id_dtype, global_stride, product.masked
    experts = Experts(len(b.data), strides, *routing)
    problem = replace(problem, b=weight, experts=experts)
    if product.top_k > 1:
        rows, columns = problem.m * product.top_k, problem.out_shape[1]
        problem = replace(problem, m=rows, out_strides=(columns, 1))
    shape = checked.shape if product.masked else problem.out_shape
    return checked._replace(problem=problem, shape=shape)


def prepare_grouped(product: GroupedProduct) -> Callable[[GroupedProduct], Result]:
    checked, scale = check_grouped(product), product.b.scale
    launch = gemm_launch(checked, product.kernel, product.scale_layout)
    restacks = product.b.is_quantized and isinstance(scale, Tensor) and scale.dim() < 3
    allocate: Callable[[], Result] = allocator(checked.shape, checked.dtype, checked.device)
    if format := checked.problem.out_format:
        allocate = quantized_allocator(checked.shape, format, checked.device)

    matrix = checked.problem.out_shape, checked.problem.out_strides

    def call(product: GroupedProduct) -> Result:
        result = allocate() if product.out is None else product.out
        b = _stacked(product.b.typed()) if restacks else product.b
        out, scale = (result.data, result.scale) if isinstance(result, Operand) else (result, None)
        if product.masked:
            for x in (out, scale) if product.out is None else ():
                if isinstance(x, Tensor):
                    as_bytes(x).zero_()
            out = reinterpret(out, *matrix)
        routing = product.offsets.contiguous(), product.tokens
        launch(GemmArgs(out, product.a, b, product.after, cast(Tensor, scale), None, *routing))
        return result

    return call if product.out is None else into_out(checked, call, cast(Product, product))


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
    return fake_result(like, (*product.a.shown_shape[:-1], product.b.shown_shape[2]))


def _save(
    ctx: Context, product: GroupedProduct | RaggedProduct, result: Result, needed: Paths
) -> None:
    gradients.save_operands(ctx, cast(Product, product), needed, product.offsets)


def _backward(ctx: Context, gradient: Tensor, needed: Paths) -> Gradients:
    a, b, dy, (offsets,) = gradients.saved_operands(ctx, gradient, needed, "grouped_mm")
    found: Gradients = {}
    is_masked = dy.dim() == 3
    if is_masked:  # a row that is not valid may hold NaN
        is_valid = torch.arange(dy.shape[1], device=dy.device)[:, None] < offsets[:, None, None]
        a, dy = None if a is None else a.where(is_valid, 0), dy.where(is_valid, 0)
    if b is not None:
        found["a.data"] = multiply(dy, b.mT) if is_masked else by_groups(dy, b.mT, offsets)
    if a is not None:
        left, right = (dy, a) if ctx.b_is_k_major else (a, dy)
        db = multiply(left.mT, right) if is_masked else outer(left, right, offsets)
        found["b.data"] = gradients.as_stored(ctx, db.mT if ctx.b_is_k_major else db)
    if "after.0.bias" in needed:
        found["after.0.bias"] = bias_gradient(dy, offsets)
    return found


def bias_gradient(dy: Tensor, offsets: Tensor) -> Tensor:
    if dy.dim() == 3:
        return dy.sum(1, dtype=torch.float32)
    return outer(dy.new_ones((dy.shape[0], 8)), dy, offsets)[:, 0]  # TMA needs rows of 16 bytes


def _ragged_backward(ctx: Context, gradient: Tensor, needed: Paths) -> Gradients:
    a, b, dy, (offsets,) = gradients.saved_operands(ctx, gradient, needed, "grouped_mm")
    found: Gradients = {}
    if b is not None:
        found["a.data"] = by_groups(b, dy.mT, offsets).mT
    if a is not None:
        found["b.data"] = gradients.as_stored(ctx, by_groups(a.mT, dy, offsets))
    return found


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
RAGGED_PRODUCT = ragged.declare(_save, _ragged_backward)
