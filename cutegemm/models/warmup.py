"""`warmup`."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from tqdm import tqdm

from cutegemm.core import settings
from cutegemm.core.build import Build, torch_cuda
from cutegemm.core.gemm import GemmProblem, range_of
from cutegemm.core.gpu import CPU, Gpu, find_gpu, gpu_of
from cutegemm.core.sources import source_hash
from cutegemm.dispatch import choice, self_check
from cutegemm.dispatch.binding import trial_of
from cutegemm.dispatch.choice import Plan, choose, rows_with_same_plan
from cutegemm.dispatch.registry import KERNELS
from cutegemm.formats.quantized import Matrix, Quantized, as_operand, as_quantized
from cutegemm.jit import compiler
from cutegemm.jit.cache import make_folder
from cutegemm.jit.pool import build_all, usual_jobs
from cutegemm.models.layer_calls import calls_of
from cutegemm.nn.calls import Call
from cutegemm.nn.prepare import prepare_weight
from cutegemm.ops.explain import explanation_of
from cutegemm.ops.gemm.dequantize import values_of

TUNED_ROWS = 2**14  # up to here, every M that can have its own plan is tried
MOST_ROWS, MOST_PROMPT_ROWS = 2**20, 2**16


# The notes of the calls that `generate` has prepared in this process.
_prepared: set[Path] = set()
_models: WeakKeyDictionary[Module, set] = WeakKeyDictionary()  # with their kinds of weight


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
    plans, runs = _build(list(_calls(model, gpu)), not gpu, MOST_ROWS)
    _run([] if gpu else [(call, m) for call, m, _ in runs])
    for call in {id(call): call for call, _, _ in runs if not gpu}.values():
        if isinstance(call.weight, Quantized) and call.weight.device.type != "meta":
            values_of(as_operand(call.weight), call.dtype)  # for code that reads the weight
    return list({(x.kernel, x.config, *x.builds()): x for x in plans}.values())


@torch.no_grad()
def warm_up_for_generation(model: Module) -> None:
    """It leaves out what only unfused layers run, and loads no kernel that can wait for its use."""
    kinds = {(x.device, x.dtype, getattr(x, "key", None)) for x in model.parameters()}
    if _models.get(model) == kinds:
        return
    _prepare_for_generation(model)
    _models[model] = kinds


@torch.no_grad()
def warm_up_calls(calls: Iterable[Call], most_rows: int) -> None:
    """For an engine that has layers of its own, and knows its largest batch."""
    found = [(_without_order(x), gpu_of(x.weight.device)) for x in calls]
    runs = _build([(call, gpu) for call, gpu in found if gpu != CPU], True, most_rows)[1]
    _run([(call, m) for call, m, _ in runs])


def _without_order(call: Call) -> Call:
    """An order changes no kernel of ours."""
    if not isinstance(call.weight, Quantized):
        return call
    return call._replace(weight=as_quantized(call.weight.parts._replace(order=None)))


def _prepare_for_generation(model: Module) -> None:
    calls = {_note_of(*x): x for x in _calls(model, None, fused_only=True)}
    calls = {note: x for note, x in calls.items() if not (note in _prepared or note.exists())}
    if not calls:
        return
    plans, runs = _build(list(calls.values()), True, MOST_PROMPT_ROWS)
    _run([(call, m) for call, m, new in runs if any(map(_is_slow_at_first, new))])
    _prepared.update(calls)
    paths = (settings.cache_dir() / x.path(torch_cuda()) for plan in plans for x in plan.builds())
    with suppress(OSError):  # with a read-only cache, each process plans for itself
        for note in calls if all(path.exists() for path in paths) else ():
            make_folder(settings.cache_dir(), note.parent)
            note.touch()


def _note_of(call: Call, gpu: Gpu) -> Path:
    """The file that says that the cache has this call's kernels. It saves seconds of planning."""
    key = call.key(), gpu.name, torch_cuda(), source_hash(__name__)
    return settings.cache_dir() / "checks" / f"{sha256(repr(key).encode()).hexdigest()[:24]}.built"


def _build(
    calls: list[tuple[Call, Gpu]], for_here: bool, most_rows: int
) -> tuple[list[Plan], list[tuple[Call, int, list[Plan]]]]:
    """Returns the plans, and the calls that run them all, each with its M and its new plans."""
    plans: dict[Hashable, Plan] = {}
    runs = []

    def planned() -> Iterator[Build]:
        for call, target in tqdm(calls, "planning", disable=None, leave=False):
            for m, found in plans_by_rows(call, target, most_rows):
                if new := {key: x for x in found if (key := _identity(x, m)) not in plans}:
                    plans.update(new)
                    runs.append((call, m, list(new.values())))
                    yield from (build for plan in new.values() for build in plan.builds())

    builds = planned()
    if calls and (compiler.dsl_version() or not for_here):
        # A build that fails is tried again by its first call, which says why.
        build_all(builds, torch_cuda(), usual_jobs(), tolerant=for_here)
    list(builds)  # the plans are needed even where nothing can be built
    return list(plans.values()), runs


def _run(runs: list[tuple[Call, int]]) -> None:
    """Running them compiles Triton's kernels, and makes any self-check that is due."""
    runs = [(call, m) for call, m in runs if call.weight.device.type != "meta"]
    for call, m in tqdm(runs, "loading", disable=None if runs else True, leave=False):
        call.op(*call.inputs(m, call.weight.device), **call.options)


def _is_slow_at_first(plan: Plan) -> bool:
    trial = trial_of(plan)
    return not plan.builds() or (self_check.is_needed(trial) and not self_check.recall(trial))


def _calls(model: Module, gpu: str | None, fused_only: bool = False) -> Iterator[tuple[Call, Gpu]]:
    seen: set[Hashable] = set()
    covered: set[Module] = set()
    for layer in model.modules():
        for call in () if layer in covered else calls_of(layer):
            covered.update(call.covers if fused_only else ())
            call = _without_order(call)
            device = call.weight.device
            if device.type == "meta":  # an offloaded layer runs where its hook says
                place = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
                device = torch.device("cpu" if place is None else place)
            target = find_gpu(gpu) if gpu else gpu_of(device)
            if target != CPU and (key := call.key()) not in seen:
                seen.add(key)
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


def plans_by_rows(call: Call, gpu: Gpu, most_rows: int) -> Iterator[tuple[int, list[Plan]]]:
    """The plans of each range of M that shares them; at both its ends, if Triton has a part."""
    if call.is_same_at_any_m:  # but the batch chooses among a kernel's configs
        launches = explanation_of(call.op, gpu, *call.inputs(1, "meta"), **call.options).calls
        yield 1, [plan for problem, _ in launches for plan in choice.plans(problem, gpu)]
        return
    first = 1
    while first <= most_rows:
        last = range_of(first)[-1]
        for is_last in (False, True):
            m = last if is_last else first
            launches = explanation_of(call.op, gpu, *call.inputs(m, "meta"), **call.options).calls
            found = [choose(problem, gpu, forced) for problem, forced in launches]
            yield m, found
            for problem, _ in launches:
                if isinstance(problem, GemmProblem) and m < TUNED_ROWS and not is_last:
                    last = min(last, rows_with_same_plan(problem, gpu)[-1])
            if last == first or not any(KERNELS[x.kernel].is_fallback for x in found):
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
