"""Compiles a CuTe kernel with no GPU, and disassembles it."""

import os
import re
import subprocess
from importlib import metadata
from importlib.util import find_spec

import pytest

from cutegemm.core.build import torch_cuda
from cutegemm.jit.compiler import compile_library

needs_dsl = pytest.mark.skipif(not find_spec("cutlass"), reason="needs the CuTe DSL")


def dump(cubin, flag):
    """Triton's copy of this tool may be too old for the newest targets."""
    tool = next(
        file for file in metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump"
    )
    path = os.pathsep.join([str(tool.locate().parent), os.environ["PATH"]])  # for nvdisasm
    command, environment = [tool.locate(), flag, cubin], os.environ | {"PATH": path}
    return subprocess.run(command, capture_output=True, text=True, env=environment).stdout


def others_for_each_mma(sass):
    """In the innermost loop that has MMAs. The count includes branches that are seldom taken."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+([^;]+);", sass)]
    jumps = ((re.search(r"BRA.*0x(\w+)", text), at) for at, text in code)
    loops = ([x for at, x in code if int(to[1], 16) <= at <= end] for to, end in jumps if to)
    loop = min((x for x in loops if any("MMA" in text for text in x)), key=len)
    return len(loop) / sum("MMA" in text for text in loop) - 1


def compiled(build, folder):
    compile_library(build, torch_cuda(), folder)
    (cubin,) = folder.glob("*.cubin")
    sass = dump(cubin, "-sass")
    assert f"code for {build.target}" in sass
    assert not re.search(r"\b(STL|LDL)\b", sass), "registers spill"
    return cubin, sass
