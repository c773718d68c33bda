"""One self-check, in a process of its own: a small call whose result must match the reference."""

import json
import os
import pickle
import signal
import sys
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import CPU
from cutegemm.core.kernel import Args
from cutegemm.core.torch_private import pytree
from cutegemm.dispatch.registry import KERNELS
from cutegemm.dispatch.samples import sample
from cutegemm.dispatch.self_check import LAUNCHING, Trial, Verdict
from cutegemm.formats.numeric import as_bytes

SMS = 4  # so few that each CTA has several tiles


def judge(trial: Trial, device: torch.device, seconds: int) -> Verdict:
    """An error before the launch says nothing about the kernel, and is left to the caller."""
    problem, expected, rtol, atol = sample(trial.problem)
    args = pytree.tree_map_only(Tensor, partial(_moved, device=device), expected)
    KERNELS[f"reference.{problem.op}"].bind(problem, None, CPU)(expected)
    is_gemm = isinstance(problem, GemmProblem)
    launch = trial.kernel.bind(
        problem, trial.config, replace(trial.gpu, sms=SMS) if is_gemm else trial.gpu
    )

    # The signal's default action ends the process, even while it waits in the driver. A Triton
    # kernel compiles in its first launch, so it has only the process's own limit, and the other
    # CuTe kernels get more time than a GEMM, because attention has a Triton helper.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(0 if trial.kernel.is_fallback else seconds if is_gemm else 5 * seconds)
    print(LAUNCHING, flush=True)
    try:
        launch(args)
        results = [x.cpu() for x in _tensors(args)]
    except Exception as error:
        return Verdict.of_error((str(error) or type(error).__name__).splitlines()[0])
    finally:
        signal.alarm(0)

    # The inputs are compared too, which shows that the kernel left them alone.
    for result, right in zip(results, _tensors(expected), strict=True):
        if wrong := int((~torch.isclose(result, right, rtol, atol)).sum()):
            return Verdict("failed", f"{wrong} of {result.numel()} values were wrong")
    return Verdict("passed")


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """`to` would not keep the strides of a tensor with padded rows."""
    copy = as_bytes(x).new_empty_strided(x.shape, x.stride(), device=device)
    return copy.copy_(as_bytes(x)).view(x.dtype)


def _tensors(args: Args) -> list[Tensor]:
    return [as_bytes(x) for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]


def main() -> None:
    trial, device, seconds = pickle.load(sys.stdin.buffer)  # from the process that started this one
    if device.type == "cuda":
        torch.cuda.set_device(device)
    print(json.dumps(judge(trial, device, seconds)), flush=True)
    os._exit(0)  # tearing down a broken context can hang


if __name__ == "__main__":
    main()
