"""From a checked problem to what runs it."""

from typing import Any

import torch

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import gpu_of
from cutegemm.core.kernel import Launch
from cutegemm.dispatch import binding, choice, record
from cutegemm.dispatch.choice import Plan


def launch_for(
    problem: GemmProblem, device: torch.device, kernel: str | Plan | None = None
) -> Launch:
    choice.matching(kernel.kernel if isinstance(kernel, Plan) else kernel)  # is the name known?
    launch: Launch = do_nothing
    if device.type != "meta" and problem.m and problem.n:
        launch = binding.bind(choice.choose(problem, gpu_of(device), kernel), kernel is not None)
    record.note(problem, kernel)  # last, as a refused call would spoil the file for `precompile`
    return launch


def do_nothing(*tensors: Any) -> None:
    """The launch for meta tensors and empty results."""
