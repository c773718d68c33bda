"""Windows, soft caps, sinks, key masks, the log-sum-exp and V's head size, in both ops."""

from itertools import accumulate

import pytest
import torch
from attention_cases import (
    ERRORS,
    HEADS,
    SINKS,
    assert_close,
    attention,
    by_rows,
    decode,
    inputs,
    nans,
    on_device,
    on_each_backend,
    random,
)
from chips import INTERPRETED
from exact import DEVICE, E4M3, needs_gpu, relative_error

import cutegemm

pytestmark = pytest.mark.interpreted
CASES = {
    "a window of 1": {"window": 1},
    "a window": {"window": 200},
    "an endless window": {"window": 2**40},
    "a soft cap": {"softcap": 1.5},
    "a wide soft cap": {"softcap": 5000},
    "sinks": {"sinks": SINKS.half()},
    "all": {"window": 70, "softcap": 8.0, "sinks": SINKS},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("queries", "keys"), [(140, 400), (20, 9)])
@on_each_backend
def test_whole_sequences(queries, keys, case, kernel):
    q, k, v = inputs(1, queries, keys, (128, 128))
    out, lse = attention(q, k, v, causal=True, return_lse=True, kernel=kernel, **CASES[case])
    assert_close((out[0], lse[0]), by_rows(q[0], k[0], v[0], **CASES[case]))


@needs_gpu
@pytest.mark.parametrize("sizes", [(64, 64), (256, 256), (128, 256)], ids=str)
def test_a_window_of_several_blocks(sizes):
    q, k, v = inputs(1, 900, 1000, sizes)
    options = CASES["all"] | {"window": 500}
    out, lse = attention(q, k, v, causal=True, return_lse=True, **options)
    assert_close((out[0], lse[0]), by_rows(q[0], k[0], v[0], **options))
    out, lse = decode(q[:, -5:], k, v, on_device([1000]), **options)
    assert_close((out[0], lse[0]), by_rows(q[0, -5:], k[0], v[0], **options))


@needs_gpu
@pytest.mark.parametrize("group", [3, 6, 12])
@pytest.mark.parametrize("size", [192, 256])
def test_each_head_of_a_tile_has_its_own_sink_and_lse(size, group):
    """On Hopper these tiles have one, two and four heads."""
    shapes = (8, 200, 2 * group, size), *[(8, 900, 2, size)] * 2
    q, k, v, sinks = random(torch.float16, *shapes, (2 * group,))
    mask = (torch.arange(900, device=DEVICE) % 7 != 3).repeat(8, 1)
    k[~mask], v[~mask] = torch.nan, torch.nan
    options = {"window": 700, "sinks": 4 * sinks, "key_mask": mask}
    out, lse = attention(q, k, v, causal=True, return_lse=True, **options)
    for i, kv_head in ((0, 1), (7, 0), (7, 1)):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        own = options | {"sinks": 4 * sinks[heads], "key_mask": mask[i].tolist()}
        expected = by_rows(q[i, :, heads], k[i, :, kv_head:], v[i, :, kv_head:], **own)
        assert_close((out[i, :, heads], lse[i, :, heads]), expected)


@pytest.mark.parametrize(
    ("qk", "pv"), [(None, None), ("int8", None), ("int8", "fp8")][: 2 if INTERPRETED else 3]
)
@pytest.mark.parametrize("case", ["sinks", "all"])
@on_each_backend
def test_packed_sequences_whose_keys_have_a_mean(case, qk, pv, kernel):
    queries, keys = [130, 5, 40], [150, 0, 41]
    q, k, v = (x[0] for x in inputs(1, sum(queries) + 1, sum(keys), (192, 128)))
    k[:150, :, :4] += 9
    starts = (on_device([0, *accumulate(x)]) for x in (queries, keys))
    options = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True)) | CASES[case]
    result = attention(
        q, k, v, causal=True, qk=qk, pv=pv, return_lse=True, kernel=kernel, **options
    )
    parts = zip(q.split([*queries, 1]), k.split([*keys, 0]), v.split([*keys, 0]), strict=True)
    expected = zip(*(by_rows(*part, **CASES[case]) for part in parts), strict=True)
    assert_close(result, [torch.cat(x) for x in expected], ERRORS[pv or qk or torch.float16])


@pytest.mark.parametrize("case", ["a window", "sinks"])
@pytest.mark.parametrize("sizes", [(40, 72), (64, 64), (128, 128), (256, 256)])
@on_each_backend
def test_masked_keys_have_no_effect(sizes, case, kernel):
    q, k, v = inputs(2, 140, 300, sizes)
    mask = torch.ones(2, 300, dtype=torch.bool, device=DEVICE)
    mask[0, :170] = mask[1, 20:30] = mask[1, 280:] = False
    k[~mask], v[~mask] = torch.nan, torch.nan
    options = CASES[case] | {"key_mask": mask}
    whole = attention(q, k, v, causal=True, return_lse=True, kernel=kernel, **options)
    count = 140 if sizes[0] == 40 else 3  # the CuTe kernel takes only a few
    last = decode(q[:, -count:], k, v, on_device([300, 300]), kernel=kernel, **options)
    for i in range(2):
        out, lse = by_rows(q[i], k[i], v[i], **CASES[case], key_mask=mask[i].tolist())
        assert_close((whole[0][i], whole[1][i]), (out, lse))
        assert_close((last[0][i], last[1][i]), (out[-count:], lse[-count:]))


@on_each_backend
def test_masked_keys_in_packed_sequences(kernel):
    q, k, v = (x[0] for x in inputs(1, 330, 330))
    mask, starts = torch.arange(330, device=DEVICE) % 7 != 3, on_device([0, 130, 130, 330])
    k[~mask], v[~mask] = torch.nan, torch.nan
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "key_mask": mask, "kernel": kernel}
    result = attention(q, k, v, causal=True, return_lse=True, **options)
    parts = [
        by_rows(q[x], k[x], v[x], key_mask=mask[x].tolist()) for x in (slice(130), slice(130, 330))
    ]
    assert_close(result, [torch.cat(x) for x in zip(*parts, strict=True)])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("queries", "lengths"), [(1, [500]), (3, [2, 300, 0]), (70, [290])])
@on_each_backend
def test_decoding(queries, lengths, case, kernel):
    q, k, v = inputs(len(lengths), queries, 512)
    for i, length in enumerate(lengths):
        first = max(length - queries + 1 - CASES[case].get("window", length), 0)
        v[i, :first], v[i, length:] = torch.nan, torch.nan
    out, lse = decode(q, k, v, on_device(lengths), kernel=kernel, **CASES[case])
    for i, end in enumerate(lengths):
        assert_close((out[i], lse[i]), by_rows(q[i], k[i, :end], v[i, :end], **CASES[case]))


@needs_gpu
@pytest.mark.parametrize("batch", [2, 7, 16, 66, 67, 200])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_batch_that_is_uneven_enough_for_a_plan(size, batch):
    """From one to half of the sequences are long, so fewer and fewer CTAs help to combine each."""
    keys, options = 16000, CASES["all"] | {"window": 14000}
    q, k, v = inputs(1, 2 * batch, keys, (size, size))
    q, caches = q.view(batch, 2, HEADS, size), [x.view(-1, 16, 1, size) for x in (k, v)]
    table = on_device([*range(keys // 16)]).expand(batch, -1)
    torch.manual_seed(batch)
    for count in {1, batch // 8 + 1, batch // 2}:
        lengths = torch.randint(0, 400, [batch])
        lengths[:count] = keys // (1 + torch.arange(count) % 5)
        lengths = lengths[torch.randperm(batch)].tolist()
        out, lse = decode(q, *caches, on_device(lengths), block_table=table, **options)
        for i, end in enumerate(lengths):
            assert_close((out[i], lse[i]), by_rows(q[i], k[0, :end], v[0, :end], **options))


@pytest.mark.parametrize("length", [0, 200])
@on_each_backend
def test_a_paged_fp8_cache_with_two_head_sizes(length, kernel):
    q, k, v = inputs(1, 12, 200, (192, 128))
    caches = [nans((13, 16, 1, x.shape[3]), E4M3) for x in (k, v)]
    scales = {name: nans((13, 16, 1, 1), torch.float32) for name in ("k_scale", "v_scale")}
    options = scales | {"block_table": on_device([[*range(12, -1, -1)]])}
    cutegemm.append_kv(k, v, *caches, on_device([length]), **options)
    pairs = zip(caches, scales.values(), strict=True)
    stored = [(x.double() * scale).flip(0).flatten(0, 1)[:length] for x, scale in pairs]
    assert relative_error(stored[1], v[0, :length].double()) < 0.04
    out, lse = decode(q, *caches, on_device([length]), kernel=kernel, **options, **CASES["all"])
    assert_close((out[0], lse[0]), by_rows(q[0], *stored, **CASES["all"]))


def test_no_keys_leave_the_sinks():
    q, k, v = inputs(1, 3, 0, (64, 32))
    out, lse = attention(q, k, v, sinks=SINKS, return_lse=True)
    assert torch.equal(out, q.new_zeros(1, 3, HEADS, 32))
    assert torch.equal(lse, SINKS.expand(1, 3, -1))


@pytest.mark.parametrize("return_lse", [False, True])
def test_compiled_calls_give_the_same_bits(return_lse):
    def both(q, k, v, lengths):
        options = CASES["all"] | {"return_lse": return_lse, "key_mask": k[..., 0, 0] > 0}
        whole = cutegemm.attention(q, k, v, causal=True, **options)
        return whole, cutegemm.decode_attention(q, k, v, lengths, **options)

    arguments = *inputs(2, 4, 90, (64, 32)), on_device([90, 7])
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), both(*arguments), rtol=0, atol=0)


def test_refused():
    q, k, v = inputs(2, 5, 7)
    mask = k[..., 0, 0] > 0
    for message, options in {
        "causal=True": {"window": 3},
        "at least 1": {"window": 0, "causal": True},
        "above 0": {"softcap": 0.0},
        "each of 2 heads": {"sinks": SINKS[:1]},
        "no backward": {"sinks": SINKS.clone().requires_grad_()},
        "bool, not int32": {"key_mask": mask.int()},
        r"needs \[2, 7\]": {"key_mask": mask[:, :5]},
        "Pack the keys": {"key_mask": mask, "qk": "int8"},
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            cutegemm.attention(q, k, v, **options)
