"""Compiles the kernels, with no GPU, and reads what came out."""

import re
import subprocess
from importlib.util import find_spec

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import cutegemm
from cutegemm.dispatch import choice
from cutegemm.jit.build import torch_cuda
from cutegemm.jit.compiler import compile_library
from cutegemm.measure.cases import example
from cutegemm.ops.arguments import check
from cutegemm.triton_fallback import gemm, gemm_kernel

MMAS = {
    "bf16": r"HGMMA\.64x\d+x16\.F32\.BF16 R\d+, gdesc",
    "fp8_row": r"QGMMA\.64x\d+x32\.F32\.E4M3\.E4M3",
    "fp8_block": r"QGMMA\.64x\d+x32\.F32\.E4M3\.E4M3",
    "int8_row": r"IGMMA\.64x\d+x32\.S8\.S8",
    "bf16:nvfp4": r"HGMMA\.64x\d+x16\.F32\.BF16 R\d+, R\d+, gdesc",  # fed from registers
}


def sm90_builds():
    """Every config of the main formats. Bias makes the epilogue's registers tightest."""
    bias = torch.empty(1024, dtype=torch.bfloat16, device="meta")
    for formats in MMAS:
        plan = cutegemm.explain(*example(formats, 1024, 1024, 1024, "meta"), bias=bias, gpu="H100")
        for other in choice.plans(plan.problem, plan.gpu, "sm90"):
            if other.config.split_k == 1:
                yield pytest.param(formats, other.builds()[0], id=f"{formats} {other.config}")


def dump(cubin, flag):
    command = [triton.knobs.nvidia.cuobjdump.path, flag, cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(not find_spec("cutlass"), reason="needs the CuTe DSL")
@pytest.mark.parametrize(("formats", "build"), list(sm90_builds()))
def test_sm90_machine_code(formats, build, tmp_path):
    compile_library(build, torch_cuda(), tmp_path)
    (cubin,) = tmp_path.glob("*.cubin")
    sass = dump(cubin, "-sass")
    assert re.search(MMAS[formats], sass)
    assert "UTMALDG" in sass
    assert "UTMASTG" in sass
    assert not re.search(r"\b(STL|LDL)\b", sass), "registers spill"
    # When ptxas gives up on the pipeline, every wgmma is waited for on its own.
    assert len(re.findall(r"GMMA.*gsb0", sass)) < len(re.findall(r"GMMA", sass))
    if "USETMAXREG" in sass:  # with fewer registers at launch, the consumers would wait forever
        registers = int(re.search(r"REG:(\d+)", dump(cubin, "-res-usage"))[1])
        assert registers == build.spec.launch_registers


@pytest.mark.parametrize(
    ("target", "mma"),
    [
        (("cuda", 80, 32), "mma.sync"),
        (("cuda", 90, 32), "wgmma"),
        (("hip", "gfx942", 64), "v_mfma"),
    ],
    ids=["sm80", "sm90", "gfx942"],
)
@pytest.mark.parametrize("formats", ["int8", "fp8_block", "nvfp4", "fp16:mxfp8", "bf16:int8_row"])
def test_the_triton_kernel_compiles(formats, target, mma):
    a, b = example(formats, 100, 200, 320, "meta")
    checked = check(a, b)
    config = cutegemm.explain(a, b, gpu="A100").config
    out = torch.empty(0, dtype=checked.dtype, device="meta")
    kernel, values = gemm_kernel.gemm, [out, *map(gemm.as_argument, checked.inputs)]
    given = dict(zip(kernel.arg_names, values, strict=False))
    given |= gemm.arguments(checked.problem, config)
    constants = {name: x for name, x in given.items() if name.isupper() or x is None}
    signature = {
        name: "constexpr" if name in constants else triton.runtime.jit.mangle_type(given[name])
        for name in kernel.arg_names
    }
    constants |= {name: given[name] for name, kind in signature.items() if kind == "constexpr"}
    compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget(*target))
    assert mma in compiled.asm["ptx" if target[0] == "cuda" else "amdgcn"]
