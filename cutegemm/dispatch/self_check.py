"""Before a kernel family first runs on an untested GPU model, another process checks it.

A kernel that hangs or faults takes its process's CUDA context with it, hence the other
process. `cutegemm.dispatch.trial` is what runs there.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Literal, NamedTuple

import torch
from filelock import FileLock

from cutegemm.core import settings
from cutegemm.core.build import torch_cuda
from cutegemm.core.files import write_atomically
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Problem
from cutegemm.core.sources import PACKAGE, source_hash
from cutegemm.jit.cache import check_private, dsl_version_of, make_folder

COMMAND_MODULE = "cutegemm.dispatch.trial"
COMMAND = [sys.executable, "-m", COMMAND_MODULE]
KERNEL_SECONDS = 20  # from the launch
PROCESS_SECONDS = 180  # from the start, which may be slow on a busy machine
RETRY_SECONDS = 300
LAUNCHING = "launching"  # the line after which a failure is the kernel's


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "not run"]
    detail: str = ""

    @staticmethod
    def of_error(text: str) -> "Verdict":
        """The verdict for an error in a launch. A lack of memory is not the kernel's fault."""
        is_out_of_memory = any(x in text.lower() for x in ("out of memory", "memoryallocation"))
        return Verdict("not run" if is_out_of_memory else "failed", text)

    def __str__(self) -> str:
        return f"{self.outcome} ({self.detail})" if self.detail else self.outcome


class Trial(NamedTuple):
    """The same build that a call is about to use, so the other process needs no compiler."""

    kernel: Kernel
    problem: Problem
    config: Hashable
    gpu: Gpu

    @property
    def family(self) -> str | None:
        return self.kernel.family(self.problem, self.config)

    @property
    def path(self) -> Path:
        """Where its verdict is kept. A change of source or compiler needs a new verdict."""
        builds = self.kernel.builds(self.problem, self.config, self.gpu)
        compilers = [dsl_version_of(build) for build in builds] or [_triton_version()]
        # The trial imports every kernel's host side, and all that launches one.
        sources = source_hash(COMMAND_MODULE, *(build.module for build in builds))
        key = self.gpu.name, torch_cuda(), self.family, sources, compilers
        name = sha256(repr(key).encode()).hexdigest()[:24]
        return settings.cache_dir() / "checks" / f"{name}.json"


_verdicts: dict[Path, tuple[Verdict, float]] = {}  # with the time at which each one expires


@cache
def _triton_version() -> str:
    """Its package has another name in some builds of torch."""
    return str(import_module("triton").__version__)


def is_needed(trial: Trial) -> bool:
    return not trial.gpu.is_tested and trial.family is not None and settings.self_check()


def recall(trial: Trial) -> Verdict | None:
    path = trial.path
    verdict, until = _verdicts.get(path, (None, 0.0))
    if monotonic() < until:
        return verdict
    try:
        check_private(settings.cache_dir(), path.parent, path)
        fields = json.loads(path.read_bytes())
        kept = Verdict(fields["outcome"], fields["detail"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return kept if kept.outcome in ("passed", "failed") else None


def consult(trial: Trial, device: torch.device) -> Verdict:
    """The verdict that is known, or else a new one."""
    if verdict := recall(trial):
        return verdict
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return Verdict("not run", "a CUDA graph is being captured")
    with suppress(OSError):  # with a read-only cache, each process checks for itself
        make_folder(settings.cache_dir(), trial.path.parent)
        with FileLock(trial.path.with_suffix(".lock")):
            return recall(trial) or run(trial, device)
    return run(trial, device)


def run(trial: Trial, device: torch.device) -> Verdict:
    """Runs the check again, and keeps the verdict."""
    verdict = _ask(trial, device)
    settings.log(f"self-check of {trial.family}: {verdict}")
    lasts = RETRY_SECONDS if verdict.outcome == "not run" else float("inf")
    _verdicts[trial.path] = verdict, monotonic() + lasts
    if trial.family and verdict.outcome != "not run":
        notes = {"gpu": trial.gpu.name, "family": trial.family, **verdict._asdict()}
        with suppress(OSError):
            make_folder(settings.cache_dir(), trial.path.parent)
            write_atomically(trial.path, json.dumps(notes).encode())
    return verdict


def _ask(trial: Trial, device: torch.device) -> Verdict:
    paths = [*filter(None, sys.path), str(PACKAGE.parent)]  # so that it finds the same packages
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    request = pickle.dumps((trial, device, KERNEL_SECONDS))
    try:
        child = subprocess.run(
            COMMAND, input=request, env=environment, capture_output=True, timeout=PROCESS_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Verdict("not run", str(error))
    if child.returncode == -signal.SIGALRM:
        return Verdict("failed", "it hung")
    with suppress(ValueError, TypeError, IndexError):
        return Verdict(*json.loads(child.stdout.splitlines()[-1]))
    lines = child.stderr.decode(errors="replace").strip().splitlines()
    # torch follows a CUDA error with lines of general advice.
    lines = [line for line in lines if "Error: " in line] or lines
    text = lines[-1] if lines else f"its process ended with {child.returncode}"
    # A kernel's host code aborts on a CUDA error. These signals come from outside.
    stopped = -child.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    if LAUNCHING.encode() in child.stdout and not stopped:
        return Verdict.of_error(text)
    return Verdict("not run", text)
