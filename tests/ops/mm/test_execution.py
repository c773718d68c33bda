"""Repeatability, streams, graphs and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from chips import CHIP
from exact import DEVICE, explain, needs_gpu, operands, run, skip_unless_tested_here

import cutegemm
from cutegemm.dispatch import choice
from cutegemm.tools.cases import example

FORMATS = ["bf16", "fp8_row", "fp8_block", "int8_row", "bf16:nvfp4", "nvfp4"]


@pytest.mark.parametrize("formats", FORMATS)
def test_split_k_gives_the_same_bits_on_every_run(formats):
    a, b = example(formats, 17, 256, 8192, DEVICE)  # the GEMV takes up to 16 rows
    first = run(a, b, out_dtype=torch.float32)
    assert explain(a, b, out_dtype=torch.float32).config.split_k > 1
    for _ in range(100 if DEVICE == "cuda" and not CHIP.emulated else 2):
        assert torch.equal(cutegemm.mm(a, b, out_dtype=torch.float32), first)


@pytest.mark.parametrize("formats", [*FORMATS, "int4_group", "fp16:mxfp4", "bf16:int8_row"])
def test_batch_invariant_rows_do_not_depend_on_m(formats):
    a, b = example(formats, 2100, 2048, 1024, DEVICE)
    options = {"bias": torch.randn(2048, device=DEVICE), "out_dtype": torch.float32}
    whole = run(a, b, batch_invariant=True, **options)
    for rows in (1, 17, 64, 200, 700):
        assert torch.equal(
            run(a[3 : 3 + rows], b, batch_invariant=True, **options), whole[3:][:rows]
        )


@pytest.mark.parametrize("gpu", ["A100", "RTX4090", "RTX5090"])
@pytest.mark.parametrize(
    "formats", ["bf16:nvfp4", "int4_group", "fp16:mxfp4", "bf16:int8_row", "fp8_row:int4_group"]
)
def test_batch_invariant_tiles_all_take_k_in_one_order(gpu, formats):
    operands = example(formats, 700, 2048, 1024, "meta")
    first = cutegemm.explain(*operands, batch_invariant=True, gpu=gpu)
    plans = choice.plans(first.problem, first.gpu, first.kernel)
    specs = [plan.builds()[-1].spec for plan in plans if "triton" not in plan.kernel]
    assert len({(x.run_k, x.interleaves, x.promote_k) for x in specs}) == bool(specs)


@needs_gpu
@pytest.mark.parametrize("formats", ["bf16", "fp8_block"])
def test_triton_repeats_its_bits_and_can_be_batch_invariant(formats):
    a, b = example(formats, 700, 256, 8192, DEVICE)
    options = {"out_dtype": torch.float32, "kernel": "triton"}
    assert explain(a[:16], b, **options).config.split_k > 1
    first = cutegemm.mm(a[:16], b, **options)
    assert all(torch.equal(cutegemm.mm(a[:16], b, **options), first) for _ in range(100))
    few, whole = (cutegemm.mm(x, b, batch_invariant=True, **options) for x in (a[:3], a))
    assert torch.equal(few, whole[:3])


def test_batch_invariant_rows_do_not_depend_on_alignment():
    a, b = example("bf16", 8, 64, 256, DEVICE)
    shifted = torch.cat([a[:, :1], a], 1)[:, 1:]
    assert torch.equal(run(shifted, b, batch_invariant=True), run(a, b, batch_invariant=True))
    a, b = example("bf16", 2, 67, 256, DEVICE)  # one row of this output would suit TMA
    one, two = (run(x, b, batch_invariant=True) for x in (a[:1], a))
    assert torch.equal(one, two[:1])


@pytest.mark.parametrize("m", [8, 520])
def test_a_chain_of_calls_sees_each_result(m):
    """Each kernel starts before the one that writes its input has ended."""
    x, _, _ = operands("bf16", m, 8, 2048)
    shift = torch.eye(2048, dtype=torch.bfloat16, device=DEVICE).roll(1, 0).T
    y = run(x, shift)
    for _ in range(29):
        y = cutegemm.mm(y, shift)
    assert torch.equal(y, x.roll(30, 1))
    # Now as the weight, which is prefetched before the wait.
    assert torch.equal(run(x[:8], run(shift.T, shift.T).T).double(), x[:8].roll(2, 1).double())


@pytest.mark.parametrize("formats", ["fp8_block", "nvfp4"])
def test_a_side_stream_and_a_graph_replayed_after_a_larger_call(formats):
    a, b, expected = operands(formats, 24, 328, 2048)
    larger = operands(formats, 900, 328, 2048)[0]
    if DEVICE == "cpu":
        assert run(larger, b).shape == (900, 328)
        assert torch.equal(run(a, b), expected.bfloat16())
        return
    # A skip's traceback would keep the graph alive, to be freed during another test's capture.
    skip_unless_tested_here(explain(a, b))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call of its shape
        captured = run(a, b)
    run(larger, b)
    graph.replay()
    assert torch.equal(captured, expected.bfloat16())

    data = a.data.view(torch.uint8)
    saved, side = data.clone(), torch.cuda.Stream()
    data.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        data.copy_(saved)
        result = cutegemm.mm(a, b)
    side.synchronize()
    assert torch.equal(result, expected.bfloat16())


@pytest.mark.parametrize("kernel", [None, "triton"][: 1 + (DEVICE == "cuda")])
def test_a_warm_call_from_new_threads(kernel):
    a, b, expected = operands("fp8_block", 72, 328, 2048)
    run(a, b)
    outs = [torch.empty_like(expected, dtype=torch.bfloat16) for _ in range(4)]
    run(a, b, out=outs[0])  # with `out`, nothing else touches CUDA in those threads
    cutegemm.mm(a, b, out=outs[0], kernel=kernel)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda out: cutegemm.mm(a, b, out=out, kernel=kernel), outs):
            assert torch.equal(result, expected.bfloat16())


@needs_gpu
@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:nvfp4"])
def test_a_call_allocates_only_its_output(formats):
    a, b, _ = operands(formats, 77, 328, 4384)
    workspaces = explain(a, b).kernel.startswith("sm80")  # which has no clusters to split K in
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    run(a, b)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1 + workspaces
