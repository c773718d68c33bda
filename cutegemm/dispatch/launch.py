"""The one route from an op's problem to its kernel: choose, bind, record, and cache the launch."""

from collections.abc import Hashable
from contextvars import ContextVar
from functools import partial
from typing import ClassVar, Generic, NamedTuple

import torch
from torch.compiler import is_compiling

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import CPU, Gpu, gpu_of
from cutegemm.core.kernel import Args, Launch, Problem, SelfDescribingArgs, T
from cutegemm.dispatch import binding, record
from cutegemm.dispatch.choice import Forced, KernelOption, as_forced, choose
from cutegemm.dispatch.registry import matching

MAX_ENTRIES = 16384  # this bounds the memory of a server that keeps seeing new shapes


class LaunchCache(Generic[T]):
    """What the first call worked out, for later calls with the same key."""

    everyone: ClassVar[list["LaunchCache"]] = []

    def __init__(self) -> None:
        self.entries: dict[Hashable, T] = {}
        self.get = self.entries.get
        LaunchCache.everyone.append(self)

    def add(self, key: Hashable, value: T) -> T:
        if len(self.entries) >= MAX_ENTRIES:
            self.entries.clear()
        self.entries[key] = value
        return value


def clear_caches() -> None:
    """Makes every op choose its kernels again."""
    for each in LaunchCache.everyone:
        each.entries.clear()


_launches: LaunchCache[Launch] = LaunchCache()


def run(args: SelfDescribingArgs, kernel: KernelOption = None) -> None:
    """Runs any op but the GEMM, whose callers cache their checks together with the launch."""
    cached_launch(args.problem(), args.out.device, kernel)(args)


def cached_launch(problem: Problem, device: torch.device, kernel: KernelOption = None) -> Launch:
    key = problem, device, kernel
    return _launches.get(key) or _launches.add(key, launch_for(problem, device, kernel))


def launch_for(problem: Problem, device: torch.device, kernel: KernelOption = None) -> Launch:
    forced = as_forced(kernel)
    matching(forced.kernel, problem.op)  # raises if the name is unknown
    if device.type == "meta":
        return partial(_launch_on_meta, problem, forced)
    launch: Launch = do_nothing
    if not (isinstance(problem, GemmProblem) and problem.m * problem.n == 0):
        launch = binding.bind(choose(problem, gpu_of(device), forced), forced.kernel is not None)
    record.note(problem, forced)  # a refused call never gets here, so `precompile` can use the file
    return launch


def do_nothing(args: Args) -> None:
    """The launch for an empty output."""


# `explain` runs an op on meta tensors, and collects the problems that reach this module.


class Explanation(NamedTuple):
    gpu: Gpu
    calls: list[tuple[Problem, Forced]]


explanation: ContextVar[Explanation | None] = ContextVar("explanation", default=None)


def is_explaining() -> bool:
    return not is_compiling() and explanation.get() is not None


def gpu_for(device: torch.device) -> Gpu:
    """The GPU that a call is planned for. Outside `explain`, meta tensors get the CPU's plans."""
    if device.type != "meta":
        return gpu_of(device)
    return CPU if (current := explanation.get()) is None else current.gpu


def _launch_on_meta(problem: Problem, forced: Forced, args: Args) -> None:
    if current := explanation.get():
        current.calls.append((problem, forced))
    else:
        record.note(problem, forced)
