"""The machine code of the kernels for GPUs other than Hopper. This needs no GPU."""

import re
from dataclasses import replace

import pytest
import torch
from machine_code import compiled, needs_dsl, operands_on_meta, others_for_each_mma

import cutegemm
from cutegemm.core.attention import DecodeProblem
from cutegemm.core.gemm import LowRank
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice
from cutegemm.dispatch.shape import Shape
from cutegemm.tools.cases import example, format_pair, problem_of

# The MMA for each format: on sm80 and its kin, on sm100, and on sm120.
DEQUANTIZED, TRANSFORMED = r"HMMA\.16816\.F32", r"UTCHMMA tmem"
OTHER_MMAS = {
    "bf16": (r"HMMA\.16816\.F32\.BF16", "UTCHMMA", r"HMMA\.16816\.F32\.BF16"),
    "fp16": (r"HMMA\.16816\.F16", "UTCHMMA", r"HMMA\.16816\.F16"),  # with accumulate="fp16"
    "int8_row": (r"IMMA\.16832\.S8", "UTCIMMA", r"IMMA\.16832\.S8"),
    "fp8_row": (r"QMMA\.16832\.F32\.E4M3", "UTCQMMA", r"QMMA\.SF"),
    "fp8_block": (r"QMMA\.16832\.F32\.E4M3", "UTCQMMA", r"QMMA\.SF"),
    "mxfp8": (DEQUANTIZED, r"(?s)UTCCP.*UTCQMMA", r"QMMA\.SF"),
    "mxfp4": (DEQUANTIZED, r"(?s)UTCCP.*UTCOMMA(\.2CTA)? ", r"OMMA\.SF\S*\.E8"),
    "nvfp4": (DEQUANTIZED, r"(?s)UTCCP.*UTCOMMA\S*\.(4X|BLOCK16)", r"OMMA\.SF\S*\.UE4M3\.4X"),
    "mxfp8:mxfp4": (DEQUANTIZED, r"(?s)UTCCP.*UTCQMMA tmem", r"QMMA\.SF"),
    "bf16:nvfp4": (DEQUANTIZED, TRANSFORMED, DEQUANTIZED),
    "bf16:fp8_block": (DEQUANTIZED, TRANSFORMED, DEQUANTIZED),
    "fp16:mxfp4": (DEQUANTIZED, TRANSFORMED, DEQUANTIZED),
}
DATA_PATHS = {
    "sm80": ("LDGSTS", "LDSM"),
    "sm100": ("UTMALDG", "LDTM", "UTMASTG"),
    "sm120": ("UTMALDG", "LDSM"),
}
# For each GPU: formats in every config, then formats in the best one. `-m slow` has the rest.
COMPILED = {
    "A100": ("bf16 bf16:nvfp4", "fp16 int8_row nvfp4 bf16:fp8_block fp16:mxfp4"),
    "A10": ("", "bf16 bf16:nvfp4"),
    "RTX4090": ("fp8_block", "fp8_row"),
    "B200": ("fp8_block", "bf16 nvfp4 int8_row fp8_row mxfp8 mxfp4 mxfp8:mxfp4 fp16:mxfp4"),
    "B300": ("", "bf16 nvfp4 int8_row bf16:nvfp4"),
    "Thor": ("", "int8_row mxfp4"),
    "RTX5090": ("fp8_block", "bf16 nvfp4 int8_row fp8_row mxfp8 mxfp8:mxfp4 bf16:nvfp4 fp16:mxfp4"),
    "GB10": ("", "bf16 nvfp4"),
}
# Dispatch avoids this tile. It stays because a released tuned table may name it.
SPILLS = "A100 fp16:mxfp4 128x128x128"


def other_plans():
    bias = torch.empty(4096, dtype=torch.bfloat16, device="meta")
    for gpu, (every, best) in COMPILED.items():
        for formats in (every + " " + best).split():
            operands = example(formats, 4096, 4096, 4096, "meta")
            accumulate = "fp16" if formats == "fp16" else "fp32"
            first = cutegemm.explain(*operands, bias=bias, accumulate=accumulate, gpu=NAMED[gpu])
            for plan in choice.plans(first.problem, first.gpu, first.kernel.split(".")[0]):
                marks = [] if plan == first or formats in every.split() else [pytest.mark.slow]
                if plan.config.split_k == 1:
                    name = f"{gpu} {formats} {plan.config}"
                    if name.startswith(SPILLS):
                        assert plan != first
                        marks.append(pytest.mark.xfail(reason="its registers spill", strict=True))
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
    *dequant, build = plan.builds()
    folder = plan.kernel.split(".")[0]
    _, sass = compiled(build, tmp_path)
    assert re.search(OTHER_MMAS[formats][list(DATA_PATHS).index(folder)], sass)
    reads_runs = getattr(build.spec, "run_k", 0)  # which are plain loads of whole words
    assert all(("LDS." if reads_runs and x == "LDSM" else x) in sass for x in DATA_PATHS[folder])
    assert ("2CTA" in sass) == ("pair" in str(plan.config))
    # The driver keeps 1 KiB of an SM's shared memory for each CTA.
    least, most = build.spec.stages * build.spec.stage_bytes, 1024 * (plan.gpu.shared_kib + 1)
    assert least < shared_bytes() <= most // plan.config.ctas_per_sm - 1024
    for other in dequant:
        (tmp_path / "dequant").mkdir()
        compiled(other, tmp_path / "dequant")


# The most other instructions for each MMA, in the main loop of dispatch's choice at N = K = 8192.
BUDGETS = [
    ("A100", "bf16", 4096, 2.3),
    ("A100", "bf16:nvfp4", 1, 28),
    ("A100", "int4_group", 32, 12),
    ("RTX4090", "int4_group", 12, 9.5),
    ("RTX4090", "fp8_block", 4096, 10),
    ("RTX5090", "bf16", 4096, 1.2),
    ("RTX5090", "nvfp4", 4096, 2),
    ("RTX5090", "nvfp4 swizzled", 4096, 2.3),
    ("RTX5090", "fp16:nvfp4", 4096, 2.2),
    ("B200", "bf16", 4096, 12),
    ("B200", "bf16:nvfp4", 64, 9),
    ("B200", "nvfp4 swizzled", 4096, 28),
]


@needs_dsl
@pytest.mark.parametrize(("gpu", "formats", "m", "budget"), BUDGETS)
def test_the_main_loop_keeps_to_its_budget(gpu, formats, m, budget, tmp_path):
    build = cutegemm.explain(*operands_on_meta(formats, m, 8192, 8192), gpu=gpu).builds()[-1]
    _, sass = compiled(build, tmp_path)
    assert others_for_each_mma(sass) <= budget
    assert "swizzled" not in formats or "LDGSTS" not in sass, "TMA is to load the scales"


@needs_dsl
@pytest.mark.parametrize("gpu", ["B200", "RTX5090"])
@pytest.mark.parametrize(
    ("formats", "m", "source", "budgets"),  # on sm120: without that `cvt`, and with it
    [
        ("bf16:nvfp4", 4096, "E2M1", (2.7, 1.9)),
        ("bf16:mxfp4", 64, "E2M1", (5.5, 3.6)),
        ("bf16:mxfp8", 4096, "E4M3", (3.1, 2.2)),
    ],
)
def test_blackwell_converts_straight_to_bf16(gpu, formats, m, source, budgets, tmp_path):
    from cutegemm.common.device.dequant import HAS_BF16_CVT

    build = cutegemm.explain(*operands_on_meta(formats, m, 8192, 8192), gpu=gpu).builds()[-1]
    _, sass = compiled(build, tmp_path)
    assert (f"F2FP.BF16.{source}" in sass) == HAS_BF16_CVT
    assert gpu == "B200" or others_for_each_mma(sass) <= budgets[HAS_BF16_CVT]


@needs_dsl
@pytest.mark.parametrize("gpu", ["A100", "B200", "RTX5090"])
@pytest.mark.parametrize("name", ["grouped_weight_only", "low_rank", "decode"])
def test_moe_lora_and_decode_have_native_kernels(gpu, name, tmp_path):
    experts = Shape(4096, 1536, 2048, *format_pair("bf16:mxfp4"), options="experts128 top8 gated")
    problem = {
        "grouped_weight_only": problem_of(experts),
        "low_rank": replace(problem_of(Shape(4096, 4096, 4096)), low_rank=LowRank(16, True)),
        "decode": DecodeProblem("bfloat16", "bfloat16", 128, 16, 8, 4),
    }[name]
    plan = choice.choose(problem, NAMED[gpu])
    assert re.fullmatch(rf"sm(80|100|120)\.{name}", plan.kernel)
    assert "MMA" in compiled(plan.builds()[-1], tmp_path)[1]


@needs_dsl
@pytest.mark.parametrize("gpu", ["A100", "B200", "RTX5090"])
def test_a_batch_with_every_part_of_the_epilogue_has_no_spills(gpu, tmp_path):
    a, weights, residual = (
        torch.empty(4, *shape, dtype=torch.bfloat16, device="meta")
        for shape in ((2048, 4096), (8192, 4096), (2048, 4096))
    )
    options = {"activation": "swiglu", "residual": residual, "out_format": "mxfp8"}
    build = cutegemm.explain(a, weights.mT, gpu=gpu, **options).builds()[-1]
    assert "MUFU.EX2" in compiled(build, tmp_path)[1]
    assert build.spec.out_format == (None if gpu == "A100" else "mxfp8")


def memory_bound_plans():
    x = torch.empty(2, 8, 2, 128, dtype=torch.bfloat16, device="meta")
    caches, lengths = [x.to(torch.float8_e4m3fn)] * 2, x.new_empty(2, dtype=torch.int32)
    for gpu in ("A100", "RTX4090", "H100", "B200", "RTX5090"):
        has_fp8 = NAMED[gpu].has_fp8
        for name in ["int8_row", *["fp8_group", "mxfp8"] * has_fp8]:
            yield cutegemm.explain(cutegemm.quantize, x, name, gpu=gpu)
        table, out_format = x.new_empty(1, 8, 128), "fp8_group" if has_fp8 else "int8_row"
        yield cutegemm.explain(cutegemm.rms_norm, x, x[0, 0, 0], out_format=out_format, gpu=gpu)
        yield cutegemm.explain(cutegemm.rotate, x, x, cutegemm.Rotary(table, table), gpu=gpu)
        yield cutegemm.explain(
            cutegemm.append_kv, x, x, *(caches if has_fp8 else (x, x)), lengths, gpu=gpu
        )


@needs_dsl
@pytest.mark.parametrize(
    "plan", list(memory_bound_plans()), ids=lambda x: f"{x.gpu.name} {x.problem}"
)
def test_memory_bound_kernels_load_16_bytes_at_a_time(plan, tmp_path):
    (build,) = plan.builds()
    assert re.search(r"LDG\.E\S*\.128", compiled(build, tmp_path)[1])
