"""What the Triton kernels share on the host. Triton is imported only when one of them launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from cutegemm.core.gemm import Operand
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import ArgsT, Kernel, Launch, ProblemT
from cutegemm.formats.numeric import as_bytes


class TritonKernel(Kernel[ProblemT, None, ArgsT]):
    """A kernel with no configs. Its launch function picks a tile from the arguments."""

    is_fallback = True

    def __init__(self, problem_type: type[ProblemT], launch: Callable[[ArgsT, Gpu], None]) -> None:
        self.name = f"triton_fallback.{problem_type.op}"
        self.problem_type, self.launch = problem_type, launch

    def refusal(self, problem: ProblemT, gpu: Gpu) -> str | None:
        return "it needs a GPU" if gpu.vendor == "cpu" else None

    def bind(self, problem: ProblemT, config: None, gpu: Gpu) -> Launch[ArgsT]:
        def launch(args: ArgsT) -> None:
            with torch.cuda.device_of(args.out):
                self.launch(args, gpu)

        return launch


def pdl_option(gpu: Gpu) -> dict[str, bool]:
    """The launch option for a kernel that calls `pdl_wait`. AMD's compiler does not know it."""
    return {"launch_pdl": True} if gpu.has_pdl else {}


def fp32_precision(gpu: Gpu) -> str:
    """How `tl.dot` is to multiply FP32, following torch's setting."""
    has_tf32 = gpu.capability >= 80 or gpu.arch == "gfx942"
    return "tf32" if has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def as_argument(x: Tensor | float | None) -> Tensor | float | None:
    """Narrow floats are passed as bytes, because not every GPU's Triton knows their types."""
    if isinstance(x, Tensor):
        return as_bytes(x) if x.is_floating_point() else x
    return x if x is None else float(x)


def strides_of(operand: Operand) -> tuple[int, ...]:
    return *operand.strides, *(operand.scale.strides if operand.scale else (0, 0))
