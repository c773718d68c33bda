"""What the Triton kernels share on the host. Triton is imported only when one of them launches."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from cutegemm.core.build import KernelUnavailableError
from cutegemm.core.gemm import OperandType, allows_tf32
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import ArgsT, Kernel, Launch, LayoutLaunch, ProblemT
from cutegemm.core.torch_private import gpu_count, raw_stream
from cutegemm.formats.numeric import with_dtype

if TYPE_CHECKING:
    from triton import JITFunction


class TritonKernel(Kernel[ProblemT, None, ArgsT]):
    """A kernel with no configs. Its `prepare` picks a tile from the layout of the arguments."""

    is_fallback = True

    def __init__(
        self, problem_type: type[ProblemT], prepare: Callable[[ArgsT, Gpu], Launch[ArgsT]]
    ) -> None:
        self.name = f"triton_fallback.{problem_type.op}"
        self.problem_type, self.prepare = problem_type, prepare

    def refusal(self, problem: ProblemT, gpu: Gpu) -> str | None:
        return "it needs a GPU" if gpu.vendor == "cpu" else None

    def fused(self, problem: ProblemT, config: None, gpu: Gpu) -> ProblemT:
        return problem.bare()

    def family(self, problem: ProblemT, config: None) -> str:
        """Its problem's dtypes, formats and options. Sizes and flags add too many families."""
        words = [x for x in vars(problem).values() if x and isinstance(x, str)]
        return ", ".join([self.name, *dict.fromkeys(words)])

    def bind(self, problem: ProblemT, config: None, gpu: Gpu) -> Launch[ArgsT]:
        dtype = vars(problem)["dtype"]
        return LayoutLaunch(lambda _: triton_launch(lambda x: self.prepare(x, gpu), dtype, gpu))


def triton_launch(prepare: Callable[[ArgsT], Launch[ArgsT]], dtype: str, gpu: Gpu) -> Launch[ArgsT]:
    """Runs on the tensors' device. FP32 is prepared again if torch's setting for TF32 changes."""
    launches: dict[str | bool, Launch[ArgsT]] = {}
    if gpu.arch == "sm110":
        _require_cuda_13_ptxas()

    def launch(args: ArgsT) -> None:
        precision = dtype == "float32" and fp32_precision(gpu)
        if gpu_count() < 2 and precision in launches:
            return launches[precision](args)
        with torch.cuda.device_of(args.out):
            (launches.get(precision) or launches.setdefault(precision, prepare(args)))(args)

    return launch


def _require_cuda_13_ptxas() -> None:
    from triton import knobs

    if (version := knobs.nvidia.ptxas_blackwell.version).startswith("12."):
        raise KernelUnavailableError(
            f"This Triton's ptxas is from CUDA {version}, and Thor needs CUDA 13's. Install "
            "triton>=3.9, or set TRITON_PTXAS_BLACKWELL_PATH to such a ptxas."
        )


class Launcher:
    """A kernel with its grid and its last arguments. It is called with the rest, mostly tensors.

    Triton's own launcher spends tens of microseconds on finding the compiled kernel, so only the
    first call goes through it. Later calls must have the same alignment, and only their tensors'
    addresses are read.
    """

    def __init__(
        self, kernel: "JITFunction", grid: tuple[int, ...], *last: object, **named: object
    ) -> None:
        self.kernel, self.grid, self.last = kernel, (*grid, 1, 1)[:3], last
        self.named = named | {"enable_fp_fusion": True}  # Triton 3.10 turns it off by default
        self.dtypes: Sequence[torch.dtype | None] = ()
        self.compiled: Callable[..., None] | None = None

    def taking(self, *dtypes: torch.dtype | None) -> "Launcher":
        """Sets the dtypes that the kernel takes its first tensors as. None leaves one as it is."""
        self.dtypes = dtypes
        return self

    def __call__(self, *first: object) -> None:
        if self.compiled:
            return self.compiled(*first)
        typed = [with_dtype(x, dtype) for x, dtype in zip_longest(first, self.dtypes)]
        only_compile = cast(Tensor, first[0]).is_meta
        found = self.kernel.run(
            *typed, *self.last, grid=self.grid, warmup=only_compile, **self.named
        )
        if found is not None and not only_compile:  # Triton's interpreter compiles nothing
            names = self.kernel.arg_names[len(first) + len(self.last) :]
            run, grid, device = found.run, self.grid, cast(Tensor, first[0]).device.index
            # Each None is for Triton's launch hooks, which Inductor's launcher leaves out too.
            kernel = found.function, found.packed_metadata, None, None, None
            rest = *self.last, *(self.named[name] for name in names)
            self.compiled = lambda *first: run(*grid, raw_stream(device), *kernel, *first, *rest)


def pdl_option(gpu: Gpu) -> dict[str, bool]:
    """The launch option for a kernel that calls `pdl_wait`. AMD's compiler does not know it."""
    return {"launch_pdl": True} if gpu.has_pdl else {}


def fp32_precision(gpu: Gpu) -> str:
    """How `tl.dot` is to multiply FP32, following torch's setting."""
    has_tf32 = gpu.capability >= 80 or gpu.arch == "gfx942"
    return "tf32" if has_tf32 and allows_tf32() else "ieee"


def argument_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    """Narrow floats are passed as bytes, because not every GPU's Triton knows their types."""
    return torch.uint8 if dtype and dtype.is_floating_point and dtype.itemsize == 1 else dtype


def as_argument(x: Tensor | float | None) -> Tensor | float | None:
    """Triton would compile an integer scale as a constant."""
    return float(x) if isinstance(x, int) else x


def strides_of(operand: OperandType) -> tuple[int, ...]:
    of_scale = operand.scale.strides if operand.scale else (0, 0)
    return *operand.strides, *of_scale, operand.global_stride or 0
