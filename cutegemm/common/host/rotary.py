"""The CuTe kernel of the rotary embedding, as dispatch sees it."""

from dataclasses import dataclass

from cutegemm.common.host.launch import address
from cutegemm.common.host.memory_bound import MemoryBoundKernel
from cutegemm.core.attention import RotateArgs, RotateProblem
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Launch, LayoutLaunch
from cutegemm.core.rotary import Rotary, RotaryKind
from cutegemm.jit.cache import load
from cutegemm.jit.ffi import tvm_ffi


@dataclass(frozen=True)
class RotateSpec:
    dtype: str
    rotary: RotaryKind
    pdl: bool


class CuteRotate(MemoryBoundKernel[RotateProblem, RotateArgs]):
    problem_type, module = RotateProblem, "cutegemm.common.kernels.rotate"

    def refusal(self, problem: RotateProblem, gpu: Gpu) -> str | None:
        if reason := self.gpu_refusal(problem.dtype, gpu):
            return reason
        return None if problem.aligned else "it needs rows that are aligned to 16 bytes and values"

    def family(self, problem: RotateProblem, config: None) -> str:
        return f"{self.name}, {problem.dtype}" + ", with norms" * bool(problem.rotary.gain_dtype)

    def builds(self, problem: RotateProblem, config: None, gpu: Gpu) -> list[Build]:
        spec = RotateSpec(problem.dtype, problem.rotary, gpu.has_pdl)
        return [Build(self.name, self.module, spec, gpu.target)]

    def bind(self, problem: RotateProblem, config: None, gpu: Gpu) -> Launch[RotateArgs]:
        run = load(*self.builds(problem, config, gpu)).run

        def prepare(like: RotateArgs) -> Launch[RotateArgs]:
            _, positions, heads, head_dim = like.q.shape
            strides, sizes = (like.q.stride()[:3], like.k.stride()[:3]), (heads, like.k.shape[2])
            tables = rotary_layout(like.rotary, head_dim)
            layout = tvm_ffi.convert((*strides, positions, *sizes, tables))

            def launch(args: RotateArgs) -> None:
                out_q, out_k, q, k, rotary = args
                tables = rotary_addresses(rotary)
                run(out_q, out_k.data_ptr(), q.data_ptr(), k.data_ptr(), tables, layout)

            return launch

        return LayoutLaunch(prepare)


def rotary_layout(rotary: Rotary | None, head_dim: int) -> tuple[float, ...]:
    """The fields of the kernels' `RotaryLayout`."""
    if rotary is None:
        return 0, 0, head_dim, 0.0, 0.0
    return *rotary.strides(), head_dim, float(rotary.eps), float(rotary.offset)


def rotary_addresses(rotary: Rotary | None) -> tuple[int, ...]:
    """The fields of the kernels' `RotaryAddresses`."""
    return (0, 0, 0, 0) if rotary is None else tuple(map(address, rotary[:4]))
