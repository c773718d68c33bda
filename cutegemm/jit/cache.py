"""The disk cache: a plain `.so` for each kernel, with its checksum and versions beside it.

A library contains the runtime of the DSL that built it, so it works with any other DSL, or none.
It does call into the installed TVM-FFI, so it is rebuilt if that is older or has another ABI.
"""

import errno
import json
import os
import re
import tempfile
import time
import warnings
from functools import cache
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from cutegemm.core import settings
from cutegemm.core.build import Build, KernelUnavailableError, torch_cuda
from cutegemm.core.files import write_atomically
from cutegemm.jit import compiler
from cutegemm.jit.ffi import tvm_ffi
from cutegemm.jit.runtime import cuda_fault


@cache
def load(build: Build) -> tvm_ffi.Module:
    """The library whose `run` launches the kernel. It is built first if the cache lacks it."""
    if fault := cuda_fault():
        raise KernelUnavailableError(fault)
    try:
        return tvm_ffi.load_module(str(ensure(build, torch_cuda(), settings.cache_dir())))
    except OSError as error:
        _warn_unusable(settings.cache_dir(), error.strerror)
    with tempfile.TemporaryDirectory() as folder:  # a loaded library outlives its file
        return tvm_ffi.load_module(str(compiler.compile_library(build, torch_cuda(), Path(folder))))


def ensure(build: Build, cuda: int, root: Path) -> Path:
    """The path of a sound entry under `root`."""
    path = root / build.path(cuda)
    check_private(root, path.parent, path)
    if is_usable(path):
        return path
    make_folder(root, path.parent)
    with FileLock(path.with_suffix(".lock")):  # the system frees it if its holder dies
        if not is_sound(path):
            if path.exists():
                warnings.warn(f"{path} is damaged, and is being rebuilt.", stacklevel=2)
            _write_entry(build, cuda, path)
        elif not is_usable(path):
            try:
                _write_entry(build, cuda, path)
            except KernelUnavailableError as error:
                needed = _notes(path).get("tvm_ffi")
                reason = f"its cached library needs apache-tvm-ffi {needed}, and {error.reason}"
                raise KernelUnavailableError(reason, build) from None
    return path


def make_folder(root: Path, folder: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that gets loaded
    folder.mkdir(mode=0o755, exist_ok=True)


def check_private(root: Path, *inside: Path) -> None:
    """Another user could plant code in a cache. One that the user named is their own choice."""
    if settings.named_cache_dir():
        return
    for path in filter(Path.exists, (root, *inside)):
        status = path.stat()
        if status.st_mode & 0o022 or status.st_uid not in (0, os.getuid()):
            raise PermissionError(errno.EACCES, f"other users can write to {path}", str(path))
        if not status.st_mode & 0o011:  # no one else can reach what lies inside
            return


def files(root: Path) -> list[Path]:
    """The cache's own. The folder may hold others, if the user named it."""
    patterns = "sm*.*/sm_*-cuda*-*.*", "checks/" + "[0-9a-f]" * 24 + ".*"
    return [path for pattern in patterns for path in root.glob(pattern) if path.is_file()]


def is_sound(path: Path) -> bool:
    """Whether the library matches its checksum."""
    try:
        return sha256(path.read_bytes()).hexdigest() == _notes(path).get("sha256")
    except OSError:
        return False


def is_usable(path: Path) -> bool:
    """Whether the library is sound, and the installed TVM-FFI has everything that it calls."""
    built, installed = (
        [int(number) for number in re.findall(r"\d+", str(version))[:3]]
        for version in (_notes(path).get("tvm_ffi"), tvm_ffi.__version__)
    )
    return built[:2] == installed[:2] and built <= installed and is_sound(path)


def dsl_version_of(build: Build) -> str | None:
    """The version of the DSL that built the cached library, or else of the one that would."""
    path = settings.cache_dir() / build.path(torch_cuda())
    return _notes(path).get("dsl") or compiler.dsl_version()


def _notes(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.with_suffix(".json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_entry(build: Build, cuda: int, path: Path) -> None:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        code = compiler.compile_library(build, cuda, Path(folder)).read_bytes()
    versions = {"dsl": compiler.dsl_version(), "tvm_ffi": tvm_ffi.__version__}
    notes = {"sha256": sha256(code).hexdigest(), **versions, "spec": repr(build.spec)}
    # The checksum is written first, so a library without a matching one is always damaged.
    write_atomically(path.with_suffix(".json"), json.dumps(notes).encode())
    write_atomically(path, code)
    settings.log(f"built {path} in {time.perf_counter() - start:.1f} s")


@cache
def _warn_unusable(root: Path, reason: str | None) -> None:
    warnings.warn(
        f"The kernel cache {root} cannot be used ({reason}), so each process builds its own "
        "kernels. Make it private and writable, or name a folder in CUTEGEMM_CACHE_DIR.",
        stacklevel=2,
    )
