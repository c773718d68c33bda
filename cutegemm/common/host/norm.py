"""The CuTe kernel of RMSNorm, as dispatch sees it."""

from dataclasses import dataclass
from math import prod

from cutegemm.common.host.launch import address
from cutegemm.common.host.memory_bound import CuteQuantize, MemoryBoundKernel, QuantizeSpec
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Launch, LayoutLaunch
from cutegemm.core.norm import MAX_ROW_IN_REGISTERS, RmsNormArgs, RmsNormProblem
from cutegemm.jit.cache import load

NO_POST_NORM: tuple[float, ...] = 0, 0, 0, 0.0, 0.0


@dataclass(frozen=True)
class RmsNormSpec:
    dtype: str
    gain_dtype: str
    residual: bool
    post_norm: bool
    quantizer: QuantizeSpec | None
    pdl: bool


class CuteRmsNorm(MemoryBoundKernel[RmsNormProblem, RmsNormArgs]):
    problem_type, module = RmsNormProblem, "cutegemm.common.kernels.rms_norm"

    def refusal(self, problem: RmsNormProblem, gpu: Gpu) -> str | None:
        if reason := self.gpu_refusal(problem.dtype, gpu):
            return reason
        if problem.is_long:
            return f"it holds a row in registers, and so takes up to {MAX_ROW_IN_REGISTERS} values"
        return None if problem.aligned else "it needs rows that are aligned to 16 bytes and values"

    def fused(self, problem: RmsNormProblem, config: None, gpu: Gpu) -> RmsNormProblem:
        """It has the formats of the CuTe quantiser."""
        quantizer = CuteQuantize(self.name, self.native_on)
        is_refused = problem.format and quantizer.refusal(problem.quantizer(), gpu)
        return problem.bare() if is_refused else problem

    def family(self, problem: RmsNormProblem, config: None) -> str:
        name = f"{self.name}, {problem.dtype} to {problem.format or problem.dtype}"
        return f"{name}, after another norm" if problem.post_norm else name

    def builds(self, problem: RmsNormProblem, config: None, gpu: Gpu) -> list[Build]:
        quantizer = QuantizeSpec.of(problem.quantizer(), gpu) if problem.format else None
        dtypes = problem.dtype, problem.gain_dtype
        spec = RmsNormSpec(*dtypes, problem.residual, problem.post_norm, quantizer, gpu.has_pdl)
        return [Build(self.name, self.module, spec, gpu.target)]

    def bind(self, problem: RmsNormProblem, config: None, gpu: Gpu) -> Launch[RmsNormArgs]:
        run = load(*self.builds(problem, config, gpu)).run

        def prepare(like: RmsNormArgs) -> Launch[RmsNormArgs]:
            sizes = prod(like.x.shape[:-1]), like.x.shape[-1], like.eps, like.offset

            def launch(args: RmsNormArgs) -> None:
                result, x, gain, residual, _, _, post_norm = args
                out = result.data.data_ptr(), address(result.scale)  # type: ignore[arg-type]
                first = NO_POST_NORM
                if post_norm:
                    first = *map(address, post_norm[:3]), float(post_norm.eps), post_norm.offset
                run(gain, *out, x.data_ptr(), address(residual), *sizes, *first)

            return launch

        return LayoutLaunch(prepare)
