"""`warmup`."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from cutegemm.core.build import torch_cuda
from cutegemm.core.gemm import GemmProblem, range_of
from cutegemm.core.gpu import CPU, Gpu, find_gpu, gpu_of
from cutegemm.dispatch.choice import Plan, choose, rows_with_same_plan
from cutegemm.formats.quantized import Matrix, Quantized, as_operand, as_quantized
from cutegemm.jit import compiler
from cutegemm.jit.pool import build_all, usual_jobs
from cutegemm.nn.experts import Experts, Gate, run_experts
from cutegemm.nn.fusion import Fused
from cutegemm.nn.gated_mlp import Halves, fused_layers
from cutegemm.nn.linear import Linear, compute_dtype, weight_of
from cutegemm.nn.lora import LoRALinear
from cutegemm.nn.prepare import prepare_weight
from cutegemm.ops.explain import explanation_of
from cutegemm.ops.gemm.dequantize import values_of
from cutegemm.ops.gemm.linear import linear
from cutegemm.ops.lora.linear import lora_linear
from cutegemm.ops.moe.fused import Moe

TUNED_ROWS = 2**14  # up to here, every M that can have its own plan is tried
MOST_ROWS = 2**20


class Call(NamedTuple):
    """One kind of layer, as `op(x, weight, *tensors, **options)`."""

    op: Callable[..., Tensor]
    weight: Matrix
    tensors: tuple[Matrix | None, ...]
    options: dict[str, object]
    dtype: torch.dtype  # of `x`

    def inputs(self, m: int, device: torch.device | str) -> tuple[Matrix | None, ...]:
        x = torch.zeros(m, self.weight.shape[-1], dtype=self.dtype, device=device)
        return x, self.weight, *self.tensors

    def key(self) -> Hashable:
        def describe(x: object) -> object:
            if isinstance(x, tuple):
                return tuple(map(describe, x))
            if isinstance(x, Quantized):
                return describe(x.parts)
            x = getattr(x, "__func__", x)  # a method is the same for every layer
            return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x

        values = self.weight, *self.tensors, *self.options.values()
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
        values_of(as_operand(call.weight), call.dtype)  # for code that reads the weight
    return list({(x.kernel, x.config, *x.builds()): x for x in plans.values()}.values())


def _calls(model: Module, gpu: str | None) -> Iterator[tuple[Call, Gpu]]:
    seen = set()
    for layer in model.modules():
        for call in _calls_of(layer):
            if isinstance(call.weight, Quantized):  # an order changes no kernel of ours
                call = call._replace(weight=as_quantized(call.weight.parts._replace(order=None)))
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

    def prepared(x: Matrix | None) -> Matrix | None:
        is_quantized = isinstance(x, Quantized)
        return (
            as_quantized(prepare_weight(cast(Quantized, x).parts, activations, gpu))
            if is_quantized
            else x
        )

    return call._replace(
        weight=cast(Matrix, prepared(call.weight)), tensors=tuple(map(prepared, call.tensors))
    )


def _calls_of(layer: Module) -> Iterator[Call]:
    if isinstance(layer, Fused) and (names := layer.gated_mlp):
        if halves := fused_layers(layer, names):
            gate = as_quantized(halves.gate.T.typed())
            up = as_quantized(halves.up.T.typed()) if halves.up else None
            options: dict[str, object] = {
                "activations": halves.activations,
                "activation": halves.activation,
            }
            dtype = cast(Tensor, layer.get_submodule(names.gate).weight).dtype
            yield Call(_gated, gate, (up, halves.gate_bias, halves.up_bias), options, dtype)
    if isinstance(layer, Experts):
        first, second = map(layer.matrix, layer.weight_names())
        biases = layer.biases()
        options = {
            "gate": layer.gate(),
            "activations": layer.activations,
            "interleaved": layer.is_gpt_oss(),
        }
        dtype = compute_dtype(next(layer.parameters()), first)
        yield Call(_experts, first, (second, *biases), options, dtype)
    if not isinstance(layer, Linear | LoRALinear):
        return
    base = layer if isinstance(layer, Linear) else layer.base_layer
    weight, like = weight_of(base), cast(Tensor, base.weight)
    dtype = compute_dtype(like, weight)
    if isinstance(layer, LoRALinear):
        for name, down in layer.lora_A.items():
            matrices = cast(tuple[Tensor, ...], (down.weight, layer.lora_B[name].weight))
            scaling = layer.scaling[name]
            activations = base.activations if isinstance(weight, Quantized) else None
            options = {"scaling": scaling, "bias": base.bias, "activations": activations}
            yield Call(lora_linear, weight, matrices, options, dtype)
    else:
        options = {"activations": layer.activations, "fp8_training": layer.fp8_training}
        yield Call(
            linear, weight, (), {**options, "bias": base.bias, "out_dtype": like.dtype}, dtype
        )


def _gated(
    x: Tensor,
    gate: Quantized,
    up: Quantized | None,
    *biases: Tensor | None,
    activations: str | None,
    activation: str,
) -> Tensor:
    """What a fused MLP runs before its last layer."""
    other = None if up is None else up.parts.T
    return Halves(gate.parts.T, other, biases[0], biases[1], activations, activation).run(x)


def _experts(
    x: Tensor,
    first: Matrix,
    second: Matrix,
    *biases: Tensor | None,
    gate: Gate,
    activations: str | None,
    interleaved: bool,
) -> Tensor:
    """Only the number of rows decides the kernels, so each row stands for one pair."""
    ids, weights = x.new_zeros(len(x), 1, dtype=torch.int64), x.new_ones(len(x), 1)
    stacks = as_operand(first), as_operand(second), biases[0], biases[1]
    return run_experts(Moe(x, ids, weights, *stacks, "", interleaved, activations), gate)


def plans_by_rows(call: Call, gpu: Gpu) -> Iterator[tuple[int, list[Plan]]]:
    """The plans at both ends of each range of M that shares them."""
    first = 1
    while first <= MOST_ROWS:
        last = range_of(first)[-1]
        for is_last in (False, True):
            m = last if is_last else first
            launches = explanation_of(call.op, gpu, *call.inputs(m, "meta"), **call.options).calls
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
