"""Compiles a kernel into a shared library. This needs no GPU and no CUDA toolkit."""

import gc
import os
import shlex
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path

from cutegemm.core.build import Build, KernelUnavailableError
from cutegemm.jit.ffi import libinfo

SYMBOL = "run"
NO_C_COMPILER = "no C compiler was found. Install gcc, or set CC."
# Every library also exports `run_before(next, count, *arguments)`. It launches its own kernel with
# the first `count` arguments, and then calls `next` with the rest, so one call starts two builds.
CHAIN_SOURCE = """
#include <tvm/ffi/c_api.h>
int __tvm_ffi_run(void*, TVMFFIAny*, int32_t, TVMFFIAny*);
int __tvm_ffi_run_before(void* self, TVMFFIAny* args, int32_t total, TVMFFIAny* result) {
  const int32_t count = args[1].v_int64;
  const int status = __tvm_ffi_run(self, args + 2, count, result);
  if (status) return status;
  return TVMFFIFunctionCall(args[0].v_obj, args + 2 + count, total - 2 - count, result);
}
"""
# The static runtime of DSL 4.8 lacks this function, which reports a failed launch.
ERROR_SOURCE = """
const char* cudaGetErrorString(int);
__attribute__((weak)) void CuteDSLRT_TVMFFISetRaisedCudaError(void* unused, int32_t code) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", cudaGetErrorString(code));
}
"""

_one_at_a_time = threading.Lock()  # the DSL keeps global state


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Each pass over torch's objects is slow, and a build would set off several."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def compile_library(build: Build, cuda: int, folder: Path) -> Path:
    """Write `kernel.so` in `folder`, with its `.ptx`, `.cubin` and `kernel.o` beside it."""
    if not (linker := c_compiler()):
        raise KernelUnavailableError(NO_C_COMPILER, build)
    runtime = runtime_library(build, cuda)
    from cutlass import __version__, cute

    options = (
        f"--enable-tvm-ffi --gpu-arch {build.target} "
        f"--keep-cubin --keep-ptx --dump-dir {shlex.quote(str(folder))}"
    )
    if not __version__.startswith("4.8."):  # later ones warn unless one is named
        options += " --divmod-semantics=legacy"
    with _one_at_a_time:
        arguments = import_module(build.module).entry(build.spec)
        compiled = cute.compile(*arguments, options=options, no_jit_engine=True)
        compiled.export_to_c(str(folder / "kernel.o"), SYMBOL)
    # The CUDA runtime is left unlinked: torch has loaded it by the time this is.
    (folder / "chain.c").write_text(CHAIN_SOURCE + ERROR_SOURCE)
    command = [*linker, *link_arguments(), str(runtime), "-o", "kernel.so"]
    link = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if link.returncode:
        raise KernelUnavailableError(f"linking failed: {link.stderr.strip()}", build)
    return folder / "kernel.so"


def link_arguments() -> list[str]:
    """What makes a library of the files in the build's folder, given the DSL's runtime after it."""
    includes = [f"-I{path}" for path in libinfo.include_paths()]
    # Every library has the same symbols, and -Bsymbolic makes each one call its own.
    return ["-shared", "-fPIC", "-s", "-Wl,-Bsymbolic", *includes, "chain.c", "kernel.o"]


def dsl_version() -> str | None:
    """The version of the installed CuTe DSL, or None if there is none."""
    try:
        return metadata.version("nvidia-cutlass-dsl")
    except metadata.PackageNotFoundError:
        return None


def c_compiler() -> list[str] | None:
    for command in (os.environ.get("CC"), "cc", "gcc", "clang"):
        if command and shutil.which(shlex.split(command)[0]):
            return shlex.split(command)
    return None


def runtime_library(build: Build, cuda: int) -> Path:
    """The DSL's static launch library for this CUDA version."""
    try:
        import cutlass
        import nvidia_cutlass_dsl
    except ImportError:
        raise KernelUnavailableError(
            "the CuTe DSL is not installed. Install 'nvidia-cutlass-dsl[cu13]>=4.8,<4.10', or "
            "point CUTEGEMM_CACHE_DIR at a cache from `python -m cutegemm.precompile`.",
            build,
        ) from None
    flavour = cutlass.CUDA_VERSION.major  # the newest installed one that the driver can run
    if flavour != cuda:
        fix = "uninstall" if flavour > cuda else "install"
        raise KernelUnavailableError(
            f"CUDA {cuda} is wanted, but the CuTe DSL has loaded its CUDA {flavour} compiler. "
            f"Use a torch built for CUDA {flavour}, or {fix} nvidia-cutlass-dsl-libs-cu13.",
            build,
        )
    return Path(nvidia_cutlass_dsl.__path__[0], f"cu{cuda}/lib/libcuda_dialect_runtime_static.a")
