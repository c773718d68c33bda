"""`warmup`."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from cutegemm.core.build import torch_cuda
from cutegemm.core.gemm import GemmProblem, range_of
from cutegemm.core.gpu import CPU, Gpu, find_gpu, gpu_of
from cutegemm.dispatch.choice import Plan, choose, rows_with_same_plan
from cutegemm.dispatch.launch_cache import run_cached
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.jit import compiler
from cutegemm.jit.pool import build_all, usual_jobs
from cutegemm.nn.experts import Experts
from cutegemm.nn.fusion import Fused
from cutegemm.nn.gated_mlp import fused_layers
from cutegemm.nn.linear import Linear, compute_dtype, weight_of
from cutegemm.nn.lora import LoRALinear
from cutegemm.nn.weight import resolve_activations
from cutegemm.ops.explain import launches_of
from cutegemm.ops.gated_linear import prepare_gated_linear
from cutegemm.ops.input_formats import prepare_weight
from cutegemm.ops.library import flatten_operand
from cutegemm.ops.linear import linear
from cutegemm.ops.lora import lora_linear
from cutegemm.ops.moe import run_experts
from cutegemm.ops.ordering import as_stored
from cutegemm.ops.quantize import dequantize

TUNED_ROWS = 2**14  # up to here, every M that can have its own plan is tried
MOST_ROWS = 2**20

T = TypeVar("T")


class Call(NamedTuple):
    """One kind of layer, as `op(x, weight, *tensors, **options)`."""

    op: Callable[..., Tensor]
    weight: Matrix
    tensors: tuple[Tensor, ...]
    options: dict[str, object]
    dtype: torch.dtype  # of `x`

    def inputs(self, m: int, device: torch.device | str) -> tuple[Matrix, ...]:
        x = torch.zeros(m, self.weight.shape[-1], dtype=self.dtype, device=device)
        return x, self.weight, *self.tensors

    def key(self) -> Hashable:
        def describe(x: object) -> object:
            if isinstance(x, tuple):
                return tuple(map(describe, x))
            if isinstance(x, Quantized):
                return flatten_operand(as_stored(x)).label, describe(x.data)
            x = getattr(x, "__func__", x)  # a method is the same for every layer
            return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x

        declared = self.weight.inputs or () if isinstance(self.weight, Quantized) else ()
        values = *flatten_operand(self.weight), *declared, *self.tensors, *self.options.values()
        return self.op, self.dtype, *map(describe, values)


@torch.no_grad()
def warmup(model: Module, *, gpu: str | None = None) -> list[Plan]:
    """Builds, in parallel, every kernel that the model's layers can need at any number of tokens.

    Args:
        model: any module, in the dtype and on the devices that it will run with.
        gpu: a GPU's name, such as "H100", to fill the cache for. The model can then be anywhere.

    Returns:
        One plan for each kernel and config. There are none for a model on the CPU.

    Example:
        >>> cutegemm.warmup(cutegemm.nn.Linear(512, 256, format="fp8_block"))
        []
    """
    plans: dict[Hashable, Plan] = {}
    runs: list[tuple[Call, int]] = []
    for call, target in tqdm(list(_calls(model, gpu)), "planning", disable=None, leave=False):
        for m, found in plans_by_rows(call, target):
            if any(_identity(plan, m) not in plans for plan in found):
                plans |= {_identity(plan, m): plan for plan in found}
                runs.append((call, m))
    builds = [build for plan in plans.values() for build in plan.builds()]
    if builds and (gpu or compiler.dsl_version()):
        # A build that fails is tried again by its first call, which says why.
        build_all(builds, torch_cuda(), usual_jobs(), tolerant=not gpu)
    # Running them compiles Triton's kernels, and makes any self-check that is due.
    runs = [] if gpu else [(call, m) for call, m in runs if call.weight.device.type != "meta"]
    for call, m in tqdm(runs, "loading", disable=None, leave=False):
        call.op(*call.inputs(m, call.weight.device), **call.options)
    for call in {id(call): call for call, _ in runs}.values():
        dequantize(call.weight, call.dtype)  # for code that reads the weight
    return list({(x.kernel, x.config, *x.builds()): x for x in plans.values()}.values())


def _calls(model: Module, gpu: str | None) -> Iterator[tuple[Call, Gpu]]:
    seen = set()
    for layer in model.modules():
        for call in _calls_of(layer):
            if isinstance(call.weight, Quantized):  # an order changes no kernel of ours
                call = call._replace(weight=as_stored(call.weight))
            device = call.weight.device
            if device.type == "meta":  # an offloaded layer runs where its hook says
                place = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
                device = torch.device("cpu" if place is None else place)
            target = find_gpu(gpu) if gpu else gpu_of(device)
            if target != CPU and call.key() not in seen:
                seen.add(call.key())
                yield _as_on(call, target) if gpu else call, target


def _as_on(call: Call, gpu: Gpu) -> Call:
    """A layer prepares its weight when it is moved to a GPU."""
    activations = cast(str | None, call.options.get("activations", "auto"))

    def prepared(x: T) -> T:
        return cast(T, prepare_weight(x, activations, gpu)) if isinstance(x, Quantized) else x

    options = {name: prepared(x) for name, x in call.options.items()}
    return call._replace(weight=prepared(call.weight), options=options)


def _calls_of(layer: Module) -> Iterator[Call]:
    if isinstance(layer, Fused) and (names := layer.gated_mlp):
        if found := fused_layers(layer, names):
            gate, up = (cast(Linear, layer.get_submodule(x)) for x in (names.gate, names.up))
            biases = tuple(x.bias for x in (gate, up) if x.bias is not None)
            options: dict[str, object] = {
                "activations": gate.activations, "activation": found[2],
                "out_dtype": gate.weight.dtype,
                "up": None if names.gate == names.up else up.operand,
            }  # fmt: skip
            yield Call(
                _gated, gate.operand, biases, options, compute_dtype(gate.weight, gate.operand)
            )
    if isinstance(layer, Experts):
        first, second = layer.operands()
        options = {
            "gate": layer.gate(), "activations": layer.input_format(first, second),
            "biases": layer.biases(), "interleaved": layer.is_gpt_oss(),
        }  # fmt: skip
        yield Call(
            _experts,
            first,
            (cast(Tensor, second),),
            options,
            compute_dtype(next(layer.parameters()), first),
        )
    if not isinstance(layer, Linear | LoRALinear):
        return
    base = layer if isinstance(layer, Linear) else layer.base_layer
    weight, like = weight_of(base), cast(Tensor, base.weight)
    dtype = compute_dtype(like, weight)
    if isinstance(layer, LoRALinear):
        for name, down in layer.lora_A.items():
            matrices = cast(tuple[Tensor, ...], (down.weight, layer.lora_B[name].weight))
            scaling = layer.scaling[name]
            yield Call(
                lora_linear, weight, matrices, {"scaling": scaling, "bias": base.bias}, dtype
            )
    else:
        options = {"activations": layer.activations, "fp8_training": layer.fp8_training}
        yield Call(
            linear, weight, (), {**options, "bias": base.bias, "out_dtype": like.dtype}, dtype
        )


def _gated(
    x: Tensor, weight: Quantized, *biases: Tensor, up: Quantized | None, activations: str | None,
    activation: str, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """What a fused MLP runs before its last layer."""
    bias, up_bias, *_ = *biases, None, None
    activations = resolve_activations(weight.inputs and weight.inputs.format, activations)
    if up is None:
        return linear(
            x, weight, bias, activations=activations, activation=activation, out_dtype=out_dtype
        )
    (*gate_parts, label), (*up_parts, _) = flatten_operand(weight), flatten_operand(up)
    values = x, *gate_parts, bias, *up_parts, up_bias
    return run_cached(prepare_gated_linear, values, label, activations, activation, out_dtype)


def _experts(x: Tensor, first: Matrix, second: Matrix, **options: object) -> Tensor:
    """Only the number of rows decides the kernels, so each row stands for one pair."""
    ids, weights = x.new_zeros(len(x), 1, dtype=torch.int64), x.new_ones(len(x), 1)
    return cast(Callable[..., Tensor], run_experts)(x, first, second, ids, weights, **options)


def plans_by_rows(call: Call, gpu: Gpu) -> Iterator[tuple[int, list[Plan]]]:
    """The plans at both ends of each range of M that shares them."""
    first = 1
    while first <= MOST_ROWS:
        last = range_of(first)[-1]
        for is_last in (False, True):
            m = last if is_last else first
            launches = launches_of(call.op, gpu, *call.inputs(m, "meta"), **call.options)
            yield m, [choose(problem, gpu, forced) for problem, forced in launches]
            for problem, _ in launches:
                if isinstance(problem, GemmProblem) and m < TUNED_ROWS and not is_last:
                    last = min(last, rows_with_same_plan(problem, gpu)[-1])
            if last == first:
                break
        first = last + 1


def _identity(plan: Plan, m: int) -> Hashable:
    """What one compilation serves. Triton also compiles for whether M is 1 or divides by 16."""
    if builds := plan.builds():
        return plan.gpu, *builds
    problem = plan.problem
    shape = (
        (problem.n, problem.k, problem.a, problem.b)
        if isinstance(problem, GemmProblem)
        else problem
    )
    return plan.gpu, plan.kernel, plan.config, shape, m == 1, m % 16 == 0
