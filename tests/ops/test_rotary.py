"""`rotate`, and decoding that rotates and appends first."""

import pytest
import torch
from attention_cases import nans, on_device, on_each_backend, random
from chips import CHIP
from exact import DEVICE, E4M3, plan_of, relative_error, same_bits

import cutegemm
from cutegemm import Rotary
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.quantized import as_quantized
from cutegemm.ops.attention.decode import APPEND_AND_DECODE, Decode

pytestmark = [pytest.mark.interpreted, pytest.mark.every_chip]


def projected(batch, positions, heads, size):
    """Q, K and V as slices of one tensor, as a joined product leaves them."""
    return random(torch.float16, (batch, positions, sum(heads), size))[0].split(heads, 2)


def rotary_for(q, kind):
    batch, positions, _, size = q.shape
    angles = 9 * torch.rand(1 if kind == "half" else batch, positions, size // 2, device=DEVICE)
    if kind == "half":
        return Rotary(angles.cos(), angles.sin())
    tables = [x.repeat(1, 1, 2).half() for x in (angles.cos(), angles.sin())]
    gains = torch.randn(2, size, device=DEVICE).half()
    return Rotary(*tables, *gains, 0.25, 1.0) if kind == "normed" else Rotary(*tables)


def by_complex_numbers(x, rotary, gain):
    x, half = x.double(), x.shape[3] // 2
    if gain is not None:
        x = torch.nn.functional.rms_norm(x, [2 * half], gain.double() + rotary.offset, rotary.eps)
    turn = torch.complex(*(y[:, :, None, :half].double() for y in rotary[:2]))
    result = torch.complex(*x.split(half, 3)) * turn
    return torch.cat([result.real, result.imag], 3)


@pytest.mark.parametrize("kind", ["whole", "half", "normed"])
@pytest.mark.parametrize("size", [6, 64, 80, 256])
@on_each_backend
def test_rotate(size, kind, kernel):
    q, k, _ = projected(2, 5, (9, 3, 3), size)
    rotary = rotary_for(q, kind)
    plan = cutegemm.explain(cutegemm.rotate, q, k, rotary, gpu=CHIP.gpu, kernel=kernel)
    assert plan.kernel == f"{'triton_fallback' if kernel or size % 16 else CHIP.folder}.rotate"
    results = cutegemm.rotate(q, k, rotary, kernel=kernel)
    for result, x, gain in zip(results, (q, k), rotary[2:4], strict=True):
        torch.testing.assert_close(result, by_complex_numbers(x, rotary, gain).half())


def test_gradients_reach_the_inputs_and_the_gains():
    q, k, _ = (x.clone().requires_grad_() for x in projected(1, 3, (4, 2, 2), 16))
    rotary = rotary_for(q, "normed")
    rotary = rotary._replace(q_gain=rotary.q_gain.clone().requires_grad_())
    expected = (
        by_complex_numbers(q, rotary, rotary.q_gain),
        by_complex_numbers(k, rotary, rotary[3]),
    )
    ours, theirs = (
        torch.autograd.grad(x.sum() + 2 * y.sum(), [q, k, rotary.q_gain])
        for x, y in (cutegemm.rotate(q, k, rotary), expected)
    )
    assert all(relative_error(*pair) < 2e-3 for pair in zip(ours, theirs, strict=True))


def caches_for(k, lengths, dtype, paged):
    """The arguments for a cache that holds NaN from the new positions on."""
    (batch, positions, heads, size), capacity = k.shape, 16 * -(-max(lengths) // 16)
    caches = [nans((batch, capacity, heads, size), dtype) for _ in range(2)]
    scales = [nans((batch, capacity, heads, 1), torch.float32) for _ in range(2 * (dtype == E4M3))]
    options = dict(zip(("k_scale", "v_scale"), scales, strict=False))
    old = random(torch.float16, *[(batch, capacity - positions, heads, size)] * 2)
    cutegemm.append_kv(*old, *caches, on_device(lengths) - positions, **options)
    if paged:
        table = torch.arange(batch * capacity // 16, device=DEVICE).int().view(batch, -1)
        caches = [x.view(-1, 16, heads, size) for x in caches]
        options = {name: x.view(-1, 16, heads, 1) for name, x in options.items()}
        options["block_table"] = table
    return [*caches, on_device(lengths)], options


@pytest.mark.parametrize(
    ("size", "positions", "lengths", "dtype", "kind", "paged"),
    [
        (128, 1, [700], torch.float16, "whole", False),
        (128, 1, [1, 33, 500], E4M3, "normed", True),
        (64, 3, [17, 290], torch.float16, "half", True),
        (256, 2, [64], torch.float16, None, False),
        (80, 1, [40, 9], torch.float16, "normed", False),
    ],
)
@on_each_backend
def test_decoding_that_appends_is_the_three_calls(
    size, positions, lengths, dtype, kind, paged, kernel
):
    q, k, v = projected(len(lengths), positions, (10, 2, 2), size)
    rotary = kind and rotary_for(q, kind)
    (cache, options), (other, other_options) = (caches_for(k, lengths, dtype, paged) for _ in "ab")
    new = {"k": k, "v": v, "rotary": rotary, "kernel": kernel, **options}
    plan = cutegemm.explain(cutegemm.decode_attention, q, *cache, gpu=CHIP.gpu, **new)
    is_cute = size != 80 and not kernel and (dtype != E4M3 or CHIP.gpu.has_fp8)
    assert plan.kernel == (
        f"{CHIP.folder}.decode" if is_cute else "triton_fallback.decode_attention"
    )
    assert len(plan.preceded_by) == (0 if is_cute else 1 + bool(kind))
    result = cutegemm.decode_attention(q, *cache, **new)

    q, k = cutegemm.rotate(q, k, rotary) if rotary else (q, k)
    cutegemm.append_kv(k, v, *other, **other_options)
    expected = cutegemm.decode_attention(q, *other, **other_options)
    assert relative_error(result, expected) < (5e-3 if dtype == E4M3 else 1e-3)
    assert torch.equal(cache[1].view(torch.uint8), other[1].view(torch.uint8))
    torch.testing.assert_close(cache[0].half(), other[0].half(), equal_nan=True)


def test_errors_name_the_fix():
    q, k, v = projected(2, 1, (4, 2, 2), 64)
    rotary, (cache, _) = rotary_for(q, "normed"), caches_for(k, [9, 9], torch.float16, False)
    for message, options in [
        ("Pass both k and v", {"k": k}),
        ("call rotate first", {"rotary": rotary}),
        ("must be a cutegemm.Rotary", {"k": k, "v": v, "rotary": tuple(rotary)}),
        ("by position first", {"k": k, "v": v, "rotary": rotary._replace(cos=rotary.cos[..., :8])}),
        ("k_gain must be", {"k": k, "v": v, "rotary": rotary._replace(k_gain=None)}),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cutegemm.decode_attention(q, *cache, **options)
    with pytest.raises(ValueError, match=r"\.transpose\(1, 2\)"):
        cutegemm.rotate(q.transpose(1, 2), k.transpose(1, 2), rotary)


@pytest.mark.parametrize(("format", "swizzled"), [("fp8_group", False), ("mxfp8", True)])
@pytest.mark.parametrize(
    ("batch", "positions", "group", "size"),
    [(18, 1, 4, 128), (18, 2, 6, 64), (70, 1, 3, 256), (18, 1, 3, 64), (3, 1, 4, 128)],
)
def test_a_quantised_result_is_that_of_quantize(batch, positions, group, size, format, swizzled):
    capacity = 2000 if DEVICE == "cuda" else 8
    q, k, v = projected(batch, positions, [2 * group, 2, 2], size)
    caches = random(torch.float16, *[(batch, capacity, 2, size)] * 2)
    descriptor = FORMATS[format]
    for lengths in ([capacity] * batch, [capacity] + [3] * (batch - 1)):
        arguments = q, *caches, on_device(lengths)
        call = Decode(*arguments, *[None] * 10, False, None, k, v, (), descriptor, swizzled)
        plan = plan_of(APPEND_AND_DECODE, call)
        is_fused = batch > 16 and group * size % descriptor.group == 0 and CHIP.gpu.has_fp8
        assert (plan.kernel, bool(plan.fused.quantizer)) == (f"{CHIP.folder}.decode", is_fused)
        result = as_quantized(APPEND_AND_DECODE.run(call))
        plain = cutegemm.decode_attention(*arguments).flatten(2)
        layout = "swizzled" if swizzled else "linear"
        assert same_bits(result, cutegemm.quantize(plain, format, layout=layout))
