"""`attention` against torch's own, in float64."""

from itertools import accumulate

import pytest
import torch
from attention_cases import ERRORS, attention, on_each_backend, random
from chips import INTERPRETED
from exact import DEVICE, by_torch, needs_gpu, relative_error

interpreted = pytest.mark.interpreted


def inputs(queries, keys, size=64, dtype=torch.float16, batch=2, heads=(4, 2)):
    shapes = (batch, queries, heads[0], size), *[(batch, keys, heads[1], size)] * 2
    return random(dtype, *shapes)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [40, 64, 96, 128, 192, 256])
@on_each_backend
def test_head_sizes(size, causal, kernel):
    q, k, v = inputs(700, 700, size, torch.bfloat16)
    out = attention(q, k, v, causal=causal, kernel=kernel)
    assert relative_error(out, by_torch(q, k, v, causal)) < ERRORS[torch.bfloat16]


@interpreted
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (70, 333), (300, 70)])
@pytest.mark.parametrize("size", [64, 128][: 1 if INTERPRETED else 2])
def test_the_causal_mask_is_aligned_to_the_bottom_right(size, queries, keys):
    q, k, v = inputs(queries, keys, size, batch=1)
    out = attention(q, k, v, causal=True, scale=0.2)
    assert relative_error(out, by_torch(q, k, v, True, 0.2)) < ERRORS[torch.float16]
    assert not out[:, : max(queries - keys, 0)].any()


@interpreted
@pytest.mark.parametrize(
    ("causal", "qk", "pv"),
    [(False, None, None), (True, None, None), (True, "int8", None), (True, "int8", "fp8")][
        : 3 if INTERPRETED else 4
    ],
)
@on_each_backend
def test_packed_sequences_never_see_each_other(causal, qk, pv, kernel):
    queries, keys = [130, 0, 5, 64, 9, 3], [260, 7, 0, 64, 131, 4]
    q, k, v = (x[0] for x in inputs(sum(queries) + 2, sum(keys), batch=1, heads=(2, 1)))
    k[260:267], v[260:267] = torch.nan, torch.nan  # no query belongs with these
    starts = (torch.tensor([0, *accumulate(x)], device=DEVICE).int() for x in (queries, keys))
    options = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True))
    options |= {"pv": pv, "kernel": kernel}
    *parts, padding = attention(q, k, v, causal=causal, qk=qk, **options).split([*queries, 2])
    for part, *own in zip(parts, q[:-2].split(queries), k.split(keys), v.split(keys), strict=True):
        assert relative_error(part, by_torch(*own, causal)) < ERRORS[pv or qk or torch.float16]
    assert not padding.any()


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"qk": "int8", "pv": "fp8"}], ids=str)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_many_ragged_tiles_for_each_sm(size, options):
    lengths = [1500, 3, 0, 700, 129, 1, 128, 900, 385, 64]
    q, k, v = (x[0] for x in inputs(sum(lengths), sum(lengths), size, batch=1, heads=(32, 4)))
    starts, options = torch.tensor([0, *accumulate(lengths)]).int().cuda(), dict(options)
    options |= {"pv": None} if size > 128 else {}
    out = attention(q, k, v, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts, **options)
    for part, *own in zip(*(x.split(lengths) for x in (out, q, k, v)), strict=True):
        assert (
            relative_error(part, by_torch(*own, True))
            < ERRORS["fp8" if "qk" in options else q.dtype]
        )


@on_each_backend
@pytest.mark.parametrize(("qk", "size"), [(None, 128), ("int8", 128), ("fp8", 64), ("int8", 96)])
def test_fp8_values_whose_channels_differ_in_size(qk, size, kernel):
    q, k, v = inputs(700, 900, size, torch.bfloat16)
    sizes = 2.0 ** torch.linspace(-60, 60, size, device=DEVICE).round()
    out = attention(q, k, (v * sizes).bfloat16(), causal=True, qk=qk, pv="fp8", kernel=kernel)
    assert 0.01 < relative_error(out / sizes, by_torch(q, k, v, True)) < ERRORS["fp8"]


@on_each_backend
@pytest.mark.parametrize("top", [0, 4000, 8191])
def test_fp8_keeps_many_small_probabilities(top, kernel):
    q, k, v = (torch.zeros_like(x) for x in inputs(1, 8192, batch=1, heads=(1, 1)))
    q[..., 0], k[:, top, :, 0], v[:] = 1, 13, 64
    v[:, top] = 0
    out = attention(q, k, v, scale=1.0, pv="fp8", kernel=kernel)
    assert relative_error(out, by_torch(q, k, v, scale=1.0)) < 0.02


@pytest.mark.parametrize("size", [96, 128])
@pytest.mark.parametrize("qk", ["int8", "fp8"])
def test_8_bit_scores_are_not_hurt_by_an_offset_in_k(qk, size):
    q, k, v = inputs(700, 700, size, torch.bfloat16)
    k[..., :4] += 30
    error = relative_error(attention(q, k, v, causal=True, qk=qk), by_torch(q, k, v, True))
    assert ERRORS[torch.bfloat16] < error < ERRORS[qk]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("qk", [None, "int8", "fp8"])
def test_views_of_a_fused_projection_with_more_blocks_than_stages(qk, dtype):
    (fused,) = random(dtype, (2, 5, 1100, 128))
    q, k, v = fused.transpose(1, 2).split([3, 1, 1], 2)
    for causal in (False, True):
        out = attention(q[:, 300:], k, v, causal=causal, qk=qk)
        assert relative_error(out, by_torch(q[:, 300:], k, v, causal)) < ERRORS[qk or dtype]


def test_8_bit_scores_pass_on_a_nan():
    q, k, v = inputs(700, 700, 128, torch.bfloat16)
    q[0, 5, 1, 3] = torch.nan
    is_nan = attention(q, k, v, causal=True, qk="int8").isnan()
    assert is_nan[0, 5, 1].all()
    assert is_nan.sum() == 128


@needs_gpu
@pytest.mark.parametrize("qk", [None, "int8"])
def test_scores_that_overflow_stay_in_their_tile(qk):
    """Each SM takes tiles of both kinds in turn, and keeps its accumulators between them."""
    q, k, v = inputs(512, 512, 128, torch.bfloat16, batch=64, heads=(3, 1))
    expected = attention(q, k, v, qk=qk, pv="fp8")
    q[::2] *= 1e30
    k[::2] *= 1e30
    assert torch.equal(attention(q, k, v, qk=qk, pv="fp8")[1::2], expected[1::2])


@on_each_backend
def test_fp16_sums_do_not_overflow(kernel):
    q, k, v = inputs(300, 700)
    q, v = q / 8, 20000 + 5000 * v
    out = attention(q, k, v, accumulate="fp16", kernel=kernel)
    assert relative_error(out, by_torch(q, k, v)) < 2e-3


@interpreted
@on_each_backend
def test_fp16_sums_keep_many_small_probabilities(kernel):
    q, k, v = (torch.zeros_like(x) for x in inputs(1, 8192, batch=1, heads=(1, 1)))
    q[..., 0], k[:, 0, :, 0], v[:, 1:] = 1, 13, 64
    out = attention(q, k, v, scale=1.0, accumulate="fp16", kernel=kernel)
    assert relative_error(out, by_torch(q, k, v, scale=1.0)) < 0.02


@interpreted
@pytest.mark.parametrize("size", [64, 128])
def test_the_largest_fp16_scores_choose_the_best_key(size):
    q, k, v = inputs(150, 400, size, batch=1, heads=(1, 1))
    q, k = ((x * 2e4).clamp(-6e4, 6e4) for x in (q, k))
    for causal in (False, True):
        assert torch.equal(attention(q, k, v, causal=causal), by_torch(q, k, v, causal).half())
    if not INTERPRETED:
        assert relative_error(attention(q, k, v, pv="fp8"), by_torch(q, k, v)) < ERRORS["fp8"]


@pytest.mark.parametrize("rise", [0.5, 2.7, 2.8, 20.0])
@on_each_backend
def test_scores_that_rise_with_each_block_of_keys(rise, kernel):
    """Hopper's running maximum moves only when it has fallen behind by 4 ln 2."""
    q, k, v = inputs(200, 2048, 128, batch=1, heads=(1, 1))
    q[..., 0], k[0, :, 0, 0] = 1, torch.arange(2048, device=DEVICE) // 128 * rise
    q[..., 1:] /= 64
    out = attention(q, k, v, scale=1.0, kernel=kernel)
    assert relative_error(out, by_torch(q, k, v, scale=1.0)) < ERRORS[torch.float16]


@interpreted
@pytest.mark.parametrize("qk", [None, "int8"])
@pytest.mark.parametrize(
    "starts", [(0, 300, 500, 0, 0, 0), (-(2**31), 300, 2**31 - 1, -5)], ids=["zeros", "outside"]
)
def test_starts_that_decrease_or_lie_outside_the_tensors(starts, qk):
    q, k, v = (x[0] for x in inputs(500, 500, batch=1, heads=(1, 1)))
    starts = torch.tensor(starts, dtype=torch.int32, device=DEVICE)
    out = attention(q, k, v, causal=True, qk=qk, cu_seqlens_q=starts, cu_seqlens_k=starts)
    expected = torch.cat([by_torch(q[x], k[x], v[x], True) for x in (slice(300), slice(300, 500))])
    assert relative_error(out, expected) < ERRORS[qk or torch.float16]


@interpreted
def test_any_strides_and_scale():
    (fused,) = random(torch.float16, (1, 3, 2, 150, 41))
    q, k, v = (fused[:, i, :, :, 1:].transpose(1, 2) for i in range(3))
    k, v = (x[:, :, :1].expand(q.shape) for x in (k, v))
    for scale in (-0.1, 0.0)[: 1 if INTERPRETED else 2]:
        out = attention(q, k, v, causal=True, scale=scale)
        assert relative_error(out, by_torch(scale * q.double(), k, v, True, 1)) < 6e-4


def test_no_keys_and_no_queries():
    q, k, v = inputs(5, 5)
    assert torch.equal(attention(q, k[:, :0], v[:, :0]), torch.zeros_like(q))
    assert attention(q[:, :0], k, v).shape == (2, 0, 4, 64)


@needs_gpu
def test_extra_memory_is_linear_in_the_length():
    q, k, v = inputs(16384, 16384, 128, torch.bfloat16, batch=1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(q, k, v, causal=True, qk="int8")
    assert torch.cuda.max_memory_allocated() - before < q.nbytes + k.nbytes


def test_refused():
    q, k, v = inputs(5, 7)
    starts = torch.tensor([0, 5], device=DEVICE)
    for message, call in {
        "bfloat16 or float16, not float32": lambda: attention(q.float(), k, v),
        r"must be \[B, S, H, D\]": lambda: attention(q[0], k[0], v[0]),
        "transpose": lambda: attention(*(x.transpose(1, 2) for x in (q, k, v))),
        "k and v must match": lambda: attention(q, k, v[:, 1:]),
        "a batch of 1": lambda: attention(q[:1], k, v),
        "'int8', 'fp8'": lambda: attention(q, k, v, qk="int4"),
        "pv='int8' is not one": lambda: attention(q, k, v, pv="int8"),
        "Pass both": lambda: attention(q[0], k[0], v[0], cu_seqlens_q=starts.int()),
        "int32, not int64": lambda: attention(
            q[0], k[0], v[0], cu_seqlens_q=starts, cu_seqlens_k=starts
        ),
        "no backward": lambda: attention(q.clone().requires_grad_(), k, v),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
