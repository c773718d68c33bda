"""Every private torch name that the package uses, so that an upgrade has one file to check.

A name that this torch lacks never breaks the import. Only a call that needs it fails.
"""

import pkgutil
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import or_
from typing import TYPE_CHECKING, NoReturn, TypeVar, cast

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as modules

if TYPE_CHECKING:
    from torch._C._dynamo.guards import TensorGuards
    from torch._ops import OpOverload
    from torch.utils import _pytree as pytree

Function = TypeVar("Function", bound=Callable[..., object])
Value = TypeVar("Value")
NAMES: list[str] = []  # all that `bound` was asked for


class Missing:
    """It stands for a name that torch no longer has."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *arguments: object, **named: object) -> NoReturn:
        raise RuntimeError(
            f"cutegemm needs {self.name}, which torch {torch.__version__} lacks. Upgrade cutegemm, "
            "or install a version of torch that docs/install.md lists."
        )

    def __getattr__(self, attribute: str) -> "Missing":
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return self


def bound(name: str) -> Value:  # type: ignore[type-var]
    """What has this dotted name."""
    NAMES.append(name)
    try:
        return cast(Value, pkgutil.resolve_name(name))
    except (AttributeError, ImportError):
        return cast(Value, Missing(name))


if not TYPE_CHECKING:
    OpOverload, pytree = bound("torch._ops.OpOverload"), bound("torch.utils._pytree")
is_any_autocast_enabled: Callable[[], bool] = bound("torch._C._is_any_autocast_enabled")
dispatch_mode_count: Callable[[], int] = bound("torch._C._len_torch_dispatch_stack")
assert_on_device: Callable[[Tensor, str], None] = bound("torch._assert_async")

# The benchmarks' peers.
int_mm: Callable[..., Tensor] = bound("torch._int_mm")
scaled_mm: Callable[..., Tensor] = bound("torch._scaled_mm")
grouped_mm: Callable[..., Tensor] = bound("torch._grouped_mm")
scaled_grouped_mm: Callable[..., Tensor] = bound("torch._scaled_grouped_mm")

# `reinterpret(x, shape, strides)` is `as_strided` with no checks, and no link for autograd.
reinterpret: Callable[[Tensor, tuple[int, ...], tuple[int, ...]], Tensor]
reinterpret = bound("torch._C._dynamo.guards._reinterpret_tensor")

# The dispatch keys that ask nothing of a kernel. Each other one changes what a tensor means.
_USUAL_NAMES = [
    "CPU",
    "CUDA",
    "Meta",
    "AutogradCPU",
    "AutogradCUDA",
    "AutogradMeta",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
]
_keys_of: Callable[[Tensor], DispatchKeySet] = bound("torch._C._dispatch_keys")
_included_keys: Callable[[], DispatchKeySet] = bound("torch._C._dispatch_tls_local_include_set")


@cache
def _unusual_bits() -> int:
    return ~reduce(or_, (DispatchKeySet(getattr(DispatchKey, x)) for x in _USUAL_NAMES)).raw_repr()


def is_plain(values: Sequence[object]) -> bool:
    """Whether a kernel may use the memory of these tensors without going through the dispatcher.

    That rules out subclasses, dispatch modes, lazy negation, tracers and forward-mode gradients.
    """
    bits = _included_keys().raw_repr()
    for x in values:
        if isinstance(x, Tensor):
            if type(x) not in (Tensor, torch.nn.Parameter):
                return False
            bits |= _keys_of(x).raw_repr()
    return not bits & _unusual_bits() and forward_ad_level() < 0


# It is negative unless forward-mode gradients are being computed.
forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")


_make_guard: Callable[..., "TensorGuards"] = bound("torch._C._dynamo.guards.TensorGuards")


def tensor_guard(*tensors: Tensor, any_rows_in: int | None = None) -> Callable[..., bool]:
    """Dynamo's test that some tensors are like these. It keeps no reference to them.

    It compares the type, dtype, device, sizes, strides and `requires_grad`, and the dispatch keys
    of both the tensor and the thread. Reading those in Python takes over twice as long.
    It overlooks the dispatch modes of torch's own tracers, such as `make_fx`.
    For the tensor at `any_rows_in`, only the last size and the last two strides count.
    """
    sizes: list[Sequence[int | None]] = [list(x.shape) for x in tensors]
    strides: list[Sequence[int | None]] = [list(x.stride()) for x in tensors]
    if (i := any_rows_in) is not None:
        free = [None] * (len(sizes[i]) - 2)
        sizes[i], strides[i] = [*free, None, sizes[i][-1]], [*free, *strides[i][-2:]]
    if len(set(map(id, tensors))) == len(tensors):
        return _make_guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    # A guard of several tensors fails whenever one of them is passed twice.
    each = [
        _make_guard(x, dynamic_dims_sizes=[size], dynamic_dims_strides=[stride]).check
        for x, size, stride in zip(tensors, sizes, strides, strict=True)
    ]
    return lambda *tensors: all(check(x) for check, x in zip(each, tensors, strict=True))


_empty_on_current: Callable[..., Tensor] = bound("torch._C._dynamo.guards._empty_strided_cuda")


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """A function that does what `torch.empty` would, in half the time, as Inductor's code does."""
    shape, strides = tuple(shape), [1] * len(shape)
    if device.type != "cuda" or not gpu_count():
        return partial(torch.empty, shape, dtype=dtype, device=device)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * (shape[dim] or 1)
    on_current = partial(_empty_on_current, shape, tuple(strides), dtype)
    if gpu_count() == 1:
        return on_current
    usual = partial(torch.empty, shape, dtype=dtype, device=device)
    index, current = device.index, torch._C._cuda_getDevice
    return lambda: on_current() if current() == index else usual()


gpu_count = cache(torch.cuda.device_count)


def raw_stream(device: int) -> int:
    """The handle of that GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream(device)


def apply_to_plain(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply`, less its search for functorch's wrappers, which plain tensors lack."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_when_traced(function: Function) -> Function:
    """This is `assume_constant_result`, without the slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_traced
def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def guard_as_builtin(kind: Function) -> Function:
    """Dynamo then spares this module's tensors its check for aliases, as it does `nn.Linear`'s."""
    kind._dynamo_marked_static = True  # type: ignore[attr-defined]
    return kind


_FRAMES = "torch._C._dynamo.eval_frame"
_skip: object = bound(f"{_FRAMES}._FrameAction.SKIP")
_strategy: Callable[..., object] = bound(f"{_FRAMES}._FrameExecStrategy")
_set_strategy: Callable[..., None] = bound(f"{_FRAMES}.set_code_exec_strategy")


def untraced(function: Function) -> Function:
    """Keeps Dynamo out of an eager path. It compiles the callees of a frame that it gives up on.

    `torch.compiler.disable` would import Dynamo, and would slow every call.
    """
    if any(isinstance(x, Missing) for x in (_skip, _strategy, _set_strategy)):
        return cast(Function, torch.compiler.disable(function))
    code = (function.func if isinstance(function, partial) else function).__code__
    _set_strategy(code, _strategy(_skip, _skip))
    return function


# What a wrapper subclass of Tensor is made from.
_make_wrapper: Callable[..., Tensor] = bound("torch.Tensor._make_wrapper_subclass")
no_torch_function: Callable[..., object] = bound("torch._C._disabled_torch_function_impl")


def make_wrapper(kind: type[Value], *layout: object, **options: object) -> Value:
    return cast(Value, _make_wrapper(kind, *layout, **options))


def arguments_of(op: "OpOverload") -> dict[str, object]:
    """Their defaults by name, in order."""
    return {x.name: x.default_value for x in op._schema.arguments}


def written_by(op: "OpOverload", args: tuple, kwargs: dict) -> list[Tensor]:
    """The tensors that a call of this op changes."""
    formals = op._schema.arguments
    given = dict(zip((x.name for x in formals), args, strict=False)) | kwargs
    return pytree.tree_leaves([given.get(x.name) for x in formals if x.is_write])


@cache
def trace_as_object(kind: type[Tensor]) -> None:
    """Makes Dynamo read this subclass's attributes, and break the graph at any op on it."""
    from torch._dynamo import config

    config.nontraceable_tensor_subclasses.add(kind)


def local_of(dtensor: Tensor) -> Tensor:
    """`to_local`, less its view and its link for autograd."""
    return cast(Tensor, dtensor._local_tensor)  # type: ignore[attr-defined]


def set_local(dtensor: Tensor, local: Tensor) -> None:
    dtensor._local_tensor = local  # type: ignore[attr-defined]


def destroy_library(library: torch.library.Library) -> None:
    """Takes back what it has registered."""
    library._destroy()


def adopt_hooks(module: torch.nn.Module) -> None:
    """Points the loading hooks that a module took over from another at their new owner."""
    for hook in module._load_state_dict_pre_hooks.values():
        if hasattr(hook, "module"):
            hook.module = weakref.ref(module)


def has_global_hooks() -> bool:
    """Whether every module's call has a hook, as under `FlopCounterMode`."""
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def version_of(x: Tensor) -> int:
    """It rises with each change in place. An inference tensor has none, and gives 0."""
    return 0 if x.is_inference() else x._version


def is_below_autograd() -> bool:
    """Whether this is inside an op's kernel, where torch fails if it is asked for a tangent."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module would do more than its class's `forward`."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    return bool(module._backward_hooks or module._backward_pre_hooks)


def hooks_of(module: torch.nn.Module) -> list[Callable[..., object]]:
    forward = module._forward_hooks, module._forward_pre_hooks
    backward = module._backward_hooks, module._backward_pre_hooks
    return [hook for each in (*forward, *backward) for hook in each.values()]


def mark_static_address(x: Tensor) -> None:
    """It imports Dynamo, which takes seconds, only when called."""
    torch._dynamo.mark_static_address(x)
