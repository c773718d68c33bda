"""Compiles a CuTe kernel with no GPU, and disassembles it."""

import os
import re
import subprocess
from importlib import metadata
from importlib.util import find_spec

import pytest

from cutegemm import quantize
from cutegemm.core.build import torch_cuda
from cutegemm.jit.compiler import compile_library
from cutegemm.tools.cases import example

has_disassembler = any(metadata.distributions(name="nvidia-cuda-cuobjdump"))
needs_dsl = pytest.mark.skipif(not find_spec("cutlass"), reason="needs the CuTe DSL")


def operands_on_meta(formats, m, n, k):
    """`formats` is as the commands take it, and may be followed by " swizzled"."""
    formats, _, layout = formats.partition(" ")
    a, b = example(formats, m, n, k, "meta")
    if layout:
        a, weight = (quantize(x.dequantize(), x.format, layout=layout) for x in (a, b.T))
        return a, weight.T
    return a, b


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
    if not has_disassembler:
        pytest.skip("needs nvidia-cuda-cuobjdump, from the extra `test`")
    library = compile_library(build, torch_cuda(), folder)
    needed = subprocess.check_output(["nm", "-Du", library], text=True)
    assert "CuteDSL" not in needed, "it would not load without the DSL's shared runtime"
    (cubin,) = folder.glob("*.cubin")
    sass = dump(cubin, "-sass")
    assert f"code for {build.target}" in sass
    assert not re.search(r"\b(STL|LDL)\b", sass), "registers spill"
    return cubin, sass
