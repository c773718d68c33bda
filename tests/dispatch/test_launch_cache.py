"""What a warm call leaves out, and what the launch cache may keep."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from calls import K, N, every_call, values, with_gradient
from chips import CHIP
from exact import DEVICE, integers, needs_gpu, operand, relative_error
from torch.profiler import ProfilerActivity, profile

import cutegemm
from cutegemm.common.host import memory_bound
from cutegemm.core import gemm
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice, launch, launch_cache
from cutegemm.dispatch.registry import KERNELS
from cutegemm.tools.cases import example


@every_call
def test_a_warm_call_prepares_and_chooses_nothing(make, monkeypatch):
    call = make()
    for _ in range(2):  # a kernel's first self-check empties the cache
        expected = with_gradient(call, 24)
    monkeypatch.delattr(launch_cache, "_layout")
    monkeypatch.delattr(launch, "choose")
    assert all(map(torch.equal, with_gradient(call, 24), expected))


@every_call
def test_no_tensor_outlives_its_call(make):
    call, x = make(), values(26, K)
    launch_cache.clear_caches()
    references = [weakref.ref(each.untyped_storage()) for each in (x, call(x))]
    del x
    assert [reference() for reference in references] == [None, None]


def test_the_cache_is_bounded_while_threads_keep_changing_shapes(monkeypatch):
    monkeypatch.setattr(launch_cache, "MAX_KEYS", 8)
    monkeypatch.setattr(launch_cache, "MAX_LAYOUTS", 2)
    launch_cache.clear_caches()
    wide, weight, threads = values(8, 4 * K), values(64, K).T, 4

    def is_right(number):
        x = wide.view(-1, K * 2 ** (number % 3))[: 1 + number % 7, :K]
        result = cutegemm.mm(x, weight, out_dtype=torch.float32)
        assert len(launch_cache._entries) <= 8 + threads
        return torch.equal(result.double(), x.double() @ weight.double())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(threads) as pool:
            assert all(pool.map(is_right, range(400)))
    finally:
        sys.setswitchinterval(interval)
    assert max(len(x) for x in launch_cache._entries.values() if type(x) is tuple) <= 2


@pytest.mark.parametrize("gpu", ["H100", "A100", "B200", "RTX5090"])
@pytest.mark.parametrize("formats", ["bf16", "int8_row", "bf16:nvfp4", "mxfp8"])
def test_a_range_of_m_is_ranked_once_and_its_config_serves_all_of_it(gpu, formats, monkeypatch):
    def plan(m):
        problem = cutegemm.explain(*example(formats, m, 3072, 2048, "meta"), gpu=gpu).problem
        return choice.choose(problem, NAMED[gpu], tables=[])

    for first, last in ((17, 32), (113, 128), (1985, 2016)):
        assert gemm.range_end(first) == gemm.range_end(last) == last
        chosen = plan(last)
        with monkeypatch.context() as patch:
            patch.setattr(type(KERNELS[chosen.kernel]), "rank", None)
            other = plan(first)
        assert (other.kernel, other.config) == (chosen.kernel, chosen.config)
        assert other in choice.plans(other.problem, other.gpu)


@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:nvfp4"])
def test_each_m_that_shares_a_launch_would_have_got_its_plan(formats):
    first = cutegemm.explain(*example(formats, 64, 4096, 4096, "meta"), gpu="H100")
    for m in (*range(1, 530, 3), 1000, 1024, 1030, 2048, 4090, 9000):
        problem = replace(first.problem, m=m)
        rows = choice.rows_with_same_plan(problem, first.gpu)
        plans = [choice.choose(replace(problem, m=x), first.gpu) for x in (m, rows[0], rows[-1])]
        assert m in rows
        assert len({(plan.kernel, plan.config) for plan in plans}) == 1, rows


@needs_gpu
@pytest.mark.parametrize("format", ["bf16", "nvfp4", "fp8_block", "fp8_row"])
@pytest.mark.parametrize("shapes", [[(27,), (17,), (31,)], [(3, 347), (1, 1055), (2, 526)]])
def test_a_new_m_reuses_the_launch_of_its_range(format, shapes, monkeypatch):
    (weight, _), bias = operand(format, 136, K), integers(136).bfloat16()
    inputs, expected = [values(*shape, K) for shape in shapes], []
    for x in reversed(inputs):
        launch_cache.clear_caches()
        expected.insert(0, cutegemm.linear(x, weight, bias))
    cutegemm.linear(inputs[0], weight, bias)
    monkeypatch.delattr(launch, "choose")
    for x, wanted in [*zip(inputs, expected, strict=True)] * 2:
        assert torch.equal(cutegemm.linear(x, weight, bias), wanted)
    monkeypatch.undo()
    for x, wanted in zip(inputs, expected, strict=True):
        padded = torch.cat([x, x], -2)[..., : x.shape[-2], :]
        for strided in (padded, x.mT.contiguous().mT):
            assert relative_error(cutegemm.linear(strided, weight, bias), wanted.double()) < 0.01


@needs_gpu
def test_one_ffi_call_starts_the_quantiser_and_the_gemm(monkeypatch):
    x, weight, calls = values(24, K), cutegemm.quantize(values(N, K), "fp8_block"), []
    expected = cutegemm.mm(cutegemm.quantize(x, "fp8_group"), weight.T)
    layer, load = cutegemm.nn.Linear.from_weight(weight), memory_bound.load
    layer(x)
    launch_cache.clear_caches()

    class Counted:
        def __init__(self, build):
            self.run = load(build).run
            self.run_before = lambda *flat: calls.append(load(build).run_before(*flat))

    monkeypatch.setattr(memory_bound, "load", Counted)
    layer(x)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        result = layer(x)
        torch.cuda.synchronize()
    launch_cache.clear_caches()
    kernels = [x.name for x in trace.events() if x.device_type.name == DEVICE.upper()]
    assert torch.equal(result, expected)
    assert len(calls) == len(kernels) == 2, kernels
    assert "QuantizeKernel" in kernels[0]
    assert cutegemm.explain(cutegemm.linear, x, weight).kernel.startswith(CHIP.folder)
