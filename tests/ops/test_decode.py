"""`decode_attention` and `append_kv`."""

from functools import partial

import pytest
import torch
from attention_cases import ERRORS, nans, on_device, random
from chips import CHIP
from exact import DEVICE, E4M3, E5M2, by_torch, needs_gpu, relative_error

from cutegemm import append_kv, decode_attention, explain
from cutegemm.formats.numeric import as_bytes

interpreted = pytest.mark.interpreted
CAPACITY = 384
BY_HEAD = torch.tensor([0.5, 0.03], device=DEVICE).view(1, 1, 2, 1)


class Filled:
    """A cache of NaN, into which each sequence's keys and values were appended."""

    def __init__(
        self, lengths, dtype, cache=None, page=0, size=64, heads=2, size_of_v=1, **factors
    ):
        shape = len(lengths), CAPACITY, heads, size
        self.k, self.v = random(dtype, shape, shape)
        self.v = (self.v + 1) * size_of_v
        self.lengths, self.page, self.options = on_device(lengths), page, {}
        if page:
            count = len(lengths) * CAPACITY // page
            self.options["block_table"] = (
                torch.randperm(count).view(len(lengths), -1).to(self.lengths)
            )
            shape = count, page, heads, size
        self.caches = [nans(shape, cache or dtype) for _ in range(2)]
        for name, value in factors.items():
            self.options[name] = nans((*shape[:3], 1), torch.float32) if value == "token" else value
        arguments = self.k, self.v, *self.caches, self.lengths
        is_cute = CHIP.folder != "triton" and not any("shift" in name for name in factors)
        kernel = explain(append_kv, *arguments, gpu=CHIP.gpu, **self.options).kernel
        assert kernel == f"{CHIP.folder if is_cute else 'triton_fallback'}.append_kv"
        append_kv(*arguments, **self.options)

    def stored(self, half, batch):
        """One sequence's keys or values as the cache has them, in float64."""
        table, length = self.options.get("block_table"), int(self.lengths[batch])

        def own(x):
            if not isinstance(x, torch.Tensor) or x.dim() < 4:
                return x
            x = x.double().expand(*self.caches[0].shape[:3], -1)
            return (x[batch] if table is None else x[table[batch]].flatten(0, 1))[:length]

        scale, shift = self.options.get(f"{half}_scale", 1), self.options.get(f"{half}_shift", 0)
        return own(self.caches[half == "v"]) * own(scale) + own(shift)

    def check(self, queries=1, group=5, rounding=0.0):
        batches, _, heads, size = self.k.shape
        (q,) = random(self.k.dtype, (batches, queries, group * heads, size))
        arguments = q, *self.caches, self.lengths
        is_cute = CHIP.folder != "triton" and size % 64 == 0 and self.page not in (1, 48)
        is_cute &= queries * group <= 64 and not any("shift" in name for name in self.options)
        is_cute &= CHIP.gpu.has_fp8 or self.caches[0].itemsize == 2
        kernel = explain(decode_attention, *arguments, gpu=CHIP.gpu, **self.options).kernel
        assert kernel == (
            f"{CHIP.folder}.decode" if is_cute else "triton_fallback.decode_attention"
        )
        out = decode_attention(*arguments, **self.options)
        for batch, length in enumerate(self.lengths.tolist()):
            k, v = self.stored("k", batch), self.stored("v", batch)
            assert relative_error(k, self.k[batch, CAPACITY - length :].double()) <= rounding
            assert relative_error(v, self.v[batch, CAPACITY - length :].double()) <= rounding
            assert relative_error(out[batch], by_torch(q[batch], k, v, True)) < ERRORS[q.dtype]


@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.every_chip
def test_a_16_bit_cache_with_nan_past_its_lengths(size):
    Filled([384, 0, 1, 129, 300], torch.bfloat16, size=size).check()


@interpreted
@pytest.mark.parametrize(("queries", "group", "page"), [(8, 9, 0), (3, 1, 48)])
def test_several_queries_are_causal_among_themselves(queries, group, page):
    Filled([200, 2], torch.float16, page=page, heads=1).check(queries, group)


@pytest.mark.parametrize("page", [0, 1, 16, 128])
def test_fp8_with_a_scale_for_each_token(page):
    scales = {"k_scale": "token", "v_scale": "token"}
    Filled([384, 0, 1, 129], torch.bfloat16, E4M3, page, 128, **scales).check(rounding=0.04)


@interpreted
def test_fp8_with_scales_and_shifts():
    factors = dict.fromkeys(("k_scale", "v_scale", "k_shift", "v_shift"), "token")
    Filled([130], torch.float16, E4M3, 16, heads=1, **factors).check(2, rounding=0.04)


@pytest.mark.parametrize(("cache", "rounding"), [(E4M3, 0.04), (E5M2, 0.08)])
def test_fp8_with_one_scale(cache, rounding):
    factors = {"k_scale": 0.02, "v_scale": BY_HEAD, "v_shift": torch.ones(1, device=DEVICE)}
    Filled([384, 77], torch.bfloat16, cache, k_shift=-0.25, **factors).check(rounding=rounding)


@pytest.mark.parametrize("size_of_v", [1e-7, 1e12])
def test_scales_far_outside_the_range_of_fp16(size_of_v):
    scales = {"k_scale": "token", "v_scale": "token", "size_of_v": size_of_v}
    Filled([384, 0, 1, 129], torch.bfloat16, E4M3, 0, 128, **scales).check(rounding=0.04)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("cache", "rounding"), [(None, 0.0), (E4M3, 0.04), (E5M2, 0.08)])
@pytest.mark.parametrize(
    ("queries", "group", "page", "scales"),
    [(1, 1, 0, (-0.02, BY_HEAD)), (2, 3, 32, (BY_HEAD, 0.25)), (8, 1, 16, ("token", "token"))],
)
def test_up_to_8_queries_of_size_128(dtype, cache, rounding, queries, group, page, scales):
    """Hopper has a kernel for these. The batch decides its splits, and its CTAs' size."""
    factors = dict(zip(("k_scale", "v_scale"), scales, strict=True)) if cache else {}
    for lengths in ([384, 0, 1, 17, 257], [*range(0, 385, 8)], [*range(0, 385, 5)]):
        Filled(lengths, dtype, cache, page, 128, **factors).check(queries, group, rounding)


@needs_gpu
@pytest.mark.parametrize(("capacity", "length"), [(1200, 1100), (20000, 19999), (20000, 300)])
def test_many_splits_of_one_sequence(capacity, length):
    q, k, v = random(torch.bfloat16, (1, 1, 4, 128), *[(1, capacity, 1, 128)] * 2)
    arguments = q, k, v, on_device([length])
    kernel = explain(decode_attention, *arguments).kernel
    assert kernel == f"{CHIP.folder}.decode" or CHIP.folder == "triton"
    out = decode_attention(*arguments)
    expected = by_torch(q[0], k[0, :length].double(), v[0, :length].double(), True)
    assert relative_error(out[0], expected) < ERRORS[q.dtype]


@needs_gpu
@pytest.mark.parametrize(("size", "cache"), [(64, None), (64, E4M3), (256, None), (256, E4M3)])
@pytest.mark.parametrize(("queries", "group"), [(1, 4), (9, 7)])
def test_other_head_sizes_and_more_queries(size, cache, queries, group):
    scales = {"k_scale": "token", "v_scale": "token"} if cache else {}
    filled = Filled([384, 0, 1, 17, 257], torch.bfloat16, cache, 16, size, **scales)
    filled.check(queries, group, 0.04 if cache else 0.0)


@needs_gpu
@pytest.mark.parametrize(
    ("batch", "kv_heads"), [(5, 1), (20, 1), (64, 1), (40, 4), (100, 1), (128, 1), (600, 1)]
)
def test_a_few_long_sequences_among_short_ones(batch, kv_heads):
    q, k, v = random(torch.float16, (batch, 1, 2 * kv_heads, 128), *[(1, 30000, kv_heads, 128)] * 2)
    lengths = [(i * 37) % 300 for i in range(batch)]
    lengths[1], lengths[3], lengths[-1] = 9000, 2500, 30000
    pages = torch.arange(30000 // 16).int().cuda().expand(batch, -1)
    arguments = q, *(x.view(-1, 16, kv_heads, 128) for x in (k, v)), on_device(lengths)
    kernel = explain(decode_attention, *arguments, block_table=pages).kernel
    assert kernel == f"{CHIP.folder}.decode" or CHIP.folder == "triton"
    for i, out in enumerate(decode_attention(*arguments, block_table=pages)):
        expected = by_torch(q[i], k[0, : lengths[i]], v[0, : lengths[i]])
        assert relative_error(out, expected) < ERRORS[q.dtype], i


@needs_gpu
def test_each_step_of_a_graph_sees_the_length_and_the_key_just_written():
    """The kernel prefetches before the previous one has finished, and must keep nothing of that."""
    q, k, v = random(torch.float16, (1, 1, 4, 128), *[(1, 40, 1, 128)] * 2)
    caches, lengths = [nans((1, 2048, 1, 128), q.dtype) for _ in range(2)], on_device([0])
    ends = on_device([*range(1, 41)])

    def steps():
        lengths.zero_()
        for i in range(40):
            append = partial(append_kv, k[:, i : i + 1], v[:, i : i + 1], *caches, ends[i : i + 1])
            for write in (append, partial(lengths.add_, 1))[:: -1 if i % 2 else 1]:
                write()
            yield decode_attention(q, *caches, lengths)

    list(steps())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = list(steps())
    for cache in caches:
        cache.fill_(torch.nan)
    graph.replay()
    for end, out in enumerate(outs, 1):
        assert relative_error(out, by_torch(q, k[:, :end], v[:, :end])) < ERRORS[q.dtype]


def test_what_hoppers_kernel_leaves_to_triton():
    def kernel(heads=16, size=128, page=16, offset=0, gpu="H100", **factors):
        q = torch.empty(2, 1, heads, size).half()
        k = torch.empty(4, page, 2, size + offset, dtype=E4M3)[..., offset:]
        lengths, table = torch.ones(2).int(), torch.tensor([[0], [1]]).int()
        return explain(
            decode_attention, q, k, k, lengths, block_table=table, gpu=gpu, **factors
        ).kernel

    assert kernel() == kernel(page=64, k_scale=torch.ones(())) == "sm90.decode"
    others = {"heads": 130, "size": 96, "page": 48, "offset": 8, "gpu": "A100", "k_shift": 1.0}
    for name, value in (others | {"v_scale": torch.ones(()).half()}).items():
        assert kernel(**{name: value}) == "triton_fallback.decode_attention", name


@pytest.mark.parametrize("size", [64, 128])
def test_a_cache_expanded_over_heads_gives_the_bits_of_the_packed_one(size):
    filled = Filled([384, 77], torch.bfloat16, size=size, heads=1)
    (q,) = random(torch.bfloat16, (2, 1, 5, size))
    expanded = [x.expand(-1, -1, 5, -1) for x in filled.caches]
    packed = decode_attention(q, *filled.caches, filled.lengths)
    assert torch.equal(decode_attention(q, *expanded, filled.lengths), packed)


def test_appending_one_token_changes_only_its_slot():
    filled = Filled([10, 383], torch.bfloat16, E4M3, 16, k_scale="token", v_scale="token")
    before = as_bytes(filled.caches[0]).clone()
    (new,) = random(torch.bfloat16, (2, 1, 2, 64))
    for _ in range(2):  # the second is past the end of one sequence's pages, and is dropped there
        filled.lengths += 1
        append_kv(new, new, *filled.caches, filled.lengths, **filled.options)
    assert (as_bytes(filled.caches[0]) != before).flatten(2).any(2).sum() == 3
    assert relative_error(filled.stored("k", 0)[-1], new[0, 0].double()) < 0.04


@interpreted
@pytest.mark.parametrize("size", [48, 128])
def test_pages_outside_the_cache_are_neither_written_nor_read(size):
    q, k, v = random(torch.float16, (2, 1, 2, size), *[(2, 64, 1, size)] * 2)
    memory = nans((2, 6, 16, 1, size), torch.float16)
    caches, table = memory[:, 1:5], on_device([[2, -1, 0, 4], [-(2**31), 2**31 - 1, -1, -1]])
    arguments = *caches, on_device([64, 2**31 - 1])
    append_kv(k, v, *arguments, block_table=table)
    assert memory[:, [0, 2, 4, 5]].isnan().all()
    kernel = explain(decode_attention, q, *arguments, block_table=table, gpu=CHIP.gpu).kernel
    assert (kernel == f"{CHIP.folder}.decode") == (CHIP.folder != "triton" and size == 128)
    out, kept = decode_attention(q, *arguments, block_table=table), [*range(16), *range(32, 48)]
    assert relative_error(out[0], by_torch(q[0], k[0, kept], v[0, kept])) < ERRORS[q.dtype]
    assert not out[1].any()


@needs_gpu
@pytest.mark.parametrize("size", [64, 128])
def test_one_graph_serves_every_length(size):
    filled = Filled([384, 384], torch.bfloat16, size=size)
    (q,) = random(torch.bfloat16, (2, 1, 10, size))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_attention(q, *filled.caches, filled.lengths)
    for length in (1, 65, 384):
        filled.lengths.fill_(length)
        graph.replay()
        expected = by_torch(q, filled.k[:, :length], filled.v[:, :length])
        assert relative_error(out, expected) < ERRORS[q.dtype]


@needs_gpu
@pytest.mark.parametrize("size", [64, 128])
def test_a_batch_of_65536(size):
    q, k, v = (torch.randn(65536, n, 1, size, device=DEVICE).half() for n in (1, 4, 4))
    caches, lengths = (torch.empty_like(k), torch.empty_like(v)), on_device([4] * 65536)
    append_kv(k, v, *caches, lengths)
    assert relative_error(decode_attention(q, *caches, lengths), by_torch(q, k, v)) < 6e-4


def test_refused():
    q, k = random(torch.bfloat16, (2, 1, 4, 64), (2, 8, 2, 64))
    lengths, fp8 = on_device([1, 2]), k.to(E4M3)
    for message, call in {
        "int32, not int64": lambda: decode_attention(q, k, k, lengths.long()),
        "lengths has 1 rows": lambda: decode_attention(q, k, k, lengths[:1]),
        "v_cache must be a tensor of bfloat16": lambda: decode_attention(q, k, fp8, lengths),
        "is for an FP8 cache": lambda: decode_attention(q, k, k, lengths, k_scale=2.0),
        r"or \[2, 8, 2, 1\]": lambda: decode_attention(q, fp8, fp8, lengths, v_scale=k[..., 0]),
        "the cache's 2 heads": lambda: append_kv(q, q, k, k, lengths),
        "must be float32": lambda: append_kv(k, k, fp8, fp8, lengths, k_scale=k[..., :1]),
        "no backward": lambda: decode_attention(q.clone().requires_grad_(), k, k, lengths),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@needs_gpu
@pytest.mark.parametrize(("batch", "kv_heads"), [(17, 1), (20, 3), (33, 4)])
def test_an_even_batch_whose_last_ctas_combine_its_splits(batch, kv_heads):
    shapes = (batch, 1, 4 * kv_heads, 128), *[(batch, 3000, kv_heads, 128)] * 2
    q, k, v = random(torch.bfloat16, *shapes)
    arguments = q, k, v, on_device([2990] * batch)
    kernel = explain(decode_attention, *arguments).kernel
    assert kernel == f"{CHIP.folder}.decode" or CHIP.folder == "triton"
    results = [decode_attention(*arguments) for _ in range(3)]
    assert all(torch.equal(x, results[0]) for x in results)
    for i, out in enumerate(results[0]):
        assert relative_error(out, by_torch(q[i], k[i, :2990], v[i, :2990])) < ERRORS[q.dtype]
