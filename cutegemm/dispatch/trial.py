"""One self-check, in a process of its own: a small product that must come out exact."""

import json
import os
import pickle
import signal
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gemm import PYTHON_FLOAT, GemmProblem, Operand
from cutegemm.core.gpu import CPU
from cutegemm.dispatch.self_check import LAUNCHING, Trial, Verdict
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.layouts import swizzle
from cutegemm.formats.numeric import FP4, as_bytes, ceil_div, encode
from cutegemm.native.sides import has_whole_words, is_k_major
from cutegemm.reference.gemm import Reference

# Ragged, with more tiles than these SMs and more steps than any kernel has stages.
M, N, K, SMS = 520, 776, 3424, 4


def judge(trial: Trial, device: torch.device, seconds: int) -> Verdict:
    """An error before the launch says nothing about the kernel, and is left to the caller."""
    problem, inputs = small_problem(trial.problem)
    expected = torch.empty(M, N, dtype=getattr(torch, problem.out_dtype))
    Reference().bind(problem, None, CPU)(expected, *inputs)
    launch = trial.kernel.bind(problem, trial.config, replace(trial.gpu, sms=SMS))
    inputs = [as_bytes(x).to(device).view(x.dtype) if isinstance(x, Tensor) else x for x in inputs]
    out = torch.full_like(expected, -1, device=device)

    # The default action ends the process, even while it waits in the driver. A Triton kernel
    # compiles in its first launch, so it has only the process's own limit.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds if trial.family else 0)
    print(LAUNCHING, flush=True)
    try:
        launch(out, *inputs)
        result = out.cpu()
    except Exception as error:
        return Verdict.of_error((str(error) or type(error).__name__).splitlines()[0])
    finally:
        signal.alarm(0)

    if problem.activation in ("gelu", "silu"):  # which no two implementations round alike
        right = torch.isclose(result, expected, rtol=1e-2, atol=1e-3)
    else:
        right = result == expected
    wrong = int((~right).sum())
    return (
        Verdict("failed", f"{wrong} of {M * N} values were wrong") if wrong else Verdict("passed")
    )


def small_problem(problem: GemmProblem) -> tuple[GemmProblem, list[Any]]:
    """A problem that needs the same build, and a launch's seven inputs for it."""
    torch.manual_seed(0)
    (a, *left), (b, *right) = _operand(problem.a, M), _operand(problem.b, N)
    bias = problem.bias_dtype and _integers(N).to(getattr(torch, problem.bias_dtype))
    small = GemmProblem(
        M, N, K, a, b, problem.out_dtype, (N, 1), bias_dtype=problem.bias_dtype,
        activation=problem.activation, accumulate=problem.accumulate,
    )  # fmt: skip
    return small, [*(x for pair in zip(left, right, strict=True) for x in pair), bias]


def _operand(like: Operand, rows: int) -> tuple[Operand, Tensor, Any, Tensor | None]:
    """Small integers, under powers of two that differ from block to block."""
    dtype = getattr(torch, like.dtype)
    data = encode(_integers(rows, K), dtype)
    if not is_k_major(like) and dtype != FP4:
        data = data.T.contiguous().T
    operand = replace(like, strides=(data.stride(0), data.stride(1)))
    global_scale = torch.tensor(0.5) if like.global_scale else None
    if like.scale is None or like.scale.dtype == PYTHON_FLOAT:
        return operand, data, like.scale and 2.0, global_scale

    shape = find_format(like.format, like.group or None).scale_shape((rows, K)) or (1, 1)
    pitch = 4 * ceil_div(shape[1], 4)
    scale = (2.0 ** _integers(shape[0], pitch).clamp(-1, 1)).to(getattr(torch, like.scale.dtype))
    strides = (pitch, 1) if like.scale.rows else (0, 0)
    if like.scale.swizzled:
        scale, strides = swizzle(scale), (0, 1)
    layout = replace(like.scale, strides=strides, aligned=has_whole_words(like))
    return replace(operand, scale=layout), data, scale, global_scale


def _integers(*shape: int) -> Tensor:
    return torch.randint(-2, 3, shape).float()


def main() -> None:
    trial, device, seconds = pickle.load(sys.stdin.buffer)  # from the process that started this
    if device.type == "cuda":
        torch.cuda.set_device(device)
    print(json.dumps(judge(trial, device, seconds)), flush=True)
    os._exit(0)  # tearing down a broken context can hang


if __name__ == "__main__":
    main()
