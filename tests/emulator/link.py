"""Builds a Blackwell kernel into a library that runs on Hopper. This needs nvcc, but no GPU."""

import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from hashlib import sha256
from pathlib import Path

import torch

from cutegemm.jit import compiler
from cutegemm.jit.compiler import compile_library
from emulator.lower import lower

HERE = Path(__file__).parent
ARCH = "-arch=sm_90a"
WRAPPED = "cudaLibraryLoadData", "cudaLaunchKernelExC"
SCRATCH_BYTES = 192 * 2**20


@cache
def scratch():
    """The GPU memory that stands for tensor memory. loader.c gives each kernel its address."""
    memory = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device="cuda")
    os.environ["EMULATOR_SCRATCH"] = str(memory.data_ptr())
    return memory


def version():
    """Changes with the emulator's code, so that its builds can be kept apart."""
    files = sorted(file for file in HERE.iterdir() if file.suffix in (".py", ".c", ".cuh"))
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def compile_emulated(build, cuda, folder):
    """Stands in for `compile_library`, and starts from the files that it leaves."""
    library = compile_library(build, cuda, folder)
    (ptx,) = (file.read_text() for file in folder.glob("*.ptx"))
    headers = ("tensor_mma", "pair_loads") if "tcgen05" in ptx else ("pair_loads", "warp_mma")
    declarations, code = software(headers, 80 if "setmaxnreg" in ptx else 128)
    (folder / "software.cubin").write_bytes(code)
    (folder / "lowered.ptx").write_text(declarations + lower(ptx))
    run(
        folder, toolkit() / "bin/ptxas", ARCH, "-c", "-O1", "lowered.ptx", "-o", "kernel.part.cubin"
    )
    parts = "kernel.part.cubin", "software.cubin"
    run(folder, toolkit() / "bin/nvlink", ARCH, *parts, "-o", "lowered.cubin")

    parameters = re.findall(r"\.param[^,)]*", re.search(r"\.entry[^)]*\)", ptx)[0])
    maps = "".join(f"{i}," for i, x in enumerate(parameters) if re.search(r"64 .*\[128\]", x))
    run(
        folder, "gcc", f"-DTENSOR_MAPS={maps}", f"-I{toolkit()}/include", HERE / "loader.c",
        *compiler.link_arguments(), compiler.runtime_library(build, cuda),
        *(f"-Wl,--wrap={name}" for name in WRAPPED), "-o", library,
    )  # fmt: skip
    return library


@cache
def software(headers, registers):
    """The software instructions: PTX that declares them, and their machine code."""
    with tempfile.TemporaryDirectory() as folder:
        source, tools = Path(folder, "software.cu"), toolkit() / "bin"
        source.write_text("".join(f'#include "{HERE / name}.cuh"\n' for name in headers))
        run(folder, tools / "nvcc", "-ptx", "-rdc=true", "-arch=compute_90a", "-w", source)
        ptx, cubin = source.with_suffix(".ptx"), source.with_suffix(".cubin")
        # With more registers, the warps of an sm100 kernel would not fit on an SM.
        run(folder, tools / "ptxas", ARCH, "-c", f"-maxrregcount={registers}", ptx, "-o", cubin)
        text = ptx.read_text()
        lines = re.findall(r"(?m)^\.(?:version|target|address_size) .*", text)
        lines += [f".extern {head};" for head in re.findall(r"\.visible (\.func[^{;]*)\{", text)]
        return "\n".join(lines) + "\n", cubin.read_bytes()


def toolkit():
    if not (nvcc := shutil.which("nvcc")):
        raise FileNotFoundError("The emulator needs CUDA 13's nvcc. Put it on PATH.")
    beside = Path(nvcc).resolve().parents[1]
    return beside if (beside / "include/cuda_runtime_api.h").exists() else Path("/usr/local/cuda")


def run(folder, *command):
    subprocess.run(list(map(str, command)), cwd=folder, check=True)
