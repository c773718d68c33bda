"""Each tile that a Triton kernel's host code can choose, for any named GPU, runs on this one.

A compiler's fault can lie in one tile alone, and the interpreter cannot show it. The tiles are
collected from the functions that choose them, so a new one is tested as soon as it can be chosen.
"""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from chips import CHIP
from exact import DEVICE, E4M3, check, forced, needs_gpu, operands, relative_error
from torch.utils._pytree import tree_leaves, tree_map_only

import cutegemm
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.tools.cases import example
from cutegemm.triton_fallback.attention import decode
from cutegemm.triton_fallback.attention import host as prefill
from cutegemm.triton_fallback.gemm import config as gemm_config
from cutegemm.triton_fallback.gemm import host as gemm
from cutegemm.triton_fallback.lora import host as lora

pytestmark = needs_gpu
HEAD_SIZES = 32, 64, 128, 256
UNEQUAL_SIZES = (64, 32), (32, 64), (128, 32), (64, 128), (192, 128)
FORMATS = "fp32 bf16 int8_row fp8_row fp8_block mxfp4 bf16:fp8_block bf16:nvfp4 fp16:int4_group"


@pytest.fixture(autouse=True)
def _fresh_launches():
    torch.manual_seed(0)
    clear_caches()
    yield
    clear_caches()


def assert_agrees(op, *arguments, tolerance=0.01, **options):
    """The arguments are on the CPU, where the reference runs."""
    moved, moved_options = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), (arguments, options))
    plan = cutegemm.explain(op, *moved, kernel="triton", **moved_options)
    assert plan.kernel.startswith("triton_fallback")
    results = op(*moved, kernel="triton", **moved_options), op(*arguments, **options)
    for result, expected in zip(*map(tree_leaves, results), strict=True):
        assert relative_error(result.cpu(), expected.double()) < tolerance


def decode_tiles():
    found = {}
    for gpu, size, is_fp8, rows in product(NAMED.values(), HEAD_SIZES, (False, True), (16, 32, 64)):
        spec = SimpleNamespace(fp8=is_fp8, padded_dim=size, padded_v_dim=size, tile_q=rows)
        spec.tile_q = min(rows, decode._most_rows(spec))
        for programs in range(1, 4 * gpu.sms + 1):
            tile = decode._tile(spec, programs, gpu)._replace(ctas_per_sm=2)
            # Only Hopper and later GPUs load with TMA, and only where no key is hidden.
            for masked in {True, gpu.shared_kib < 227 or size <= 32}:
                found[size, is_fp8, spec.tile_q, tile, masked] = None
    return list(found)


@pytest.mark.parametrize(("size", "is_fp8", "rows", "tile", "masked"), decode_tiles(), ids=str)
def test_decoding(size, is_fp8, rows, tile, masked, monkeypatch):
    monkeypatch.setattr(decode, "_tile", lambda *_: tile)
    q = torch.randn(2, 3 * rows // 8, 4, size).bfloat16()
    k, v = torch.randn(2, 2, 400, 2, size).to(E4M3 if is_fp8 else q.dtype)
    scales = torch.rand(2, 2, 400, 2, 1) + 0.5
    options = {"k_scale": scales[0], "v_scale": scales[1]} if is_fp8 else {}
    key_mask = torch.rand(2, 400) > 0.1 if masked else None
    lengths = torch.tensor([100, 390], dtype=torch.int32)
    assert_agrees(cutegemm.decode_attention, q, k, v, lengths, key_mask=key_mask, **options)


@pytest.mark.parametrize(("queries", "masked"), [(24, True), (40, False)])
@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(64, 64), *UNEQUAL_SIZES], ids=str)
def test_a_prompt_in_a_cache_whose_keys_and_values_differ_in_swizzle(sizes, dtype, queries, masked):
    q = torch.randn(2, queries, 4, sizes[0]).bfloat16()
    k, v = (torch.randn(2, 256, 2, size).to(dtype) for size in sizes)
    scales = torch.rand(2, 2, 256, 2, 1) + 0.5
    options = {"k_scale": scales[0], "v_scale": scales[1]} if dtype == E4M3 else {}
    key_mask = torch.rand(2, 256) > 0.1 if masked else None
    lengths = torch.tensor([100, 200], dtype=torch.int32)
    assert_agrees(cutegemm.decode_attention, q, k, v, lengths, key_mask=key_mask, **options)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("sizes", UNEQUAL_SIZES, ids=str)
def test_prefill_with_keys_and_values_that_differ_in_swizzle(sizes, masked):
    q = torch.randn(2, 200, 4, sizes[0]).bfloat16()
    k, v = (torch.randn(2, 300, 2, size).bfloat16() for size in sizes)
    key_mask = torch.rand(2, 300) > 0.1 if masked else None
    assert_agrees(cutegemm.attention, q, k, v, causal=True, key_mask=key_mask)


def prefill_tiles():
    found = {}
    for gpu, size, qk in product(NAMED.values(), HEAD_SIZES, (None, "int8", "fp8")):
        tile = prefill._tile(size, qk is not None, gpu)
        if qk != "fp8" or gpu.arch == "sm90":
            found[size, qk, tile] = None
    return list(found)


@pytest.mark.parametrize(("size", "qk", "tile"), prefill_tiles(), ids=str)
def test_prefill(size, qk, tile, monkeypatch):
    monkeypatch.setattr(prefill, "_tile", lambda *_: tile)
    q, (k, v) = torch.randn(2, 200, 4, size).bfloat16(), torch.randn(2, 2, 300, 2, size).bfloat16()
    options = {"qk": qk, "pv": "fp8" if qk == "fp8" else None, "causal": True}
    assert_agrees(cutegemm.attention, q, k, v, tolerance=0.06 if qk else 0.01, **options)


def gemm_tiles():
    """Those of the GPUs that read the operands in the same way as this one."""
    found = {}
    for formats, m in product(FORMATS.split(), (8, 4096)):
        problem = cutegemm.explain(*example(formats, m, 4096, 4096, "meta"), gpu="H100").problem
        own = [x.values for x in gemm_config.operand_specs(problem, CHIP.gpu)]
        for gpu in NAMED.values():
            if own == [x.values for x in gemm_config.operand_specs(problem, gpu)]:
                for config in gemm_config.configs(problem, gpu):
                    found[formats, replace(config, split_k=min(config.split_k, 2))] = None
    return list(found)


@pytest.mark.parametrize(("formats", "config"), gemm_tiles(), ids=str)
def test_gemm(formats, config, monkeypatch):
    monkeypatch.setattr(gemm, "configs", lambda *_: [config])
    a, b, expected = operands(formats, config.tile_m + 16, config.tile_n + 16, 1280)
    dtype = torch.bfloat16 if config.tile_m * config.tile_n > 128 * 256 else torch.float32
    check(expected, a, b, out_dtype=dtype, **forced("triton_fallback"))


@pytest.mark.parametrize("shared_kib", [99, 227])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rank", [16, 32, 64])
def test_lora(rank, dtype, shared_kib, monkeypatch):
    fitted, gpu = lora._fitted, replace(CHIP.gpu, shared_kib=min(shared_kib, CHIP.gpu.shared_kib))
    monkeypatch.setattr(lora, "_fitted", lambda *given: fitted(*given[:-1], gpu))
    x, weight, a, b, dy = (
        torch.randn(shape).to(dtype)
        for shape in ((600, 512), (384, 512), (rank, 512), (384, rank), (600, 384))
    )

    def with_gradients(device):
        inputs = [each.to(device).requires_grad_() for each in (x, a, b)]
        y = cutegemm.lora_linear(inputs[0], weight.to(device), *inputs[1:], 0.5)
        return y.detach(), *torch.autograd.grad(y, inputs, dy.to(device))

    for result, expected in zip(with_gradients(DEVICE), with_gradients("cpu"), strict=True):
        assert relative_error(result.cpu(), expected.double()) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("is_channel_last", "length"), [(True, 8), (True, 16), *((False, 2**x) for x in range(3, 11))]
)
def test_convolution(is_channel_last, length, dtype):
    x = torch.randn(2, length - 1, 300).to(dtype).mT
    x = x if is_channel_last else x.contiguous()
    assert_agrees(cutegemm.causal_conv1d, x, torch.randn(300, 4), activation="silu")


@pytest.mark.parametrize(("keys", "values"), list(product((16, 32, 64, 128), repeat=2)))
def test_gated_delta(keys, values):
    q, k = torch.randn(2, 1, 100, 2, keys).bfloat16()
    v, h = torch.randn(1, 100, 2, values).bfloat16(), torch.randn(1, 2, 2, keys, values).bfloat16()
    assert_agrees(cutegemm.gated_delta_chunk_output, q, k, v, h, -torch.rand(1, 100, 2) / 8)


@pytest.mark.parametrize("k", [2**power + 2 for power in range(1, 16)])
@pytest.mark.parametrize(("format", "group"), [("fp8_row", None), ("int4_group", -1)])
def test_quantisers_of_whole_rows(format, group, k):
    x = torch.randn(5, k)
    result = cutegemm.quantize(x.to(DEVICE), format, group_size=group, kernel="triton")
    expected = cutegemm.quantize(x, format, group_size=group)
    assert torch.equal(result.dequantize().cpu(), expected.dequantize())
