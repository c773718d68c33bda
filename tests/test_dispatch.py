"""Which kernel each GPU gets. GPUs are named or simulated, so this runs anywhere."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import cutegemm
from cutegemm.dispatch import gpu as gpus
from cutegemm.measure.cases import example


def plan(formats, m, n, k, **options):
    return cutegemm.explain(*example(formats, m, n, k, "meta"), **{"gpu": "H100"} | options)


@pytest.mark.parametrize("name", gpus.NAMED)
def test_only_hopper_gets_the_sm90_kernel(name):
    chosen = plan("fp8_block", 4096, 4096, 4096, gpu=name.lower())
    if name in ("H100", "H200"):
        assert chosen.kernel == "sm90.persistent"
        assert chosen.rejected["triton_fallback.gemm"] == "it is only a fallback"
    else:
        assert chosen.kernel == "triton_fallback.gemm"
        assert "needs an sm90 GPU" in chosen.rejected["sm90.persistent"]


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


def test_a_forced_kernel_serves_or_says_why_not():
    assert plan("bf16", 8, 512, 512, kernel="sm90.persistent").kernel == "sm90.persistent"
    assert plan("bf16", 8, 512, 512, kernel="triton").kernel == "triton_fallback.gemm"
    with pytest.raises(ValueError, match="needs an sm90 GPU, not sm80"):
        plan("bf16", 8, 512, 512, kernel="sm90", gpu="A100")
    with pytest.raises(ValueError, match="pitch of a, 200 bytes"):
        plan("bf16", 8, 512, 100, kernel="sm90")
    with pytest.raises(ValueError, match="CPU tensors only"):
        plan("bf16", 8, 512, 512, kernel="reference")
    with pytest.raises(ValueError, match="RTX4090"):
        plan("bf16", 8, 512, 512, gpu="H800")


def test_a_plan_forces_its_config():
    first = plan("bf16", 4096, 4096, 4096)
    assert plan("bf16", 8, 512, 512, kernel=first).config == first.config
    with pytest.raises(ValueError, match="cannot serve"):
        plan("bf16", 8, 512, 512, kernel=replace(first, config=replace(first.config, rows=72)))


def test_fnuz_is_for_gfx942():
    a = torch.empty(64, 64, dtype=torch.float8_e4m3fnuz, device="meta")
    assert cutegemm.explain(a, a.T, 1.0, 1.0, gpu="MI300X").kernel == "triton_fallback.gemm"
    with pytest.raises(ValueError, match="only gfx942"):
        cutegemm.explain(a, a.T, 1.0, 1.0, gpu="H100")


def test_a_plan_prints_its_choice_and_its_copies():
    text = str(plan("mxfp4", 512, 4096, 4096))
    for part in ("mxfp4 x mxfp4 -> bfloat16 on H100", "sm90.weight_only", "4.0 MiB", "rejected"):
        assert part in text
    assert plan("bf16:mxfp4", 512, 4096, 4096).copies == ()


@pytest.mark.parametrize(
    ("name", "capability", "sms", "peak", "kernel"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 989, "sm90"),
        ("NVIDIA H100 PCIe", (9, 0), 114, None, "sm90"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 16, None, "sm90"),
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 312, "triton"),
        ("NVIDIA Future", (15, 0), 400, None, "triton"),
    ],
)
def test_the_probe_on_simulated_devices(monkeypatch, name, capability, sms, peak, kernel):
    device = SimpleNamespace(name=name, multi_processor_count=sms)
    device.major, device.minor = capability
    device.shared_memory_per_block_optin = 232448
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    gpu = gpus._probe.__wrapped__(0)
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
