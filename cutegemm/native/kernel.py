"""A CuTe GEMM as dispatch sees it. Each back end adds its tiles and their costs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from cutegemm.core.build import Build
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.dsl.spec import Spec
from cutegemm.formats.numeric import ceil_div
from cutegemm.jit.cache import load
from cutegemm.native import launch, limits, widen
from cutegemm.native.grid import plan_grid
from cutegemm.native.sides import is_micro

MAX_CLUSTER = 8
MAX_SPLIT_WAVES = 7  # split K fills idle SMs, so more splits allow fewer waves


@dataclass(frozen=True)
class CuteGemm(Kernel):
    name: str
    role: Literal["wide", "skinny", "weight_only", "block_scaled"]

    home: ClassVar[tuple[str, ...]]  # the GPUs that it was written for
    guest_on: ClassVar[tuple[str, ...]] = ()  # others that can run it
    module: ClassVar[str] = "gemm_kernel"
    extension: ClassVar[str | None] = None  # of the problems that it serves

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        """Why this GPU has no MMA for the problem's formats."""
        return None

    def shapes(self, problem: GemmProblem, gpu: Gpu) -> Iterable[Any]:
        """Its configs for the problem, before any splitting of K."""
        raise NotImplementedError

    def spec(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Spec:
        raise NotImplementedError

    def price(self, problem: GemmProblem, config: Any, gpu: Gpu) -> float:
        """Microseconds for one launch."""
        raise NotImplementedError

    def can_split(self, problem: GemmProblem, config: Any, gpu: Gpu) -> bool:
        """Whether the config's splits of K fit in one cluster, and have idle SMs to fill."""
        spec, splits = self.spec(problem, replace(config, split_k=1), gpu), config.split_k
        if spec.ctas * splits > MAX_CLUSTER or not spec.can_split(splits):
            return False
        return plan_grid(problem, config, gpu).waves <= MAX_SPLIT_WAVES // splits + 1

    def bind_gemm(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Launch:
        run, grid = load(self.build(problem, config, gpu)), plan_grid(problem, config, gpu)
        return launch.bind(run, problem, grid.ctas, config.split_k, grid.band)

    # The rest is the same in every back end.

    @property
    def folder(self) -> str:
        return self.name.split(".")[0]

    def is_guest(self, gpu: Gpu) -> bool:
        return gpu.arch not in self.home

    def family(self, problem: GemmProblem, config: Any) -> str | None:
        formats = f"{problem.a.format} x {problem.b.format}"
        return f"{self.name}, {formats}" + ", clustered" * (config.cluster != (1, 1))

    def refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        a, b = problem.a, problem.b
        if gpu.arch not in self.home + self.guest_on:
            return f"it needs an {' or '.join(self.home)} GPU, not {gpu.arch}"
        if problem.extension != self.extension:
            return f"it serves {self.extension or 'plain'} products only".replace("_", "-")
        if a.bits == 32 or "fnuz" in a.dtype + b.dtype:
            return f"it has no MMA for {a.dtype} x {b.dtype}"
        if self.role == "block_scaled":
            if not (is_micro(a) and a.bits == b.bits):
                return "it needs MX or NVFP4 operands of one width"
        elif (self.role == "weight_only") != (is_micro(a) or b.bits < a.bits):
            widens = self.role == "weight_only"
            return "it needs a quantised b to widen" if widens else "b must be widened"
        return self.mma_refusal(problem, gpu) or limits.refusal(problem)

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[Any]:
        problem, found = self.launched(problem), []
        for config in self.shapes(problem, gpu):
            # Splits change the order of summation, and how many pay depends on M.
            grain = self.spec(problem, config, gpu).split_grain
            most = 1 if problem.batch_invariant else ceil_div(problem.k, grain)
            splits = [replace(config, split_k=n) for n in range(2, min(most, MAX_CLUSTER) + 1)]
            found += [config, *(split for split in splits if self.can_split(problem, split, gpu))]
        return found

    def estimate(self, problem: GemmProblem, config: Any, gpu: Gpu) -> float:
        batch = self.launched(problem)
        return self.price(batch, config, gpu) * problem.m / batch.m

    def build(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Build:
        module, spec = f"cutegemm.{self.folder}.{self.module}", self.spec(problem, config, gpu)
        return Build(self.name, module, spec, gpu.target)

    def builds(self, problem: GemmProblem, config: Any, gpu: Gpu) -> list[Build]:
        gemm = self.build(self.launched(problem), config, gpu)
        if not self._widens(problem):
            return [gemm]
        return [widen.build_of(problem, self.folder, gpu.target), gemm]

    def copies(self, problem: GemmProblem, config: Any, gpu: Gpu) -> list[str]:
        if not self._widens(problem):
            return []
        rows = widen.remainder(problem).m
        return [f"a, widened to BF16 in a workspace of {2 * rows * problem.k / 2**20:.1f} MiB"]

    def bind(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Launch:
        if not self._widens(problem):
            return self.bind_gemm(problem, config, gpu)
        build = self.builds(problem, config, gpu)[0]
        return widen.bind(build, problem, lambda batch: self.bind_gemm(batch, config, gpu))

    def _widens(self, problem: GemmProblem) -> bool:
        return self.role == "weight_only" and is_micro(problem.a)

    def launched(self, problem: GemmProblem) -> GemmProblem:
        """What one launch of the GEMM computes."""
        return widen.remainder(problem) if self._widens(problem) else problem
