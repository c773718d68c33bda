"""Names one compiled kernel, the same way on every machine."""

from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch

from cutegemm.core.sources import source_hash


class KernelUnavailableError(RuntimeError):
    """A kernel is not in the cache, and cannot be built here."""

    def __init__(self, reason: str, build: "Build | None" = None) -> None:
        super().__init__(
            f"{build.name} ({build.spec}) is not cached: {reason}" if build else reason
        )
        self.reason = reason


@dataclass(frozen=True)
class Build:
    name: str
    module: str  # has `entry(spec)`, which gives the arguments of `cute.compile`
    spec: Hashable  # its repr must say all that it holds
    target: str

    @property
    def roots(self) -> tuple[str, ...]:
        """Only these modules, and what they import, can shape the kernel."""
        return self.module, type(self.spec).__module__, "cutegemm.jit.compiler"

    def path(self, cuda: int) -> Path:
        """Where the entry is in a cache."""
        key = f"{source_hash(*self.roots)} {self.module} {self.spec!r}"
        digest = sha256(key.encode()).hexdigest()[:24]
        return Path(self.name, f"{self.target}-cuda{cuda}-{digest}.so")


def torch_cuda() -> int:
    """The major version of the CUDA runtime that kernels share with torch."""
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else 13
