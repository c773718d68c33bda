"""Compiles the Triton kernels for GPUs that are not here, and reads what comes out."""

import re
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import cutegemm
from cutegemm import KernelUnavailableError
from cutegemm.core.attention import AttentionArgs, DecodeArgs, KvCache, RotateArgs, SoftmaxOptions
from cutegemm.core.gpu import NAMED, Gpu
from cutegemm.core.lora import Batch, LoraDownArgs, LoraUpBackwardArgs
from cutegemm.core.memory_bound import (
    Conv1dBackwardArgs,
    DequantizeArgs,
    GatedDeltaArgs,
    QuantizeArgs,
    QuantizeBothWaysArgs,
)
from cutegemm.core.moe import MoeSortProblem, MoeSumProblem
from cutegemm.core.norm import RmsNormArgs
from cutegemm.core.rotary import Rotary
from cutegemm.dispatch.registry import KERNELS
from cutegemm.dispatch.samples import sample
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.descriptors import RAW, find_format
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import as_quantized
from cutegemm.nn.prepare import prepare_weight
from cutegemm.ops.gemm.product import output_stages
from cutegemm.stages import QuantizeInput
from cutegemm.tools.cases import check_mm, example, gemm_args, problem_of
from cutegemm.triton_fallback.gemm.host import TritonGemm

slow = pytest.mark.slow
T4 = Gpu("Tesla T4", "nvidia", "sm75", 40, 64)


@pytest.fixture
def compiled(gpu, monkeypatch):
    """A launch only compiles its kernel for `gpu`, and adds its assembly to this list."""
    amd, found = gpu.vendor == "amd", []
    target = GPUTarget("hip", gpu.arch, 64) if amd else GPUTarget("cuda", gpu.capability, 32)
    backend = make_backend(target)

    def run(self, *arguments, grid, warmup, **named):
        bind = create_function_from_signature(self.signature, self.params, backend)
        options, *source = self._pack_args(backend, named, *bind(*arguments, **named))
        # A parameter that is annotated as a number keeps that type even when it is given None.
        absent = [name for name, x in zip(self.arg_names, arguments, strict=False) if x is None]
        assert [name for name in absent if source[0][name] != "constexpr"] == []
        kernel = triton.compile(ASTSource(self, *source), target, options.__dict__)
        assert kernel.metadata.shared <= 1024 * gpu.shared_kib
        assert named["enable_fp_fusion"]
        found.append(kernel.asm["amdgcn" if amd else "ptx"])

    monkeypatch.setattr(JITFunction, "run", run)
    return found


@pytest.fixture
def gpu(request):
    return (NAMED | {"T4": T4})[request.param]


def launch(args, gpu):
    problem = args.problem()
    KERNELS[f"triton_fallback.{problem.op}"].bind(problem, None, gpu)(args)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


MMAS = {
    "MI300X": {
        "bf16": "v_mfma_f32_16x16x16_bf16",
        "int8_row": "v_mfma_i32_16x16x32_i8",
        "fp8_block": "v_mfma_f32_16x16x32_fp8_fp8",
        "nvfp4": "v_mfma_f32_16x16x16_bf16",
        "fp16:mxfp8": "v_mfma_f32_16x16x16_f16",
        "int4_group": "v_mfma_f32_16x16x16_bf16",
    },
    "MI355X": {
        "bf16": "v_mfma_f32_16x16x32_bf16",
        "fp8_row": r"v_mfma\w*_f32_16x16x128_f8f6f4",
        "mxfp4": "v_mfma_scale_f32_16x16x128_f8f6f4",
        "bf16:int8_row": "v_mfma_f32_16x16x32_bf16",
        "bf16:mxfp4": "v_mfma_f32_16x16x32_bf16",
    },
    "A10": {"int8": r"mma\.sync.*s8", "fp8_block": r"mma\.sync.*bf16", "fp32": "fma"},
    "H100": {"fp8_row": r"wgmma.*e4m3", "nvfp4": r"wgmma.*bf16"},
    "B200": {"mxfp8:mxfp4": r"tcgen05\.mma.*block_scale"},
    "RTX5090": {"mxfp8": r"mma\.sync.*block_scale"},
}


@pytest.mark.parametrize(
    ("gpu", "formats"), [(gpu, name) for gpu in MMAS for name in MMAS[gpu]], indirect=["gpu"]
)
def test_the_gemm(gpu, formats, compiled):
    """The tile for many rows, then that for few, which splits K."""
    kernel = TritonGemm()
    for m in (4096, 8):
        checked = check_mm(*(operands := example(formats, m, 4096, 4128, "meta")))
        config = kernel.candidates(checked.problem, gpu)[0]
        out = torch.empty(checked.shape, dtype=checked.dtype, device="meta")
        fused = kernel.fused(checked.problem, config, gpu)
        kernel.bind(fused, config, gpu)(gemm_args(out, *operands))
    assert len(compiled) == 3
    assert re.search(MMAS[gpu.name][formats], compiled[0])


@pytest.mark.parametrize("gpu", ["MI300X"], indirect=True)
@pytest.mark.parametrize(("formats", "budget"), [("fp8_row", 5), ("fp8_block", 9)])
def test_gfx942_converts_nothing_for_a_layer(gpu, formats, budget, compiled):
    """The budget is of other vector instructions for each MFMA, the epilogue's included."""
    weight = prepare_weight(example(formats, 8, 4096, 4096, "meta")[1].T.parts, "auto", gpu)
    a = Operand.empty_like(x := empty(4096, 4096), QuantizeInput("auto").format_for(weight, gpu))
    launch(QuantizeArgs(a, x), gpu)
    operands = as_quantized(a), as_quantized(weight).T
    checked, kernel = check_mm(*operands), TritonGemm()
    kernel.bind(checked.problem, kernel.candidates(checked.problem, gpu)[0], gpu)(
        gemm_args(x, *operands)
    )
    others, mfmas = (len(re.findall(rf"\sv_{x}", compiled[1])) for x in ("(?!mfma)", "mfma"))
    assert others <= budget * mfmas
    assert "vgpr_spill_count: 0" in compiled[1]


@pytest.mark.parametrize("gpu", ["MI300X", "MI355X"], indirect=True)
@pytest.mark.parametrize("formats", ["bf16", "fp16", "int8_row", "fp8", "fp8_row", "fp8_block"])
def test_amds_tile_for_many_rows_has_no_spill_in_its_loop(gpu, formats, compiled):
    operands = example(formats, 4096, 8192, 4096, "meta")
    plan = cutegemm.explain(*operands, gpu=gpu)
    converts = gpu.arch == "gfx942" and "fp8" in formats
    assert [x.problem.as_fnuz for x in plan.steps] == [True, True] * converts
    TritonGemm().bind(plan.fused, plan.config, gpu)(gemm_args(empty(4096, 8192), *operands))
    main_loop = compiled[0][compiled[0].index("v_mfma") : compiled[0].rindex("v_mfma")]
    assert "scratch_" not in main_loop, plan.config


@pytest.mark.parametrize("gpu", ["A100", "MI355X", "B200", "RTX5090"], indirect=True)
@pytest.mark.parametrize("size", [128, pytest.param(64, marks=slow), pytest.param(256, marks=slow)])
def test_the_tiles_of_prefill_fit(gpu, size, compiled):
    q = empty(2, 512, 8, size)
    launch(AttentionArgs(q, q, q, q, 0.1, True), gpu)
    assert ("cp.async.bulk.tensor" in compiled[0]) == (gpu.capability >= 90)


@pytest.mark.parametrize("gpu", ["T4"], indirect=True)
@pytest.mark.parametrize("formats", ["int8", "int8_row"])
def test_a_t4_multiplies_int8_as_fp16(gpu, formats, compiled):
    for m in (4096, 8):
        plan = cutegemm.explain(*(operands := example(formats, m, 4096, 4128, "meta")), gpu=gpu)
        out = torch.empty(m, 4096, dtype=getattr(torch, plan.problem.out_dtype), device="meta")
        TritonGemm().bind(plan.fused, plan.config, gpu)(gemm_args(out, *operands))
    assert len(compiled) >= 2
    assert re.search(r"mma\.sync.*f16|fma\.rn", compiled[0])


def test_thor_is_told_which_triton_it_needs(monkeypatch):
    checked, kernel, gpu = check_mm(empty(64, 64), empty(64, 64)), TritonGemm(), NAMED["Thor"]
    old = SimpleNamespace(ptxas_blackwell=SimpleNamespace(version="12.9"))
    monkeypatch.setattr(triton.knobs, "nvidia", old)
    with pytest.raises(KernelUnavailableError, match=r"CUDA 12\.9.*triton>=3\.9"):
        kernel.bind(checked.problem, kernel.candidates(checked.problem, gpu)[0], gpu)


@pytest.mark.parametrize("gpu", ["MI300X", "H100"], indirect=True)
def test_a_long_sum_of_int8_keeps_its_mma(gpu, compiled):
    operands = example("int8_row", 4096, 4096, 2**17, "meta")
    checked, kernel = check_mm(*operands), TritonGemm()
    config = kernel.candidates(checked.problem, gpu)[0]
    kernel.bind(checked.problem, config, gpu)(gemm_args(empty(4096, 4096), *operands))
    assert re.search(r"v_mfma_i32|wgmma.*s8", compiled[0])


@pytest.mark.parametrize("gpu", ["MI300X", "A10", "H100"], indirect=True)
def test_a_gated_batch_and_quantising_both_ways(gpu, compiled):
    a, after = empty(3, 512, 256), output_stages(None, "swiglu_oai", empty(3, 512, 256))
    checked, kernel = check_mm(a, a.mT, after=after), TritonGemm()
    config = kernel.candidates(checked.problem, gpu)[0]
    kernel.bind(checked.problem, config, gpu)(
        gemm_args(empty(1536, 256), a, a.mT)._replace(after=after)
    )
    parts = Operand.empty_like(x := empty(512, 512), find_format("fp8_group"))
    launch(QuantizeBothWaysArgs(parts, parts, x), gpu)
    assert len(compiled) == 2


@pytest.mark.parametrize("gpu", ["MI300X", "A10", "H100"], indirect=True)
@pytest.mark.parametrize("options", ["top2 gated", "top2 unsorted"])
def test_the_steps_of_moe(gpu, compiled, options):
    shape = Shape(16, 512, 512, "fp8_group", "fp8_block", options=f"experts8 {options}")
    gemm, others = problem_of(shape), (MoeSortProblem("int64"), MoeSumProblem("bfloat16"))
    for problem, args, *_ in map(sample, (gemm, *others)):
        kernel = KERNELS[f"triton_fallback.{problem.op}"]
        on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
        kernel.bind(problem, kernel.candidates(problem, gpu)[0], gpu)(on_meta)
    assert len(compiled) == 3


@pytest.mark.parametrize("gpu", ["MI300X", "MI355X", "A10"], indirect=True)
def test_the_other_kernels(gpu, compiled):
    for name in ("fp8_group", "fp8_block", "int8_row", "mxfp4", "nvfp4", "int4_group"):
        x = empty(256, 512)
        launch(QuantizeArgs(parts := Operand.empty_like(x, find_format(name)), x), gpu)
        launch(DequantizeArgs(x, parts), gpu)
    x, q = empty(2, 64, 512), empty(1, 128, 2, 128)
    launch(Conv1dBackwardArgs(x, empty(64, 5).float(), x, x, empty(64, 4), empty(64), "silu"), gpu)
    launch(GatedDeltaArgs(q, q, q, q, empty(1, 2, 2, 128, 128), empty(1, 128, 2), 1.0), gpu)
    assert len(compiled) == 16
    assert ("v_mfma" if gpu.vendor == "amd" else "mma.sync") in compiled[-1]


@pytest.mark.parametrize("gpu", ["MI300X", "A10", "H100"], indirect=True)
def test_the_norm_and_the_rotary_embedding(gpu, compiled):
    x, q, table, gain = empty(8, 4096), empty(2, 4, 8, 128), empty(1, 4, 64), empty(128)
    launch(RmsNormArgs(Operand(RAW, x), x, x[0], x, 1e-6, 1.0), gpu)
    launch(RotateArgs(q, q, q, q, Rotary(table, table, gain, gain)), gpu)
    assert len(compiled) == 2


@pytest.mark.parametrize("gpu", ["MI300X", "A10"], indirect=True)
def test_lora_and_attention(gpu, compiled):
    x, s, up, flat = empty(512, 4096), empty(512, 16), empty(4096, 16), empty(4096 * 16)
    mask, batch = empty(512, 128).int(), Batch.make([16], [2.0], [0.1], [0], [512])
    launch(LoraDownArgs(s, mask, x, empty(16, 4096), empty().long(), batch), gpu)
    launch(LoraUpBackwardArgs(s, flat, x, s, up, batch), gpu)
    q, lengths = empty(2, 512, 8, 128), empty(2).int()
    launch(AttentionArgs(q, q, q, q, 0.1, True, "int8"), gpu)
    cache = KvCache(q.to(torch.float8_e4m3fn), empty(2, 512, 8, 1).float())
    launch(DecodeArgs(q[:, :1], q[:, :1], cache, cache, lengths, None, 0.1), gpu)
    assert sum(("v_mfma" if gpu.vendor == "amd" else "mma.sync") in x for x in compiled) == 4


@pytest.mark.parametrize("gpu", ["MI300X", "A10", "H100"], indirect=True)
def test_the_options_of_attention(gpu, compiled):
    q, k, v, out = (empty(2, 512, 2, size) for size in (192, 192, 128, 128))
    options = SoftmaxOptions(100, 30.0, empty(2), None, empty(2, 512, 2).float())
    starts, masked = empty(3).int(), options._replace(key_mask=empty(2, 512).bool())
    launch(AttentionArgs(out, q, k, v, 0.1, True, softmax=masked), gpu)
    packed = (x[:1] for x in (out, q, k, v))
    launch(AttentionArgs(*packed, 0.1, True, "int8", False, starts, starts, options), gpu)
    caches = (KvCache(x.to(torch.float8_e4m3fn), empty(2, 512, 2, 1).float()) for x in (k, v))
    launch(DecodeArgs(out[:, :20], q[:, :20], *caches, empty(2).int(), None, 0.1, masked), gpu)
    if gpu.name != "A10":
        launch(AttentionArgs(out, q, k, v, 0.1, True, "fp8", pv="fp8"), gpu)
    count = sum(bool(re.search(r"v_mfma|mma\.sync|wgmma", x)) for x in compiled)
    assert count == 3 + (gpu.name != "A10")
