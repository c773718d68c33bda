"""The gradient of grouped weights: a batch of products, each with one group's rows as its K."""

from dataclasses import replace

from cutegemm.common.host.launch import FfiGemm
from cutegemm.common.host.spec import MAX_GROUPS
from cutegemm.core.build import Build
from cutegemm.core.gemm import (
    ONE_MATRIX,
    Batches,
    GemmArgs,
    GemmProblem,
    GroupedOuterArgs,
    GroupedOuterProblem,
    OperandType,
)
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch, LayoutLaunch
from cutegemm.formats.operand import Operand
from cutegemm.jit.cache import load
from cutegemm.sm90.gemm.config import Sm90GemmConfig, Sm90GemmSpec, spec_of
from cutegemm.sm90.gemm.host import Sm90Gemm

CONFIG = Sm90GemmConfig(128, 256, 64, cluster=(2, 1))
FORMATS = {"bfloat16": "bf16", "float16": "fp16"}


class RaggedGemm(Sm90Gemm):
    def spec(self, problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> Sm90GemmSpec:
        return replace(spec_of(problem, config), ragged_k=True)


class Sm90GroupedOuter(Kernel[GroupedOuterProblem, None, GroupedOuterArgs]):
    name, problem_type = "sm90.grouped_outer", GroupedOuterProblem
    gemm = RaggedGemm(name, "wide")

    def refusal(self, problem: GroupedOuterProblem, gpu: Gpu) -> str | None:
        if gpu.arch != "sm90":
            return f"it needs an sm90 GPU, not {gpu.arch}"
        if problem.dtype not in FORMATS or problem.groups > MAX_GROUPS:
            return f"it serves BF16 and FP16, and at most {MAX_GROUPS} experts"
        return None if problem.aligned else "it needs contiguous rows that are aligned to 16 bytes"

    def family(self, problem: GroupedOuterProblem, config: None) -> str:
        return f"{self.name}, {problem.dtype}"

    def builds(self, problem: GroupedOuterProblem, config: None, gpu: Gpu) -> list[Build]:
        return self.gemm.builds(_as_batch(problem, (256, 256, 256), (256, 256)), CONFIG, gpu)

    def bind(
        self, problem: GroupedOuterProblem, config: None, gpu: Gpu
    ) -> Launch[GroupedOuterArgs]:
        (build,) = self.builds(problem, config, gpu)
        load(build)  # dispatch can still fall back if it is unavailable now

        def prepare(like: GroupedOuterArgs) -> Launch[GroupedOuterArgs]:
            (_, m, n), pitches = like.out.shape, (like.a.stride(0), like.b.stride(0))
            batch = _as_batch(problem, (m, n, len(like.a)), pitches)
            gemm = FfiGemm(build, batch, self.gemm.schedule(batch, CONFIG, gpu))

            def launch(args: GroupedOuterArgs) -> None:
                a, b = (Operand(batch.a.descriptor, x) for x in (args.a, args.b))
                gemm(GemmArgs(args.out.view(-1, n), a, b, offsets=args.offsets))

            return launch

        return LayoutLaunch(prepare)


def _as_batch(
    problem: GroupedOuterProblem, shape: tuple[int, int, int], pitches: tuple[int, int]
) -> GemmProblem:
    a, b = (OperandType(FORMATS[problem.dtype], problem.dtype, (1, pitch)) for pitch in pitches)
    batches = Batches(problem.groups, ONE_MATRIX, ONE_MATRIX)
    return GemmProblem(*shape, a, b, problem.dtype, (shape[1], 1), batches=batches)
