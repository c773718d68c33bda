"""Stream-K gives the exact sum, in one order, whichever CTAs get to run."""

from dataclasses import replace

import pytest
import torch
from chips import CHIP
from exact import DEVICE, explain, needs_gpu, operands

import cutegemm
from cutegemm.common.host.grid import StreamK
from cutegemm.dispatch import binding, choice
from cutegemm.tools.cases import gemm_args

on_hopper = pytest.mark.skipif(CHIP.folder != "sm90", reason="needs a Hopper GPU")


def stream_k_plans(a, b, **options):
    default = explain(a, b, **options)
    return [x for x in choice.plans(default.problem, default.gpu, "sm90") if x.config.stream_k]


def test_the_parts_cover_k_and_none_is_empty():
    for count in range(1, 300):
        for k_tiles in (1, 7, 8, 9, 17, 33, 112, 500):
            plan = StreamK.of(count, 132, k_tiles)
            assert plan.whole_waves * 132 + plan.tiles == count
            assert (plan.parts - 1) * plan.k_tiles < k_tiles
            if plan.parts == plan.splits:
                assert plan.splits * plan.k_tiles >= k_tiles
            assert plan.splits * plan.tiles + (plan.parts > plan.splits) <= 132


def test_batch_invariant_never_uses_it():
    a, b = (torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta") for _ in range(2))
    assert stream_k_plans(a, b.T) or CHIP.folder != "sm90"
    assert not stream_k_plans(a, b.T, batch_invariant=True)


@needs_gpu
@on_hopper
@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "int8_row"])
@pytest.mark.parametrize("shape", [(1100, 2824, 12320), (2100, 2824, 6176)])
def test_spare_ctas_take_the_rest_of_k(formats, shape):
    a, b, expected = operands(formats, *shape)
    plans = stream_k_plans(a, b)
    assert len(plans) > 1
    for plan in plans:
        assert torch.equal(cutegemm.mm(a, b, kernel=plan), expected.bfloat16()), plan


@needs_gpu
@on_hopper
def test_the_bits_are_the_same_when_ctas_must_wait_for_an_sm():
    """A grid for a larger GPU stands for one of which another stream holds most SMs."""
    torch.manual_seed(0)
    a, weight = (torch.randn(rows, 16384, device=DEVICE).bfloat16() for rows in (1536, 2048))
    plan = stream_k_plans(a, weight.T, out_dtype=torch.float32)[0]
    launch = binding.bind(replace(plan, gpu=replace(plan.gpu, sms=3 * plan.gpu.sms)), forced=True)
    results = torch.full((20, 1536, 2048), torch.nan, device=DEVICE)
    side, busy = torch.cuda.Stream(), torch.randn(4096, 4096, device=DEVICE).bfloat16()
    torch.cuda.synchronize()
    for number, out in enumerate(results):
        with torch.cuda.stream(side):
            for _ in range(number % 3):
                torch.mm(busy, busy)
        launch(gemm_args(out, a, weight.T))
    torch.cuda.synchronize()
    torch.testing.assert_close(results[0], a.float() @ weight.float().T, rtol=0, atol=0.05)
    assert (results == results[0]).all()
