"""The machine code of Hopper's kernels. This needs no GPU."""

import re
from dataclasses import replace

import pytest
import torch
from machine_code import compiled, dump, needs_dsl

import cutegemm
from cutegemm.core.attention import AttentionProblem, DecodeProblem
from cutegemm.core.gemm import Experts, LowRank
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice
from cutegemm.dispatch.shape import Shape
from cutegemm.tools.cases import example, problem_of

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
        plans = choice.plans(plan.problem, plan.gpu, "sm90")
        plans = [x for x in plans if x.config == x.config.compiled]
        for i, other in enumerate(plans):
            marks = [pytest.mark.slow] * (i % 2)  # CI has time for half of them
            yield pytest.param(
                formats, other.builds()[0], id=f"{formats} {other.config}", marks=marks
            )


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
    block, residual = problem_of(Shape(4096, 8192, 4096, "fp8_group", "fp8_block")), plain.a
    problems += (
        replace(block, activation="swiglu", out_format="fp8_group", out_dtype="float8_e4m3fn"),
        replace(block, residual=replace(residual, strides=(8192, 1))),
        problem_of(Shape(4096, 8192, 4096, "fp8_row", "mxfp4", options="fast_sums")),
        replace(block, m=1, unquantized_a=plain.a),
        replace(problem_of(Shape(4096, 4096, 4096, "fp32", "fp32", "float32")), tf32=True),
    )
    problems += tuple(AttentionProblem("bfloat16", 128, qk) for qk in (None, "int8"))
    problems += (AttentionProblem("bfloat16", 256, group=4),)
    # These batches get two CTAs on an SM, and one.
    for dtype, cache, batch in (("float16", "float16", 80), ("bfloat16", "float8_e4m3fn", 132)):
        problems += (DecodeProblem(dtype, cache, 128, batch, 1, 8),)
    yield from (choice.choose(problem, NAMED["H100"]).builds()[-1] for problem in problems)


@needs_dsl
@pytest.mark.parametrize("build", list(other_sm90_builds()), ids=lambda build: build.name)
def test_the_other_sm90_kernels(build, tmp_path):
    _, sass = compiled(build, tmp_path)
    if build.name == "sm90.gemv":
        assert "HMMA.16816.F32.BF16" in sass
    elif build.name == "sm90.decode":
        assert sass.count("HMMA.16816.F32 ") == 2 * 16  # a CTA can take two slots
    else:
        assert len(re.findall(r"GMMA.*gsb0", sass)) < len(re.findall(r"GMMA", sass))
    # With no second GPU at hand, this shows that a launch moves to its tensors' device.
    assert b"cudaSetDevice" in (tmp_path / "kernel.o").read_bytes()


@needs_dsl
@pytest.mark.parametrize(
    ("group_size", "symmetric", "rows"), [(32, False, 1), (64, True, 1), (32, True, 13)]
)
def test_the_gemv_loads_small_groups_a_chunk_ahead(group_size, symmetric, rows, tmp_path):
    x, weight = (torch.empty(m, 4096, dtype=torch.float16, device="meta") for m in (rows, 4096))
    weight = cutegemm.quantize(weight, "int4_group", group_size=group_size, symmetric=symmetric)
    plan = cutegemm.explain(x, weight.T, gpu="H100", kernel="sm90.gemv")
    _, sass = compiled(plan.builds()[-1], tmp_path)
    assert sass.index("LDSM") < sass.rindex("LDGSTS") < sass.index("HMMA")
