"""The one route from an op's problem to its kernel: choose, bind and record."""

from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch.compiler import is_compiling

from cutegemm.common.host.launch import FfiLaunch
from cutegemm.core import settings
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import CPU, Gpu, gpu_of
from cutegemm.core.kernel import Args, Copy, Launch, Problem, SelfDescribingArgs, for_layout
from cutegemm.dispatch import binding, record
from cutegemm.dispatch.choice import Forced, KernelOption, as_forced, choose, rows_with_same_plan
from cutegemm.dispatch.launch_cache import lazy_step, recall, remember
from cutegemm.dispatch.registry import matching


def lazy_launch(kernel: KernelOption = None) -> Launch:
    """A launch for one step of a prepared call. Its first arguments fix its kernel and layout."""
    return lazy_step(launch_like, kernel)


def launch_like(args: SelfDescribingArgs, kernel: KernelOption = None) -> Launch:
    """The launch for arguments with the layout of these. Many layouts share one problem."""
    key = args.problem(), args.out.device, kernel
    return for_layout(recall(key) or remember(key, launch_for(*key)), args)


def launch_for(problem: Problem, device: torch.device, kernel: KernelOption = None) -> Launch:
    forced = as_forced(kernel)
    if forced.kernel is not None:
        matching(forced.kernel, problem.op)  # raises if the name is unknown
    if device.type == "meta":
        return partial(_launch_on_meta, problem, forced)
    launch: Launch = do_nothing
    if not (isinstance(problem, GemmProblem) and 0 in problem.out_shape):
        launch = binding.bind(choose(problem, gpu_of(device), forced), forced.kernel is not None)
    record.note(problem, forced)  # a refused call never gets here, so `precompile` can use the file
    return launch


def rows_served(launch: Launch, problem: GemmProblem, device: torch.device) -> range:
    """The values of M that can use this launch as it is. A record must see each one's problem."""
    if not isinstance(launch, FfiLaunch) or settings.record_file():
        return range(0)
    planned, tiled = rows_with_same_plan(problem, gpu_of(device)), launch.rows
    return range(max(planned.start, tiled.start), min(planned.stop, tiled.stop))


def do_nothing(args: Args) -> None:
    """The launch for an empty output."""


# `explain` runs an op on meta tensors, and collects the problems that reach this module.


class Explanation(NamedTuple):
    gpu: Gpu
    calls: list[tuple[Problem, Forced]]
    copies: list[Copy]  # of the call's own arguments


explanation: ContextVar[Explanation | None] = ContextVar("explanation", default=None)


def note_copies(*copies: Copy) -> None:
    if not is_compiling() and (current := explanation.get()):
        current.copies.extend(copies)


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
