"""`explain`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu, find_gpu, gpu_of
from cutegemm.dispatch import binding
from cutegemm.dispatch.choice import Plan, choose
from cutegemm.formats.quantized import Quantized
from cutegemm.ops.arguments import check


def explain(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    *,
    gpu: str | Gpu | None = None,
    kernel: str | Plan | None = None,
    **mm_options: Any,
) -> Plan:
    """What `mm` would run for these arguments, and why. Nothing is compiled or launched.

    With a named `gpu`, such as "H100", the tensors can be on any device, meta included.
    """
    checked = check(a, b, scale_a, scale_b, **mm_options)
    device = checked.device
    if device.type == "meta":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plan = choose(checked.problem, gpu_of(device) if gpu is None else find_gpu(gpu), kernel)
    if gpu is None and kernel is None and (failure := binding.known_failure(plan)):
        other = binding.fallback(plan)
        plan = replace(other, rejected=other.rejected | {plan.kernel: failure})
    staged = ("the result, into an out whose strides do not make one aligned matrix",)
    return replace(plan, copies=checked.input_copies + plan.copies + staged * checked.stages_out)
