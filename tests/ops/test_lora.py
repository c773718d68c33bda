"""LoRA against float64 autograd."""

from dataclasses import replace

import pytest
import torch
from exact import (
    DEVICE,
    explain,
    guarded,
    integers,
    needs_gpu,
    operand,
    own_plans,
    prepare,
    relative_error,
)
from torch.utils.checkpoint import checkpoint

from cutegemm import LoRA, linear, lora_linear, multi_lora_linear
from cutegemm.core.gemm import GemmArgs, LowRank, LowRankInputs
from cutegemm.dispatch import binding
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.operand import Operand
from cutegemm.ops.gemm.dequantize import values_of
from cutegemm.reference.lora import unpack_bits

interpreted = pytest.mark.interpreted
ERRORS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def tensors(dtype, *shapes):
    torch.manual_seed(1)
    return [guarded(torch.randn(shape).to(DEVICE, dtype)).requires_grad_() for shape in shapes]


def kept(run):
    """The result, and the tensors that it keeps for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return run(), saved


def mask_among(saved, k):
    return next((unpack_bits(x, k) for x in saved if x.dtype == torch.int32), 1)


def by_formula(x, weight, bias, adapters, segments, mask):
    parts, top = [], 0
    for owner, rows in segments:
        part = x[top : top + rows] @ weight.T + bias
        if owner is not None:
            a, b, scaling, p = adapters[owner]
            dropped = (x * mask)[top : top + rows] / (1 - p)
            part = part + scaling * dropped @ a.T @ b.T
        parts.append(part)
        top += rows
    return torch.cat(parts)


def check(dtype, n, k, settings, segments, weight=None, adapter_dtype=None):
    """`settings` has each adapter's rank and dropout."""
    m = sum(rows for _, rows in segments)
    x, plain, bias, dy = tensors(dtype, (m, k), (n, k), n, (m, n))
    matrices = tensors(adapter_dtype or dtype, *(s for r, _ in settings for s in ((r, k), (n, r))))

    def adapters(matrices):
        return [
            LoRA(*matrices[2 * i : 2 * i + 2], 1 + i / 2, p) for i, (_, p) in enumerate(settings)
        ]

    base, inputs = weight or plain, [x, bias, *matrices, *[plain] * (weight is None)]
    y, saved = kept(lambda: multi_lora_linear(x, base, adapters(matrices), segments, bias=bias))
    wide = [each.detach().double().requires_grad_() for each in inputs]
    values, mask = weight.dequantize(torch.float64) if weight else wide[-1], mask_among(saved, k)
    expected = by_formula(wide[0], values, wide[1], adapters(wide[2:]), segments, mask)
    wanted = torch.autograd.grad(expected, wide, dy.double(), materialize_grads=True)
    results = y, *torch.autograd.grad(y, inputs, dy)
    for number, (got, right) in enumerate(zip(results, (expected, *wanted), strict=True)):
        assert relative_error(got.detach(), right.detach()) < ERRORS[dtype], number
    return mask


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("rank", [1, 8, 24, 128])
def test_one_adapter(rank, p):
    check(torch.bfloat16, 520, 1096, [(rank, p)], [(0, 1100)])


@interpreted
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_odd_sizes(dtype):
    check(dtype, 67, 101, [(3, 0.5)], [(0, 45)], adapter_dtype=torch.float32)


@interpreted
def test_nine_adapters_an_empty_segment_and_rows_with_none():
    settings = [(1, 0.5), (8, 0), (24, 0.1), (128, 0.2), (16, 0), (4, 0.3), (8, 0), (2, 0), (5, 0)]
    segments = [(3, 37), (None, 5), (0, 1), (4, 0), (8, 3), (1, 9), (2, 7), (3, 2), (5, 4), (7, 6)]
    mask = check(torch.float16, 72, 136, settings, segments)
    assert mask[43:55].all()
    assert not mask[:37].all()


def test_long_segments_that_come_back_to_an_adapter():
    segments = [(1, 700), (0, 513), (None, 100), (1, 1031)]
    check(torch.bfloat16, 520, 1096, [(16, 0.1), (32, 0.0)], segments)


@pytest.mark.parametrize("rows", [40, 600])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_tensor", "int8_row", "mxfp4", "nvfp4"])
def test_a_quantised_base(format, rows):
    check(torch.bfloat16, 264, 416, [(16, 0.1)], [(0, rows)], operand(format, 264, 416)[0])


def test_named_activations_are_quantised_for_the_base_alone():
    x, a, b = (t.detach() for t in tensors(torch.bfloat16, (600, 416), (16, 416), (264, 16)))
    weight = operand("fp8_block", 264, 416)[0]
    y = lora_linear(x, weight, a, b, 0.01, activations="fp8_group")
    expected = (
        linear(x, weight, activations="fp8_group") + 0.01 * x.double() @ (b.double() @ a.double()).T
    )
    assert relative_error(y, expected) < 4e-3


@interpreted
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_the_dequantiser_is_exact(layout):
    names = ["fp8_tensor", "int8_row", "fp8_group", "fp8_block"] * (layout == "linear")
    for name in [*names, "mxfp8", "mxfp4", "nvfp4"]:
        weight, value = operand(name, 133, 160, layout=layout, group=64)
        assert torch.equal(values_of(weight.T.parts, torch.float16).double(), value.T), name


@pytest.mark.every_chip
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", [(1093, 4616, 200, 72), (77, 328, 4384, 8)], ids=str)
def test_every_config_of_the_low_rank_step_is_exact(shape, masked):
    """Forward takes `weight.T` and no mask; backward takes `weight`, and may have one."""
    m, n, k, rank = shape
    a, weight, s, up = (
        integers(*size).bfloat16() for size in ((m, k), (n, k), (m, rank), (n, rank))
    )
    mask = torch.randint(-(2**31), 2**31, (m, -(-n // 32)), device=DEVICE).int() if masked else None
    term = s.double() @ up.double().T * (unpack_bits(mask, n) if masked else 1)
    expected = (a.double() @ weight.double().T + term).bfloat16()
    b, up = (guarded(weight.T), guarded(up.T).T) if masked else (guarded(weight).T, guarded(up))
    problem = replace(explain(a, b).problem, low_rank=LowRank(rank, masked))
    for plan in own_plans(problem, "low_rank"):
        prepare(plan, plan)
        if DEVICE == "cuda":
            out = guarded(torch.full_like(expected, torch.nan))
            parts = (Operand(FORMATS["bf16"], x) for x in (guarded(a), b))
            binding.bind(plan, True)(
                GemmArgs(out, *parts, low_rank=LowRankInputs(guarded(s), up, mask))
            )
            assert torch.equal(out, expected), plan


@pytest.fixture
def layer():
    x, weight, a, b = tensors(torch.bfloat16, (2, 300, 1096), (520, 1096), (16, 1096), (520, 16))

    def run(x=x, p=0.1):
        return lora_linear(x, weight.detach(), a, b, 2.0, dropout=p)

    run.inputs, run.weight = [x, a, b], weight
    return run


def with_gradients(layer, run=None, seed=0):
    torch.manual_seed(seed)
    y = (run or layer)(layer.inputs[0])
    return y, *torch.autograd.grad(y, layer.inputs, torch.ones_like(y))


def test_dropout_follows_torchs_generator_with_the_same_bits_every_run(layer):
    first = with_gradients(layer)
    for _ in range(10 if DEVICE == "cuda" else 1):
        assert all(map(torch.equal, first, with_gradients(layer)))
    assert not torch.equal(layer(), first[0])
    assert not torch.equal(with_gradients(layer, seed=1)[0], first[0])


@pytest.mark.parametrize("p", [0.1, 0.9, 1.0])
def test_dropout_drops_its_share_independently(layer, p):
    mask = mask_among(kept(lambda: layer(p=p))[1], 1096).double()
    assert abs(mask.mean() - (1 - p)) < 2e-3
    assert (mask.mean(0) - (1 - p)).abs().max() < 0.07
    for dim, shift in ((0, 1), (1, 1), (1, 32)):
        assert abs((mask * mask.roll(shift, dim)).mean() - (1 - p) ** 2) < 3e-3


def test_checkpointing_uses_the_forwards_mask(layer):
    again = with_gradients(layer, lambda x: checkpoint(layer, x, use_reentrant=False))
    assert all(map(torch.equal, with_gradients(layer), again))


def test_backward_keeps_x_s_and_a_bit_for_each_value(layer):
    given = {x.data_ptr() for x in (*layer.inputs, layer.weight)}
    new = [x for x in kept(layer)[1] if x.data_ptr() not in given]
    assert sum(x.untyped_storage().nbytes() for x in new) == 600 * (2 * 16 + 4 * 35)


@needs_gpu
def test_a_cuda_graph_draws_a_new_mask_on_each_replay():
    x, weight, a, b = tensors(torch.bfloat16, (600, 1096), (520, 1096), (16, 1096), (520, 16))
    adapters, segments = [LoRA(a, b, 1.0, 0.1), LoRA(a, b, 2.0, 0.5)], [(1, 250), (0, 350)]

    def step():
        y = multi_lora_linear(x, weight.detach(), adapters, segments)
        return y.detach(), *torch.autograd.grad(y, [x, a, b], torch.ones_like(y))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.manual_seed(5)
        eager = step(), step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    torch.manual_seed(5)
    for expected in eager:
        graph.replay()
        assert all(map(torch.equal, captured, expected))


def test_no_rows():
    x, weight, a, b = tensors(torch.bfloat16, (3, 64), (32, 64), (8, 64), (32, 8))
    y = lora_linear(x[:0], weight.detach(), a, b, 1.0, dropout=0.5)
    assert y.shape == (0, 32)
    assert not any(each.any() for each in torch.autograd.grad(y.sum(), [a, b]))


def test_refused():
    x, w, a, b = tensors(torch.bfloat16, (6, 64), (32, 64), (8, 64), (32, 8))
    adapter = LoRA(a, b, 1.0)
    for message, call in {
        r"lora_a has shape \[64, 8\], but must be \[r, K=64\]": lambda: lora_linear(
            x, w, a.T, b, 1
        ),
        r"must be \[N=32, r=8\]": lambda: lora_linear(x, w, a, b[:, :4], 1),
        "from 0 to 1": lambda: lora_linear(x, w, a, b, 1, dropout=10),
        "Python number": lambda: lora_linear(x, w, a, b, a[0, 0]),
        "weight is float32": lambda: lora_linear(x, w.float(), a, b, 1),
        "does not pair": lambda: lora_linear(x, w, a, b, 1, activations="fp8_row"),
        "hold 5 rows, but x has 6": lambda: multi_lora_linear(x, w, [adapter], [(0, 5)]),
        "adapter 1 of 1": lambda: multi_lora_linear(x, w, [adapter], [(1, 6)]),
        "A segment must be": lambda: multi_lora_linear(x, w, [adapter], [6]),
        r"Use LoRA\(": lambda: multi_lora_linear(x, w, [(a, b, 1.0)], [(0, 6)]),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("adapter_dtype", [torch.float16, torch.float32])
def test_a_large_scaling_does_not_overflow_fp16(adapter_dtype):
    x = torch.full((4, 64), 64.0, dtype=torch.float16, device=DEVICE)
    a, b = (
        torch.full(shape, value, dtype=adapter_dtype, device=DEVICE, requires_grad=True)
        for shape, value in (((8, 64), 1.0), ((16, 8), 2**-10))
    )
    y = lora_linear(x, x.new_zeros(16, 64), a, b, 32)
    assert y.unique().tolist() == [1024]
    y.backward(torch.full_like(y, 2**-8))
    assert (a.grad.unique().tolist(), b.grad.unique().tolist()) == ([0.5], [2048])


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("poisoned", [2, 3], ids=["A", "B"])
def test_an_adapter_that_is_not_finite_spoils_only_its_own_rows(poisoned, value, format):
    x, weight, *matrices = tensors(torch.bfloat16, (24, 64), (32, 64), *[(8, 64), (32, 8)] * 2)
    weight = weight.detach() if format == "bf16" else operand(format, 32, 64)[0]
    adapters = [LoRA(*matrices[:2], 2.0), LoRA(*matrices[2:], 2.0)]

    def run():
        y = multi_lora_linear(x, weight, adapters, [(0, 8), (None, 8), (1, 8)])
        dx, *own = torch.autograd.grad(y.square().sum(), [x, *matrices[:2]])
        return y[16:], [y[:16], dx[:16], *own]

    _, expected = run()
    matrices[poisoned].data[3, 5] = value
    spoiled, others = run()
    assert all(map(torch.equal, others, expected))
    assert not spoiled[:, 3].isfinite().any()
