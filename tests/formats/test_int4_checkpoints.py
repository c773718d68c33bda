"""GPTQ's and AWQ's packings, written one code at a time. `tests/checkpoints` has real files."""

import json

import pytest
import torch
from safetensors.torch import save_file

from cutegemm import load

N, K = 24, 320
IN_TURN, AWQ = range(8), (0, 2, 4, 6, 1, 3, 5, 7)


def words(codes, order=IN_TURN, bits=4):
    """Packs the last dimension."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    return sum(runs[..., at] << bits * i for i, at in enumerate(order)).int().contiguous()


def weight(group, shuffles=False):
    """Codes of `[K, N]`, each group's zero points and scales, `g_idx`, and the `[N, K]` values."""
    torch.manual_seed(0)
    g_idx = (torch.randperm(K) if shuffles else torch.arange(K)) // group
    shape = -(-K // group), N
    codes, zeros, scales = (
        torch.randint(16, (K, N)),
        torch.randint(16, shape),
        torch.rand(shape).half(),
    )
    return codes, zeros, scales, g_idx.int(), ((codes - zeros[g_idx]) * scales[g_idx].double()).T


def gptq(group=64, less=1, shuffles=False):
    codes, zeros, scales, g_idx, value = weight(group, shuffles)
    qweight, qzeros = words(codes.T).T.contiguous(), words((zeros - less) & 15)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}, value


def awq(group=64):
    codes, zeros, scales, _, value = weight(group)
    return {"qweight": words(codes, AWQ), "qzeros": words(zeros, AWQ), "scales": scales}, value


@pytest.fixture
def loaded(tmp_path):
    def run(tensors, **config):
        named = {f"layer.{name}": x.contiguous() for name, x in tensors.items()}
        save_file(named, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        return load(tmp_path)["layer.weight"].dequantize(torch.float64)

    return run


@pytest.mark.parametrize("group", [32, 96, 128, 256, K])
@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
def test_gptq(loaded, group, shuffles, format):
    tensors, value = gptq(group, int(format == "gptq"), shuffles)
    assert torch.equal(loaded(tensors, quant_method="gptq", checkpoint_format=format), value)


def test_gptqmodel_subtracts_from_whole_words(loaded):
    tensors, value = gptq(less=0)
    tensors["qzeros"] -= 0x11111111
    assert torch.equal(
        loaded(tensors, quant_method="gptq", meta={"quantizer": ["gptqmodel:5"]}), value
    )


def test_an_early_model_has_its_config_in_a_file_of_its_own(loaded, tmp_path):
    tensors, value = gptq(less=0)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq_v2"}')
    assert torch.equal(loaded(tensors), value)


@pytest.mark.parametrize("group", [32, 128, K])
def test_awq(loaded, group):
    tensors, value = awq(group)
    assert torch.equal(loaded(tensors, quant_method="awq", version="GEMM", group_size=group), value)


@pytest.mark.parametrize("packs_zeros", [False, True])
def test_early_compressed_tensors_with_activation_ordering(loaded, packs_zeros):
    codes, zeros, scales, g_idx, value = weight(64, shuffles=True)
    tensors = {
        "weight_packed": words(codes.T), "weight_scale": scales.T, "weight_g_idx": g_idx,
        "weight_zero_point": words(zeros).T if packs_zeros else (zeros.T - 8).char(),
        "weight_shape": torch.tensor([N, K]),
    }  # fmt: skip
    assert torch.equal(loaded(tensors, quant_method="compressed-tensors"), value)


def test_other_packings_are_named(loaded, tmp_path):
    (usual, _), (gemm, _) = gptq(), awq()

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    def with_bits(bits):
        scales = torch.ones(5, 32)
        return {"qweight": ints(K * bits // 32, 32), "qzeros": ints(5, bits), "scales": scales}

    gemv = {"qweight": ints(N, K // 8), "qzeros": ints(N, 1), "scales": torch.ones(N, 8)}
    packed = {"weight_scale": torch.ones(N, 1), "weight_shape": torch.tensor([N, K])}
    asymmetric = {"config_groups": {"a": {"weights": {"type": "int", "symmetric": False}}}}
    for message, tensors, config in [
        *((f"{bits}-bit GPTQ", with_bits(bits), {}) for bits in (2, 3)),
        ("3-bit GPTQ", usual, {"quant_method": "gptq", "bits": 3}),
        ("AWQ's GEMV packing", gemv, {}),
        ("AWQ GEMV packing", gemm, {"quant_method": "awq", "version": "gemv"}),
        ("packed for Marlin", {"B": ints(K // 16, 2 * N), "s": usual["scales"]}, {}),
        ("packed for Marlin", {"qweight": ints(K // 16, 2 * N), "scales": usual["scales"]}, {}),
        ("Marlin packing", usual, {"quant_method": "gptq", "checkpoint_format": "marlin"}),
        ("which is not awq", usual, {"quant_method": "awq"}),
        ("groups differ in size", usual | {"g_idx": usual["g_idx"].clamp(max=3)}, {}),
        ("groups of 16", gptq(16)[0], {}),
        ("qzeros is missing", {"qweight": gemm["qweight"], "scales": gemm["scales"]}, {}),
        ("divides the result of an activation", {"scales": torch.ones(N)}, {"quant_method": "awq"}),
        ("holds 2-bit integers", packed | {"weight_packed": ints(N, K // 16)}, {}),
        ("zero_point is missing", packed | {"weight_packed": ints(N, 40)}, asymmetric),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=message):
            loaded(tensors, **config)
