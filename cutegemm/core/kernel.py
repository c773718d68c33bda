"""What a back end offers to dispatch."""

from collections.abc import Callable, Hashable, Sequence
from math import inf
from typing import Any, Protocol

from cutegemm.core.build import Build
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu

# Called as (out, a, b, scale_a, scale_b, global_a, global_b, bias). `out` is [M, N]. Of the
# other tensors only the dtype and first address count: the problem holds their strides.
# An extension of the problem adds tensors of its own.
Launch = Callable[..., None]


class Kernel(Protocol):
    """Plain Python: nothing here imports a compiler before `bind` needs one."""

    name: str  # starts with the back end's folder

    def refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        """Why this kernel cannot serve the problem, or None if it can."""

    def bind(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Launch:
        """Load or build the code, and fix everything but the tensors' addresses."""

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> Sequence[Hashable]:
        """The configs that can serve a problem that was not refused."""
        return [None]

    def estimate(self, problem: GemmProblem, config: Any, gpu: Gpu) -> float:
        """Microseconds. A kernel with no estimate serves only when no other can."""
        return inf

    def builds(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Sequence[Build]:
        """What `bind` will ask the kernel cache for."""
        return []

    def copies(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Sequence[str]:
        """Any copy or repacking that each call makes, in words."""
        return []

    def is_guest(self, gpu: Gpu) -> bool:
        """Whether it was written for another GPU. It then yields to this one's own kernels."""
        return False

    def family(self, problem: GemmProblem, config: Any) -> str | None:
        """What one self-check vouches for, or None if it needs none."""
        return None
