"""SentryWard looks for races and deadlocks in the sm100 PTX, which the emulator cannot see."""

import json
import re
from dataclasses import replace
from itertools import accumulate
from operator import mul

import pytest
from machine_code import operands_on_meta

import cutegemm
from cutegemm.common.host.grid import plan_grid, raster_group
from cutegemm.core.build import torch_cuda
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice
from cutegemm.jit.compiler import compile_library

pytest.importorskip("cutlass")
sentryward = pytest.importorskip("sentryward")

# One CTA or one pair takes all the tiles, so that stages and accumulators are used again.
CASES = {
    "one CTA": ("bf16", "128x64x64", (128, 192, 192)),
    "pair": ("int8_row", "128x128x128 pair", (256, 384, 384)),
    "FP32 scales": ("fp8_block", "128x16x128 swapped", (16, 384, 640)),
    "MX scales": ("mxfp4", "128x64x256", (128, 256, 512)),
    "swizzled scales in a pair": ("nvfp4 swizzled", "128x128x256 pair", (256, 256, 512)),
}
SLOW_CASES = {
    "a transformed weight": ("bf16:nvfp4", "128x64x128 swapped", (64, 256, 768)),
    "a transformed weight with FP32 scales": (
        "bf16:fp8_block",
        "128x64x128 swapped",
        (64, 256, 768),
    ),
    "MXFP4 widened for MXFP8": ("mxfp8:mxfp4", "128x64x128 swapped", (64, 256, 768)),
    "FP32 scales in a pair": ("fp8_block", "128x128x128 pair", (256, 384, 384)),
    "NVFP4 scales in a pair": ("nvfp4", "128x128x256 pair", (256, 256, 1024)),
    "accumulators that overlap": ("mxfp8", "128x256x128 pair", (256, 768, 256)),
}


def plan_of(formats, config, shape):
    gpu = replace(NAMED["B200"], sms=2 if "pair" in config else 1)
    problem = cutegemm.explain(*operands_on_meta(formats, *shape), gpu=gpu).problem
    return next(plan for plan in choice.plans(problem, gpu) if str(plan.config) == config)


def without_unused_scalars(ptx):
    """DSL 4.9 drops these parameters itself, and 4.8 keeps them."""

    def if_used(declaration):
        return declaration[0] if len(re.findall(rf"{declaration[1]}\b", ptx)) > 1 else ""

    return re.sub(r",\s+\.param \.u\d+ (\w+)", if_used, ptx)


def readable(ptx):
    """The same PTX, in the forms that the verifier can follow addresses through."""
    maps = re.findall(r"cvta\.param\.u64\s+(%\w+), (%\w+)", ptx)
    for (whole, parameter), (edge, _) in (maps[:2], maps[2:4]):  # these shapes have no edge
        either = rf"selp\.b64\s+(%\w+), ({whole}, {edge}|{edge}, {whole}), %\w+;"
        ptx = re.sub(either, rf"mov.b64 \1, {parameter};", ptx)
    ptx = re.sub(r"prefetch\.tensormap.*", "", ptx)
    split = r"{ .reg .b32 t; mul.lo.s32 t, \2, \3; add.s32 \1, \4, t; }"
    return re.sub(r"mad\.lo\.s32\s+(%\w+), ([^,]+), ([^,]+), ([^;]+);", split, ptx.rstrip("\0"))


def launch_of(plan):
    """The launch in the verifier's format, with only the parameters that are used."""
    problem, spec = plan.problem, plan.builds()[0].spec
    order, grid = -1 if plan.config.swap_ab else 1, plan_grid(problem, plan.config, plan.gpu)
    maps, scalars = [], []
    for i, (operand, rows) in enumerate([(problem.a, problem.m), (problem.b, problem.n)][::order]):
        kind, size = ("bf16", 2) if operand.bits == 16 else ("u8", 1)
        box = [
            min(spec.tile[2] * operand.bits // 8, 128) // size,
            spec.tile[i] // (spec.cluster_size if i else 1),
        ]
        maps += 2 * [(kind, [problem.k * operand.bits // 8 // size, rows], box, size)]
        scalars.append(("u32", rows))
        if spec.tma_scales:
            scalars += [("pointer", None)] * operand.global_scale
            continue
        if operand.scale:
            scalars += [("u64", n) for n in operand.scale.strides[: 2 if operand.group else 1]]
        scalars += [("pointer", None)] * (bool(operand.scale) + operand.global_scale)
    maps.append(("bf16", [problem.n, problem.m], [spec.store_buffers[1], 16][::order], 2))
    scalars += [("u32", problem.k), ("u32", raster_group(problem, plan.config, plan.gpu))]

    maps = dict(enumerate(maps))
    for i, rows in enumerate((problem.m, problem.n)[::order] if spec.tma_scales else ()):
        shape = [128, problem.k // spec.scale_word_k, rows // 128]
        maps[6 + i] = "u32", shape, [128, spec.stage_scale_words, spec.tile[i] // 128], 4
    scalars = dict(enumerate(scalars, len(maps) + 1))

    pointers = [i for i, (kind, _) in scalars.items() if kind == "pointer"]
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": [grid.ctas, 1, 1], "block_dim": [128 * len(spec.registers) or 448, 1, 1],
            "cluster_dim": [spec.cluster_size, 1, 1], "dynamic_shared_bytes": 227 * 1024,
        },
        "declarations": [
            *({"parameter": i, "type": "tensor_map", "object": f"x{i}"} for i in maps),
            *({"parameter": i, "type": "pointer", "space": "global", "object": f"x{i}"}
              for i in pointers),
        ],
        "arguments": [
            {"parameter": 5, "offset": 0, "type": "u32", "value": problem.m},
            {"parameter": 5, "offset": 4, "type": "u32", "value": problem.n},
            *({"parameter": i, "type": kind, "value": value}
              for i, (kind, value) in scalars.items() if i not in pointers),
        ],
        "tma_descriptors": [
            {
                "parameter": i, "object": f"x{i}", "element_type": kind, "rank": len(shape),
                "global_shape": shape, "box_shape": box,
                "global_strides_bytes": [size * x for x in accumulate(shape[:-1], mul)],
                "swizzle": "none" if i > 5 else f"{box[0] * size}B", "interleave": "none",
                "oob_fill": "zero", "element_strides": [1] * len(shape), "base_byte_offset": 0,
            }
            for i, (kind, shape, box, size) in maps.items()
        ],
    }  # fmt: skip


def verify(plan, folder, without=None):
    compile_library(plan.builds()[0], torch_cuda(), folder)
    ptx = readable(without_unused_scalars(next(folder.glob("*.ptx")).read_text()))
    assert without is None or without in ptx
    (folder / "checked.ptx").write_text(ptx.replace(without, "") if without else ptx)
    (folder / "launch.json").write_text(json.dumps(launch_of(plan)))
    return sentryward.verify(folder / "checked.ptx", input=folder / "launch.json")


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)]
)
def test_no_race_and_no_deadlock(case, tmp_path):
    report = verify(plan_of(*(CASES | SLOW_CASES)[case]), tmp_path)
    assert report["result"] == "race_free", report["diagnostics"][:3]


def test_a_missing_wait_is_found(tmp_path):
    report = verify(plan_of(*CASES["one CTA"]), tmp_path, "tcgen05.wait::ld.sync.aligned;")
    assert report["result"] == "potential_race"
