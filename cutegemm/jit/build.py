"""Names one compiled kernel, the same way on every machine."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path

import torch

PACKAGE = Path(__file__).parent.parent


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
    sources: tuple[str, ...]  # globs of the files that decide the code
    spec: Hashable  # its repr must say all that it holds
    target: str

    @property
    def source_hash(self) -> str:
        return _source_hash(self.sources)

    def path(self, cuda: int) -> Path:
        """Where the entry lies in a cache."""
        key = f"{self.source_hash} {self.module} {self.spec!r}"
        digest = sha256(key.encode()).hexdigest()[:24]
        return Path(self.name, f"{self.target}-cuda{cuda}-{digest}.so")


def torch_cuda() -> int:
    """The major version of the CUDA runtime that kernels share with torch."""
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else 13


@cache
def _source_hash(globs: tuple[str, ...]) -> str:
    files = sorted(file for glob in (*globs, "jit/compiler.py") for file in PACKAGE.glob(glob))
    return sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()
