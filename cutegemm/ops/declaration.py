"""`Op`, the one declaration from which every route of a call follows.

| the call | its route |
|---|---|
| plain tensors | the launch cache, and the prepared call |
| plain tensors that need a gradient | the same, inside one `autograd.Function` |
| traced, or with any other tensor | the op `torch.ops.cutegemm.<name>.v2`, which costs 60 µs |
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Generic, NoReturn, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.compiler import is_compiling, is_dynamo_compiling

from cutegemm.core.checks import has_tangent, one_device, refuse_backward
from cutegemm.core.kernel import T
from cutegemm.core.records import map_tensors, named_tensors, tensor_getter
from cutegemm.core.torch_private import (
    apply_to_plain,
    forward_ad_level,
    is_any_autocast_enabled,
    untraced,
)
from cutegemm.dispatch.launch_cache import call_finder
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.ops.flat import flatten, unflatten

Inputs = TypeVar("Inputs", bound=tuple)
Result = TypeVar("Result")
Context: TypeAlias = SimpleNamespace  # autograd's `ctx`, which also takes any attribute
Paths: TypeAlias = frozenset[str]  # of some tensors among the inputs, as in `named_tensors`
Gradients: TypeAlias = dict[str, Tensor | None]  # by path

ARGUMENTS = "Tensor[] tensors, SymInt[]? sizes, float[]? numbers, str inputs"
SCHEMA, WRITING_SCHEMA = f"({ARGUMENTS}) -> Tensor[]", f"({ARGUMENTS}, Tensor(a!)[] written) -> ()"


@dataclass(eq=False)
class Op(Generic[Inputs, Result]):
    """A result is a tensor, an operand, a tuple of those, or None for an op that only writes.

    Attributes:
        name: in `torch.ops.cutegemm`.
        inputs: a record, as in `core/records.py`.
        prepare: makes the checks, and returns the call for all inputs like these.
        fake: allocates the result, for tracing.
        check: what must be checked before `prepare`, and also while tracing.
        autocast: converts the inputs, and is called only under autocast.
        simplify: gives another way to compute such inputs, or None. Its flag says whether the
            call is eager and needs no gradient. It must not depend on the tensors' values.
        save: keeps in `ctx` what `backward` needs.
        backward: gives the gradients that are named. Without it, a backward pass is an error.
        tangent: gives the forward-mode gradient of a result, from those of the inputs.
        unpack: makes the result of its tensors, where it holds an operand.
        keeps_more: whether the result is a tuple, of the caller's tensor and others for `save`.
        writes: the inputs that it changes.
    """

    name: str
    inputs: type[Inputs]
    prepare: Callable[[Inputs], Callable[[Inputs], Result]]
    fake: Callable[[Inputs], Result]
    check: Callable[[Inputs], None] | None = None
    autocast: Callable[[Inputs], Inputs] | None = None
    simplify: Callable[["Op", Inputs, bool], Callable[[Inputs], Result] | None] | None = None
    save: Callable[[Context, Inputs, Result, Paths], None] | None = None
    backward: Callable[[Context, Tensor, Paths], Gradients] | None = None
    tangent: Callable[["Op", Inputs, dict[str, Tensor], Tensor], Tensor] | None = None
    unpack: Callable[[Inputs, list[Tensor]], Result] | None = None
    keeps_more: bool = False
    writes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._find = call_finder(self.inputs, self._prepare_eager, only_plain=True)
        self._find_inside = call_finder(self.inputs, self._prepare_inside, only_plain=False)
        op = torch.library.custom_op(
            f"cutegemm::{self.name}.v2",
            self._run_flat,
            mutates_args=["written"] * bool(self.writes),
            schema=WRITING_SCHEMA if self.writes else SCHEMA,
        )
        op.register_fake(self._fake_flat)
        if not self.writes:
            op.register_autograd(self._backward_flat, setup_context=self._save_flat)
        self._overload = getattr(torch.ops.cutegemm, self.name).v2

    def run(self, inputs: Inputs) -> Result:
        if is_any_autocast_enabled() and self.autocast:
            inputs = self.autocast(inputs)
        if not is_dynamo_compiling() and (call := self._find(inputs)):
            return call(inputs)
        return self._through_dispatcher(inputs)

    def without_autocast(self, inputs: Inputs) -> Result:
        if not is_dynamo_compiling() and (call := self._find(inputs)):
            return call(inputs)
        return self._through_dispatcher(inputs)

    def below_autograd(self, inputs: Inputs) -> Result:
        """For a kernel that torch's dispatcher has called. The inputs must be simple already."""
        return cast(Callable[[Inputs], Result], self._find_inside(inputs))(inputs)

    def _prepare_inside(self, inputs: Inputs) -> Callable[[Inputs], Result]:
        if self.check:
            self.check(inputs)
        return self.prepare(inputs)

    def _prepare_eager(self, inputs: Inputs) -> Callable[[Inputs], Result]:
        if self.check:
            self.check(inputs)
        needed = _needing_gradients(inputs)
        if self.simplify and (simpler := self.simplify(self, inputs, not needed)):
            return simpler
        call = self.prepare(inputs)
        if needed:
            return _with_gradients(self, call, needed)
        return (lambda inputs: cast(tuple, call(inputs))[0]) if self.keeps_more else call

    def _through_dispatcher(self, inputs: Inputs) -> Result:
        if self.check:
            self.check(inputs)
        simpler = self.simplify(self, inputs, False) if self.simplify else None
        if simpler is not None:
            return simpler(inputs)
        if not is_compiling() and forward_ad_level() >= 0:
            if has_tangent(*(x for _, x in named_tensors(inputs))):
                return cast(Result, self._with_tangent(inputs))
        result = self.every_result(inputs)
        return cast(tuple, result)[0] if self.keeps_more else result

    def every_result(self, inputs: Inputs) -> Result:
        """Calls the `torch.library` op, on inputs that need no check and are simple already."""
        tensors, written, sizes, numbers, text = flatten(inputs, self.writes)
        flat = tensors, sizes or None, numbers or None, text
        if self.writes:
            # torch can trace an op that writes only if it returns nothing, so it fills its results.
            result = self.fake(inputs)
            self._overload(*flat, written + _pack(result))
            return result
        return self._unpack(inputs, self._overload(*flat))

    def _unpack(self, inputs: Inputs, results: list[Tensor]) -> Result:
        if self.unpack:
            return self.unpack(inputs, results)
        return cast(Result, tuple(results) if self.keeps_more or len(results) > 1 else results[0])

    @untraced
    def _run_flat(self, *flat: list) -> list[Tensor] | None:
        inputs = cast(Inputs, cast(Callable, unflatten)(*flat))
        result = self.below_autograd(inputs)
        if self.writes:
            for target, x in zip(flat[-1][::-1], _pack(result)[::-1], strict=False):
                target.copy_(x)
            return None
        # A `torch.library` op may not return one of its inputs.
        given = {x.data_ptr() for x in flat[0]}
        return [x.clone() if x.data_ptr() in given else x for x in _pack(result)]

    def _fake_flat(self, *flat: list) -> list[Tensor] | None:
        inputs = cast(Inputs, cast(Callable, unflatten)(*flat))
        # One meta tensor among real ones brings a call here, and nothing would fill its result.
        one_device(**{argument_name(path): x for path, x in named_tensors(inputs)})
        return None if self.writes else _pack(self.fake(inputs))

    def _save_flat(self, ctx: Context, inputs: tuple, output: list[Tensor]) -> None:
        record = cast(Inputs, unflatten(*inputs))
        ctx.paths, ctx.needed = [x for x, _ in named_tensors(record)], _requiring_gradients(record)
        if self.unpack and not (self.backward or output[0].dtype in FLOATS):
            return ctx.mark_non_differentiable(*output)  # a quantised tensor is a constant
        # A program that was exported with no gradients may have a call that cannot give them.
        with torch.enable_grad():
            ctx.simpler = self.simplify and self.simplify(self, record, False)
        if ctx.simpler:
            ctx.options = inputs[1:]
            ctx.save_for_backward(*inputs[0])
        elif self.save:
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)
            self.save(ctx, record, self._unpack(record, output), ctx.needed)

    def _backward_flat(self, ctx: Context, gradients: list[Tensor]) -> tuple:
        if ctx.simpler:
            found = _by_running_again(ctx, gradients, ctx.needed)
        else:
            found = self.gradients(ctx, gradients[0], ctx.needed)
        return [found.get(path) for path in ctx.paths], None, None, None

    def gradients(self, ctx: Context, dy: Tensor | None, needed: Paths) -> Gradients:
        if self.backward is None:
            refuse_backward(self.name, "its inputs")
        return {} if dy is None else self.backward(ctx, dy, needed)

    def _with_tangent(self, inputs: Inputs) -> Tensor:
        """torch would silently drop the tangents of a `torch.library` op."""
        duals = {path: unpack_dual(x) for path, x in named_tensors(inputs) if has_tangent(x)}
        if self.tangent is None:
            refuse_tangent(self.name, duals)
        primals = map_tensors(inputs, lambda path, x: duals[path].primal if path in duals else x)
        tangents = {path: cast(Tensor, dual.tangent) for path, dual in duals.items()}
        result = cast(Tensor, self.without_autocast(primals))
        return make_dual(result, self.tangent(self, primals, tangents, result).to(result.dtype))


class _Eager(torch.autograd.Function):
    """It is much lighter than a `torch.library` op, and has the same `save` and `backward`."""

    @staticmethod
    def forward(ctx: Context, plan: tuple, inputs: tuple, *tensors: Tensor) -> object:
        op, call, _, needed = ctx.plan = plan
        result = call(inputs)
        if op.save:
            op.save(ctx, inputs, result, needed)
        return result[0] if op.keeps_more else result

    @staticmethod
    def backward(ctx: Context, *dy: Tensor) -> tuple:  # type: ignore[override]
        op, _, paths, needed = ctx.plan
        return None, None, *map(op.gradients(ctx, dy[0], needed).get, paths)


_apply_eager = apply_to_plain(_Eager)


def _with_gradients(
    op: Op[Inputs, Result], call: Callable[[Inputs], Result], needed: Paths
) -> Callable[[Inputs], Result]:
    paths = sorted(needed)
    plan, getters = (op, call, paths, needed), [tensor_getter(path) for path in paths]
    return lambda inputs: cast(Result, _apply_eager(plan, inputs, *[f(inputs) for f in getters]))


def _by_running_again(ctx: Context, dy: Sequence[Tensor], needed: Paths) -> Gradients:
    """Each tensor gets a view of its own, so that one that is given twice is not counted twice."""
    is_differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [x.view_as(x) for x in ctx.saved_tensors]
        result = ctx.simpler(unflatten(tensors, *ctx.options))
    leaves = {path: x for path, x in zip(ctx.paths, tensors, strict=True) if path in needed}
    results, dy = zip(
        *[x for x in zip(_pack(result), dy, strict=False) if x[0].requires_grad], strict=True
    )
    found = torch.autograd.grad(results, list(leaves.values()), dy, create_graph=is_differentiable)
    return dict(zip(leaves, found, strict=True))


def _requiring_gradients(inputs: tuple) -> Paths:
    return frozenset(path for path, x in named_tensors(inputs) if x.requires_grad)


def _needing_gradients(inputs: tuple) -> Paths:
    return _requiring_gradients(inputs) if torch.is_grad_enabled() else frozenset()


def _pack(result: object) -> list[Tensor]:
    if isinstance(result, Operand):
        return list(result.as_bits().tensors().values())
    if isinstance(result, tuple):
        return [x for part in result for x in _pack(part)]
    return [] if result is None else [cast(Tensor, result)]


def argument_name(path: str) -> str:
    """The name that a caller knows a tensor by."""
    owner, _, part = path.rpartition(".")
    return owner if part == "data" else part if "." in owner or not owner else f"{part}_{owner}"


def refuse_tangent(name: str, paths: Iterable[str]) -> NoReturn:
    argument = argument_name(next(iter(paths)))
    raise NotImplementedError(
        f"cutegemm's {name} has no forward-mode gradient for {argument}. Detach it."
    )


def is_under_autocast(x: Tensor) -> bool:
    """torch raises an error if it is asked about the meta device."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def autocast(x: T) -> T:
    """Under autocast, converts a float tensor to its dtype, as torch's own products do."""
    if isinstance(x, Operand):
        data = x.data if x.is_quantized else autocast(x.data)
        return cast(T, x if data is x.data else new_tuple(Operand, (x.format, data, *x[2:])))
    if not isinstance(x, Tensor) or x.dtype not in FLOATS or not is_under_autocast(x):
        return x
    return cast(T, x.to(torch.get_autocast_dtype(x.device.type)))


def casting(*names: str) -> Callable[[Inputs], Inputs]:
    """An op's `autocast`, which converts these fields."""

    def convert(inputs: Inputs) -> Inputs:
        converted = {name: autocast(getattr(inputs, name)) for name in names}
        return cast(Inputs, inputs._replace(**converted))  # type: ignore[attr-defined]

    return convert
