"""Which kernel each GPU gets. GPUs are named or simulated, so this runs anywhere."""

import subprocess
import sys
from dataclasses import replace
from math import prod
from types import SimpleNamespace

import pytest
import torch
from chips import REAL
from exact import copied

import cutegemm
from cutegemm.core import gpu as gpus
from cutegemm.core.clusters import largest_cluster
from cutegemm.dispatch import choice
from cutegemm.tools.cases import ExpertLayer, example


def plan(formats, m, n, k, **options):
    return cutegemm.explain(*example(formats, m, n, k, "meta"), **{"gpu": "H100"} | options)


CAPABILITIES = {
    # The target, then the kernels for BF16, INT8, block-scaled FP8, NVFP4 and NVFP4 weights.
    "A100": "sm_80 sm80.multistage sm80.multistage triton sm80.weight_only sm80.weight_only",
    "A10": "sm_86 sm80.multistage sm80.multistage triton sm80.weight_only sm80.weight_only",
    "L4": "sm_89 sm80.multistage sm80.multistage sm80.multistage sm80.weight_only sm80.weight_only",
    "RTX4090": "sm_89 sm80 sm80 sm80 sm80.weight_only sm80.weight_only",
    "H100": "sm_90a sm90 sm90 sm90.persistent sm90.weight_only sm90.weight_only",
    "H200": "sm_90a sm90 sm90 sm90.persistent sm90.weight_only sm90.weight_only",
    "B200": "sm_100a sm100.persistent sm100 sm100 sm100.block_scaled sm100.weight_only",
    "B300": "sm_103a sm100.persistent sm80.multistage sm100 sm100.block_scaled sm100.weight_only",
    "Thor": "sm_110a sm100.persistent sm100 sm100 sm100.block_scaled sm100.weight_only",
    "RTX5090": "sm_120a sm120.persistent sm120 sm120 sm120.block_scaled sm120.weight_only",
    "RTXPRO6000": "sm_120a sm120.persistent sm120 sm120 sm120.block_scaled sm120.weight_only",
    "GB10": "sm_121a sm120.persistent sm120 sm120 sm120.block_scaled sm120.weight_only",
    "MI300X": "none triton triton triton triton triton",
    "MI355X": "none triton triton triton triton triton",
}


@pytest.mark.parametrize("name", gpus.NAMED)
def test_each_gpu_gets_its_own_kernels(name):
    target, *kernels = CAPABILITIES[name].split()
    formats = "bf16", "int8_row", "fp8_block", "nvfp4", "bf16:nvfp4"
    for pair, kernel in zip(formats, kernels, strict=True):
        chosen = plan(pair, 4096, 4096, 4096, gpu=name.lower())
        assert chosen.kernel.startswith(kernel), chosen
        assert all(build.target == target for build in chosen.builds())
        if kernel != "triton":
            assert chosen.rejected["triton_fallback.gemm"] == "it is only a fallback"
        if not kernel.startswith("sm90"):
            assert "needs an sm90 GPU" in chosen.rejected["sm90.persistent"]


@pytest.mark.parametrize("gpu", ["A100", "RTX4090", "B200", "RTX5090"])
@pytest.mark.parametrize("formats", ["bf16", "int8_row", "nvfp4", "bf16:mxfp4"])
def test_few_rows_get_a_narrow_swapped_tile_on_every_gpu(gpu, formats):
    chosen = plan(formats, 8, 1024, 16384, gpu=gpu)
    assert chosen.config.swap_ab
    assert chosen.config.tile_n <= 32
    is_gemv = chosen.kernel.endswith("gemv")  # whose own warps split K
    assert chosen.config.split_k > 1 or (is_gemv and chosen.config.warps == 16)
    assert plan(formats, 8, 1024, 16384, gpu=gpu, batch_invariant=True).config.split_k == 1
    assert ("partial sums" in copied(chosen)) == (chosen.kernel.startswith("sm80") and not is_gemv)


@pytest.mark.parametrize("gpu", ["B200", "RTX5090"])
def test_blackwell_multiplies_mxfp8_by_mxfp4_in_8_bits(gpu):
    assert plan("mxfp8:mxfp4", 64, 512, 512, gpu=gpu).kernel.endswith("block_scaled")
    copy = plan("mxfp4:mxfp8", 64, 512, 512, gpu=gpu).copies[0]
    assert (copy.of, copy.nbytes) == ("a", 2 * 64 * 512)


@pytest.mark.parametrize("formats", ["bf16", "fp8_row", "fp8_block", "int8_row"])
def test_few_rows_get_the_skinny_kernel_and_a_narrow_weight_splits_k(formats):
    chosen = plan(formats, 16, 2112, 7168)
    assert chosen.kernel == "sm90.skinny"
    assert chosen.config.split_k > 1
    assert plan(formats, 16, 2112, 7168, batch_invariant=True).config.split_k == 1


@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:nvfp4"])
def test_512_values_of_m_need_a_handful_of_kernels(formats):
    a, b = example(formats, 512, 4096, 4096, "meta")
    plans = [cutegemm.explain(a[:m], b, gpu="H100") for m in range(1, 513)]
    assert len({build for chosen in plans for build in chosen.builds()}) <= 10


@pytest.mark.parametrize(
    ("layer", "tokens", "is_narrow"),
    [(ExpertLayer(4, 2, 512, 512), 16, False), (ExpertLayer(128, 8, 2048, 768), 1, True)],
)
def test_experts_give_up_a_fused_quantiser_only_for_a_clear_gain(layer, tokens, is_narrow):
    gpu = gpus.NAMED["H100"]
    first = next(x for x in layer.problems("fp8_block", tokens, gpu) if x.op == "gemm")
    assert choice.choose(first, gpu).config.swap_ab == is_narrow


@pytest.mark.parametrize("name", ["fp8_row", "fp8_block"])
@pytest.mark.parametrize(("n", "k"), [(512, 512), (4096, 4096), (6144, 4096), (2048, 4096)])
def test_one_token_takes_one_launch_on_hopper(name, n, k):
    x, weight = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (1, n))
    chosen = cutegemm.explain(cutegemm.linear, x, cutegemm.quantize(weight, name), gpu="H100")
    assert chosen.fused.unquantized_a
    assert not chosen.preceded_by


def test_a_forced_kernel_serves_or_says_why_not():
    assert plan("bf16", 8, 512, 512, kernel="sm90.persistent").kernel == "sm90.persistent"
    assert plan("bf16", 8, 512, 512, kernel="triton").kernel == "triton_fallback.gemm"
    with pytest.raises(ValueError, match="needs an sm90 GPU, not sm80"):
        plan("bf16", 8, 512, 512, kernel="sm90", gpu="A100")
    assert plan("bf16", 8, 512, 512).rejected["sm80.skinny"] == "it was written for another GPU"
    with pytest.raises(ValueError, match="sm90 has no block-scaled MMA"):
        plan("nvfp4", 8, 512, 512, kernel="sm120.block_scaled")
    with pytest.raises(ValueError, match="sm86 has no FP8 MMA"):
        plan("fp8_row", 8, 512, 512, kernel="sm80", gpu="A10")
    with pytest.raises(ValueError, match="pitch of a, 200 bytes"):
        plan("bf16", 8, 512, 100, kernel="sm90")
    with pytest.raises(ValueError, match="CPU tensors only"):
        plan("bf16", 8, 512, 512, kernel="reference")
    with pytest.raises(ValueError, match="RTX4090"):
        plan("bf16", 8, 512, 512, gpu="H800")


def test_a_plan_forces_its_config():
    first = plan("bf16", 4096, 4096, 4096)
    for other in choice.plans(first.problem, first.gpu, "sm90"):
        if other.config.split_k == 1:
            assert plan("bf16", 8, 512, 512, kernel=other).config == other.config
    with pytest.raises(ValueError, match="cannot serve"):
        plan("bf16", 8, 512, 512, kernel=replace(first, config=replace(first.config, tile_m=72)))


def test_fnuz_is_for_gfx942():
    a = torch.empty(64, 64, dtype=torch.float8_e4m3fnuz, device="meta")
    assert cutegemm.explain(a, a.T, 1.0, 1.0, gpu="MI300X").kernel == "triton_fallback.gemm"
    with pytest.raises(ValueError, match="only gfx942"):
        cutegemm.explain(a, a.T, 1.0, 1.0, gpu="H100")


def test_a_plan_prints_its_choice_and_its_copies():
    chosen = plan("mxfp4", 512, 4096, 4096)
    assert (chosen.kernel, chosen.copies[0].nbytes) == ("sm90.weight_only", 4 * 2**20)
    for field in (chosen.problem, chosen.kernel, *chosen.copies, *chosen.rejected.values()):
        assert str(field) in str(chosen)
    assert plan("bf16:mxfp4", 512, 4096, 4096).copies == ()


@pytest.mark.parametrize(
    ("name", "capability", "sms", "peak", "kernel"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 989, "sm90"),
        ("NVIDIA H100 PCIe", (9, 0), 114, None, "sm90"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 16, None, "sm90"),
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 312, "sm80"),
        ("NVIDIA A40", (8, 6), 84, None, "sm80"),
        ("NVIDIA Thor", (11, 0), 20, 258, "sm100"),
        ("NVIDIA GeForce RTX 5070", (12, 0), 48, None, "sm120"),
        ("Tesla T4", (7, 5), 40, None, "triton"),
        ("NVIDIA Future", (15, 0), 400, None, "triton"),
    ],
)
def test_the_probe_on_simulated_devices(monkeypatch, name, capability, sms, peak, kernel):
    device = SimpleNamespace(name=name, multi_processor_count=sms)
    device.major, device.minor = capability
    device.shared_memory_per_block_optin = 232448
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    monkeypatch.setattr(gpus, "largest_cluster", lambda index, shared_bytes: 4)
    gpu = gpus._probe.__wrapped__(0)
    assert gpu.max_cluster == (4 if sms < 96 and capability >= (9, 0) else 8)
    assert (gpu.sms, gpu.shared_kib, gpu.peak("bfloat16")) == (sms, 227, peak)
    assert plan("bf16", 300, 4096, 4096, gpu=gpu).kernel.startswith(kernel)


def test_importing_and_explaining_import_no_compiler():
    program = """if True:
        import sys, torch, cutegemm
        a = torch.ones(64, 64, dtype=torch.bfloat16)
        cutegemm.explain(a, a.T, gpu="H100").builds()
        cutegemm.mm(a, a.T)
        assert not {"cutlass", "triton", "torch._dynamo"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_amd_gpu_needs_no_nvidia_package():
    program = """if True:
        import sys, torch
        for name in ("cutlass", "nvidia_cutlass_dsl", "cuda", "cuda.bindings"):
            sys.modules[name] = None  # so that importing it fails
        import cutegemm.doctor
        from cutegemm.dispatch import binding
        import cutegemm.triton_fallback.attention.decode_kernel
        import cutegemm.triton_fallback.quantize.kernel, cutegemm.triton_fallback.sequence.kernel
        a = cutegemm.quantize(torch.ones(64, 128), "fp8_row")
        assert binding.bind(cutegemm.explain(a, a.T, gpu="MI300X"), forced=False)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("small", [{"sms": 6}, {"sms": 16, "max_cluster": 2}], ids=str)
@pytest.mark.parametrize("name", ["H100", "B200", "RTX5090"])
def test_every_cluster_fits_the_device(name, small):
    gpu, sizes = replace(gpus.NAMED[name], **small), set()
    for m in (1, 200, 2000):
        problem = cutegemm.explain(*example("bf16", m, 64, 32768, "meta"), gpu=gpu).problem
        plans = choice.plans(problem, gpu)
        sizes |= {prod(x.config.cluster) * x.config.split_k for x in plans}
    assert max(sizes) == min(small.values())


@pytest.mark.skipif(not REAL or REAL.arch != "sm90", reason="needs a Hopper GPU")
def test_the_driver_says_that_a_whole_gpu_fits_the_largest_cluster():
    assert largest_cluster(0, 1024 * REAL.shared_kib) == 8
