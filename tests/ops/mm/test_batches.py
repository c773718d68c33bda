"""A batched `b`, with the broadcasting and the 1-D operands of `torch.matmul`."""

import pytest
import torch
from exact import (
    DEVICE,
    batches,
    check,
    copied,
    explain,
    forced,
    guarded,
    integers,
    on_each_backend,
    run,
    same_bits,
)

import cutegemm


@on_each_backend("bf16", "fp8_row", "fp8_block", "bf16:nvfp4")
def test_each_product_has_its_own_matrices_and_scales(formats, backend):
    a, b, product = batches(formats, [5], [5], 141, 264, 416)
    bias, residual = integers(264, top=9).float(), integers(5, 141, 264, top=9).bfloat16()
    options = {"bias": bias, "residual": residual, "out_dtype": torch.bfloat16}
    check(product + bias + residual, a, b, **options, **forced(backend))
    assert set(copied(explain(a, b, kernel=backend))) <= {"partial sums"}


@pytest.mark.parametrize("backend", [None, "triton_fallback"])
@pytest.mark.parametrize(
    ("leading_a", "leading_b", "copies"),
    [
        ([], [3], False),
        ([2, 1], [3], False),
        ([2, 3], [2, 1], False),
        ([2, 3], [1, 1, 1], False),
        ([2, 1, 2], [3, 1], True),
    ],
)
def test_leading_dimensions_broadcast(leading_a, leading_b, copies, backend):
    a, b, expected = batches("fp8_block", leading_a, leading_b, 20, 136, 256)
    assert any(x.nbytes is None for x in explain(a, b).copies) == copies
    for _ in range(2):  # the second call is warm
        check(expected, a, b, **forced(backend))
        check(expected, a.data, b.data, a.scale, b.scale, **forced(backend))


def test_microscaled_operands_with_swizzled_scales():
    x, weights = integers(3, 70, 128).float(), integers(3, 72, 128, seed=1).float()
    a, b = (cutegemm.quantize(each, "mxfp8", layout="swizzled") for each in (x, weights))
    assert torch.equal(cutegemm.mm(a, b.mT, out_dtype=torch.float32), x @ weights.mT)
    with pytest.raises(ValueError, match="padding is not clear"):
        cutegemm.mm(a, b.data.mT, None, b.scale)


def test_a_raw_scale_may_have_one_value_for_each_matrix():
    a, b, product = batches("fp8", [3], [3], 20, 72, 128)
    scale_a, scale_b = (2 ** integers(3, 1, 1, seed=seed).float() for seed in (1, 2))
    check(product * scale_a * scale_b, a, b, scale_a, scale_b)
    check(product * scale_b / 2, a, b, 0.5, scale_b)
    check(a.double() @ b[0].double() * scale_a, a, b[0], scale_a, 1.0)


def test_attention_scores_from_heads_that_are_transposed_views():
    q, k = (guarded(integers(2, 50, 3, 64, seed=i).bfloat16()).transpose(1, 2) for i in (1, 2))
    check(q.double() @ k.double().mT, q, k.mT)
    check(q[0].double() @ k[0].double().mT, q[0], k[0].mT)


def test_operands_that_are_contiguous_along_their_rows_or_expanded():
    a, b, expected = batches("bf16", [3], [3], 72, 136, 200)
    check(expected, guarded(a.mT).mT, guarded(b))
    check(a.double() @ b[0].double(), a, b[0].expand(3, -1, -1))


def test_a_batch_with_a_gate_and_a_quantised_result():
    a, b, _ = batches("bf16", [3], [3], 1100, 512, 64)
    result = run(a, b, activation="swiglu", out_format="mxfp8")
    each = [run(a[i], b[i], activation="swiglu", out_dtype=torch.float32) for i in range(3)]
    assert same_bits(result, cutegemm.quantize(torch.stack(each).cpu(), "mxfp8"))


def test_a_misaligned_batch_is_copied():
    a, b, expected = batches("bf16", [4], [4], 200, 521, 332)
    assert len(explain(a, b).copies) >= 2
    check(expected, a, b)


@pytest.mark.parametrize("name", ["matmul", "bmm"])
def test_the_sample_inputs_of_torch(name):
    pytest.importorskip("expecttest")  # which torch's OpInfos import
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(x for x in op_db if x.name == name and not x.variant_test_name)
    samples = list(info.sample_inputs(DEVICE, torch.float32, requires_grad=True))
    assert samples
    for sample in samples:
        a, b = (x.detach().round().requires_grad_() for x in (sample.input, *sample.args))
        result, expected = cutegemm.mm(a, b), torch.matmul(a, b)
        assert torch.equal(result, expected)
        assert torch.equal(cutegemm.mm(a.detach(), b.detach()), expected)
        dy = integers(*expected.shape).float()
        gradients = (torch.autograd.grad(y, (a, b), dy) for y in (result, expected))
        assert all(map(torch.equal, *gradients))


def test_1_d_operands_take_the_other_options():
    x, w = integers(64).float(), integers(64, 32, seed=1).float()
    out = torch.ones(32, device=DEVICE)
    assert cutegemm.mm(x, w, residual=out, out=out) is out
    assert torch.equal(out, x @ w + 1)
    assert torch.equal(cutegemm.mm(x, x, residual=out[0]), x @ x + out[0])
    assert same_bits(cutegemm.mm(x, w, out_format="mxfp8"), cutegemm.quantize(x @ w, "mxfp8"))
    assert explain(w.T, x).problem.n == 1
