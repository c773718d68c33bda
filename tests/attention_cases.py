"""Inputs and references for the tests of attention."""

import pytest
import torch
from chips import CHIP
from exact import DEVICE, guarded, relative_error

import cutegemm

ERRORS = {torch.float16: 6e-4, torch.bfloat16: 4e-3, "int8": 0.02, "fp8": 0.06}
on_each_backend = pytest.mark.parametrize("kernel", [None, "triton"][: 1 + (DEVICE == "cuda")])


def attention(q, k, v, **options):
    """`cutegemm.attention`, asserting which kernel the chip runs."""
    options = {name: x for name, x in options.items() if x is not None}
    out = cutegemm.attention(q, k, v, **options)
    if q.numel() and k.numel():
        is_aligned = all(x.data_ptr() % 16 == 0 for x in (q, k, v))
        is_cute = CHIP.folder == "sm90" and is_aligned and "kernel" not in options
        kernel = cutegemm.explain(cutegemm.attention, q, k, v, gpu=CHIP.gpu, **options).kernel
        assert kernel == ("sm90.attention" if is_cute else "triton_fallback.attention")
    return out


def random(dtype, *shapes):
    torch.manual_seed(0)
    return [guarded(torch.randn(shape).to(DEVICE, dtype)) for shape in shapes]


def on_device(lengths):
    return torch.tensor(lengths, dtype=torch.int32, device=DEVICE)


def nans(shape, dtype):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.full(size, 0xFF, dtype=torch.uint8, device=DEVICE).view(dtype)


HEADS = 2
SINKS = torch.tensor([3.0, -1.0], device=DEVICE)


def by_rows(q, k, v, window=None, softcap=None, sinks=None, key_mask=None):
    """One causal sequence with one KV head, a query at a time. Returns the output and the LSE."""
    outs, logs = [], []
    for end, query in enumerate(q.double(), len(k) - len(q) + 1):
        keys = [i for i in range(end)[-(window or end) :] if key_mask is None or key_mask[i]]
        scores = query @ k[keys, 0].double().T / q.shape[-1] ** 0.5
        terms = (softcap * torch.tanh(scores / softcap) if softcap else scores).exp()
        total = terms.sum(1) + (0 if sinks is None else sinks.double().exp())
        outs.append(terms / total[:, None] @ v[keys, 0].double())
        logs.append(total.log())
    return torch.stack(outs), torch.stack(logs)


def assert_close(result, expected, error=ERRORS[torch.float16]):
    assert relative_error(result[0], expected[0]) < error
    torch.testing.assert_close(result[1], expected[1].float(), atol=4 * error, rtol=0)


def inputs(batch, queries, keys, sizes=(64, 64)):
    shapes = (queries, HEADS, sizes[0]), *((keys, 1, size) for size in sizes)
    return random(torch.float16, *((batch, *shape) for shape in shapes))


def decode(*arguments, **options):
    plan = cutegemm.explain(cutegemm.decode_attention, *arguments, gpu=CHIP.gpu, **options)
    is_cute = CHIP.folder == "sm90" and arguments[0].shape[1] <= 32 and not options.get("kernel")
    assert plan.kernel == ("sm90.decode" if is_cute else "triton_fallback.decode_attention")
    return cutegemm.decode_attention(*arguments, return_lse=True, **options)
