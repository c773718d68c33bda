"""Compiles the kernels, with no GPU, and reads what given out."""

import os
import re
import subprocess
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch

import cutegemm
from cutegemm.core.build import torch_cuda
from cutegemm.core.gemm import Experts, LowRank
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice
from cutegemm.dispatch.shape import Shape
from cutegemm.jit.compiler import compile_library
from cutegemm.sm90 import attention, decode
from cutegemm.tools.cases import example, problem_of

needs_dsl = pytest.mark.skipif(not find_spec("cutlass"), reason="needs the CuTe DSL")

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
    """Triton's copy of this tool may be too old for the newest targets."""
    tool = next(
        file for file in metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump"
    )
    path = os.pathsep.join([str(tool.locate().parent), os.environ["PATH"]])  # for nvdisasm
    command, environment = [tool.locate(), flag, cubin], os.environ | {"PATH": path}
    return subprocess.run(command, capture_output=True, text=True, env=environment).stdout


def compiled(build, folder):
    compile_library(build, torch_cuda(), folder)
    (cubin,) = folder.glob("*.cubin")
    sass = dump(cubin, "-sass")
    assert f"code for {build.target}" in sass
    assert not re.search(r"\b(STL|LDL)\b", sass), "registers spill"
    return cubin, sass


@needs_dsl
@pytest.mark.parametrize(("formats", "build"), list(sm90_builds()))
def test_sm90_machine_code(formats, build, tmp_path):
    cubin, sass = compiled(build, tmp_path)
    assert re.search(MMAS[formats], sass)
    assert "UTMALDG" in sass
    assert "UTMASTG" in sass
    # When ptxas gives up on the pipeline, every wgmma is waited for on its own.
    assert len(re.findall(r"GMMA.*gsb0", sass)) < len(re.findall(r"GMMA", sass))
    if "USETMAXREG" in sass:  # with fewer registers at launch, the consumers would wait forever
        registers = int(re.search(r"REG:(\d+)", dump(cubin, "-res-usage"))[1])
        assert registers == build.spec.launch_registers


def other_sm90_builds():
    plain, weights = (
        problem_of(Shape(m, 4096, 4096, "bf16", b)) for m, b in ((8192, "bf16"), (1, "nvfp4"))
    )
    extensions = {"low_rank": LowRank(16, True)}, {"experts": Experts(8, (4096 * 4096, 0, 0))}
    problems = weights, *(replace(plain, **each) for each in extensions)
    yield from (choice.choose(problem, NAMED["H100"]).builds()[0] for problem in problems)
    yield from (attention.build("bfloat16", qk, NAMED["H100"]) for qk in (None, "int8"))
    for each in (("float16", "float16", 2), ("bfloat16", "float8_e4m3fn", 1)):
        yield decode.build(decode.Variant(*each), NAMED["H100"])


@needs_dsl
@pytest.mark.parametrize("build", list(other_sm90_builds()), ids=lambda build: build.name)
def test_the_other_sm90_kernels(build, tmp_path):
    _, sass = compiled(build, tmp_path)
    if build.name == "sm90.gemv":
        assert "HMMA.16816.F32.BF16" in sass
    elif build.name == "sm90.decode":
        assert sass.count("HMMA.16816.F32 ") == 16
    else:
        assert len(re.findall(r"GMMA.*gsb0", sass)) < len(re.findall(r"GMMA", sass))
    # With no second GPU at hand, this shows that a launch moves to its tensors' device.
    assert b"cudaSetDevice" in (tmp_path / "kernel.o").read_bytes()


# The MMA for each format: on sm80 and its kin, on sm100, and on sm120.
WIDENED = r"HMMA\.16816\.F32"
OTHER_MMAS = {
    "bf16": (r"HMMA\.16816\.F32\.BF16", "UTCHMMA", r"HMMA\.16816\.F32\.BF16"),
    "fp16": (r"HMMA\.16816\.F16", "UTCHMMA", r"HMMA\.16816\.F16"),  # with accumulate="fp16"
    "int8_row": (r"IMMA\.16832\.S8", "UTCIMMA", r"IMMA\.16832\.S8"),
    "fp8_row": (r"QMMA\.16832\.F32\.E4M3", "UTCQMMA", r"QMMA\.SF"),
    "fp8_block": (r"QMMA\.16832\.F32\.E4M3", "UTCQMMA", r"QMMA\.SF"),
    "mxfp8": (WIDENED, r"(?s)UTCCP.*UTCQMMA", r"QMMA\.SF"),
    "mxfp4": (WIDENED, r"(?s)UTCCP.*UTCOMMA(\.2CTA)? ", r"OMMA\.SF\S*\.E8"),
    "nvfp4": (WIDENED, r"(?s)UTCCP.*UTCOMMA\S*\.(4X|BLOCK16)", r"OMMA\.SF\S*\.UE4M3\.4X"),
    "bf16:nvfp4": (WIDENED, None, WIDENED),
    "bf16:fp8_block": (WIDENED, None, WIDENED),
    "fp16:mxfp4": (WIDENED, None, WIDENED),
}
DATA_PATHS = {
    "sm80": ("LDGSTS", "LDSM"),
    "sm100": ("UTMALDG", "LDTM", "UTMASTG"),
    "sm120": ("UTMALDG", "LDSM"),
}
GPUS = NAMED | {"Thor": replace(NAMED["B200"], name="Thor", arch="sm110", sms=20)}
# For each GPU: formats in every config, then formats in the best one. `-m slow` has the rest.
COMPILED = {
    "A100": ("bf16 bf16:nvfp4", "fp16 int8_row nvfp4 bf16:fp8_block fp16:mxfp4"),
    "A10": ("", "bf16 bf16:nvfp4"),
    "RTX4090": ("fp8_block", "fp8_row"),
    "B200": ("bf16 fp8_block nvfp4", "int8_row fp8_row mxfp8 mxfp4"),
    "B300": ("", "bf16 nvfp4 int8_row bf16:nvfp4"),
    "Thor": ("", "int8_row mxfp4"),
    "RTX5090": ("bf16 fp8_block nvfp4", "int8_row fp8_row mxfp8 mxfp4 bf16:nvfp4 fp16:mxfp4"),
    "GB10": ("", "bf16 nvfp4"),
}


def other_plans():
    bias = torch.empty(4096, dtype=torch.bfloat16, device="meta")
    for gpu, (every, best) in COMPILED.items():
        for formats in (every + " " + best).split():
            operands = example(formats, 4096, 4096, 4096, "meta")
            accumulate = "fp16" if formats == "fp16" else "fp32"
            first = cutegemm.explain(*operands, bias=bias, accumulate=accumulate, gpu=GPUS[gpu])
            for plan in choice.plans(first.problem, first.gpu, first.kernel.split(".")[0]):
                marks = [] if plan == first or formats in every.split() else [pytest.mark.slow]
                if plan.config.split_k == 1:
                    name = f"{gpu} {formats} {plan.config}"
                    yield pytest.param(formats, plan, id=name, marks=marks)


@pytest.fixture
def shared_bytes(monkeypatch):
    """Gives the most shared memory that any kernel compiled in this test has asked for."""
    from cutlass import cute
    from cutlass.memory import SmemAllocator

    totals = {}

    def watch(name, count):
        allocate = getattr(SmemAllocator, name)

        def watched(self, dtype, size, **options):
            start = totals.get(self, 0)
            start += -start % options.get("byte_alignment", dtype.width // 8)
            totals[self] = start + count(size) * dtype.width // 8
            return allocate(self, dtype, size, **options)

        monkeypatch.setattr(SmemAllocator, name, watched)

    watch("allocate_array", int)
    watch("allocate_tensor", cute.cosize)
    return lambda: max(totals.values())


@needs_dsl
@pytest.mark.parametrize(("formats", "plan"), list(other_plans()))
def test_machine_code_for_other_gpus(formats, plan, tmp_path, shared_bytes):
    *widen, build = plan.builds()
    folder = plan.kernel.split(".")[0]
    _, sass = compiled(build, tmp_path)
    assert re.search(OTHER_MMAS[formats][list(DATA_PATHS).index(folder)], sass)
    assert all(name in sass for name in DATA_PATHS[folder])
    assert ("2CTA" in sass) == ("pair" in str(plan.config))
    # The driver keeps 1 KiB of an SM's shared memory for each CTA.
    least, most = build.spec.stages * build.spec.stage_bytes, 1024 * (plan.gpu.shared_kib + 1)
    assert least < shared_bytes() <= most // plan.config.resident - 1024
    for other in widen:
        (tmp_path / "widen").mkdir()
        compiled(other, tmp_path / "widen")
