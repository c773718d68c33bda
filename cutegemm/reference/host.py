"""The reference implementations as dispatch sees them."""

from collections.abc import Callable
from functools import partial
from typing import cast

from cutegemm.core.attention import AppendKvProblem, AttentionProblem, DecodeProblem, RotateProblem
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import ArgsT, Kernel, Launch, ProblemT
from cutegemm.core.lora import LoraDownBackwardProblem, LoraDownProblem, LoraUpBackwardProblem
from cutegemm.core.memory_bound import (
    Conv1dBackwardProblem,
    Conv1dProblem,
    CopyProblem,
    DequantizeProblem,
    GatedDeltaProblem,
    QuantizeBothWaysProblem,
    QuantizeProblem,
)
from cutegemm.core.moe import MoeSortProblem, MoeSumBackwardProblem, MoeSumProblem
from cutegemm.core.norm import RmsNormProblem
from cutegemm.reference import attention, gemm, lora, memory_bound, moe


class ReferenceKernel(Kernel[ProblemT, None, ArgsT]):
    is_fallback = True

    def __init__(
        self, problem_type: type[ProblemT], compute: Callable[[ProblemT, ArgsT], None]
    ) -> None:
        self.name = f"reference.{problem_type.op}"
        self.problem_type, self.compute = problem_type, compute

    def refusal(self, problem: ProblemT, gpu: Gpu) -> str | None:
        return None if gpu.vendor == "cpu" else "it serves CPU tensors only"

    def fused(self, problem: ProblemT, config: None, gpu: Gpu) -> ProblemT:
        is_gemm = isinstance(problem, GemmProblem)
        return cast(ProblemT, cast(GemmProblem, problem).with_quantized_a()) if is_gemm else problem

    def bind(self, problem: ProblemT, config: None, gpu: Gpu) -> Launch[ArgsT]:
        return partial(self.compute, problem)


KERNELS: list[Kernel] = [
    ReferenceKernel(GemmProblem, gemm.gemm),
    ReferenceKernel(MoeSortProblem, moe.sort),
    ReferenceKernel(MoeSumProblem, moe.add_up),
    ReferenceKernel(MoeSumBackwardProblem, moe.add_up_backward),
    ReferenceKernel(QuantizeProblem, memory_bound.quantize),
    ReferenceKernel(QuantizeBothWaysProblem, memory_bound.quantize_both_ways),
    ReferenceKernel(CopyProblem, memory_bound.copy),
    ReferenceKernel(DequantizeProblem, memory_bound.dequantize),
    ReferenceKernel(LoraDownProblem, lora.down),
    ReferenceKernel(LoraUpBackwardProblem, lora.up_backward),
    ReferenceKernel(LoraDownBackwardProblem, lora.down_backward),
    ReferenceKernel(AttentionProblem, attention.attention),
    ReferenceKernel(DecodeProblem, attention.decode_attention),
    ReferenceKernel(AppendKvProblem, attention.append_kv),
    ReferenceKernel(RotateProblem, attention.rotate),
    ReferenceKernel(RmsNormProblem, memory_bound.rms_norm),
    ReferenceKernel(Conv1dProblem, memory_bound.conv1d),
    ReferenceKernel(Conv1dBackwardProblem, memory_bound.conv1d_backward),
    ReferenceKernel(GatedDeltaProblem, memory_bound.gated_delta_chunk_output),
]
