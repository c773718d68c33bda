"""`moe` and attention's options on drawn sizes, against float64."""

import pytest
import torch
from attention_cases import (
    ERRORS,
    SINKS,
    assert_close,
    attention,
    by_rows,
    decode,
    inputs,
    on_device,
    on_each_backend,
)
from chips import CHIP
from drawn import for_drawn_cases, sizes
from exact import DEVICE, relative_error
from hypothesis import strategies as st
from moe_cases import by_loop, kernels, layer

from cutegemm import moe


@on_each_backend
@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4", "int4_group"])
def test_moe(format, kernel, request):
    product = "triton" if kernel or CHIP.folder == "triton" else f"{CHIP.folder}.grouped"

    def one_case(draw):
        tokens, k, experts, hidden, inner = sizes(draw, (1, 1, 1, 128, 128), (24, 6, 20, 384, 256))
        arguments = layer(format, tokens, k, experts, hidden, inner)
        arguments[3].clamp_(max=draw(st.integers(0, experts)))  # which crowds one expert
        options = {"activations": None, "kernel": kernel}
        assert kernels(*arguments, **options)[-2].startswith(product)
        assert relative_error(moe(*arguments, **options), by_loop(*arguments)) < 0.006

    for_drawn_cases(request, one_case, bool(kernel))


def drawn_options(draw, names):
    values = {
        "window": draw(st.integers(1, 500)),
        "softcap": draw(st.floats(2, 50)),
        "sinks": SINKS,
    }
    return {name: values[name] for name in names.split()}


@on_each_backend
@pytest.mark.parametrize(
    ("names", "head_sizes", "qk"),
    [("window", (64, 64), None), ("window softcap sinks", (192, 128), None),
     ("softcap sinks", (128, 128), "int8")],
)  # fmt: skip
def test_attention(names, head_sizes, qk, kernel, request):
    def one_case(draw):
        q, k, v = inputs(2, *sizes(draw, (1, 1), (200, 600)), head_sizes)
        options = drawn_options(draw, names)
        out, lse = attention(q, k, v, causal=True, return_lse=True, qk=qk, kernel=kernel, **options)
        expected = by_rows(q[1], k[1], v[1], **options)
        assert_close((out[1], lse[1]), expected, 2 * ERRORS[qk or torch.float16])

    for_drawn_cases(request, one_case, bool(kernel))


@on_each_backend
@pytest.mark.parametrize("names", ["", "window softcap sinks"])
def test_decode(names, kernel, request):
    def one_case(draw):
        batch, queries = sizes(draw, (1, 1), (300 if DEVICE == "cuda" else 8, 6))
        q, k, v = inputs(batch, queries, 1500)
        lengths = [draw(st.integers(0, 1500))] * batch
        others = draw(st.lists(st.integers(0, batch - 1), max_size=3))
        for i in others:
            lengths[i] = draw(st.integers(0, 1500))
        options = drawn_options(draw, names)
        out, lse = decode(q, k, v, on_device(lengths), kernel=kernel, **options)
        for i in {0, batch - 1, *others}:
            expected = by_rows(q[i], k[i, : lengths[i]], v[i, : lengths[i]], **options)
            assert_close((out[i], lse[i]), expected, 2 * ERRORS[torch.float16])

    for_drawn_cases(request, one_case, bool(kernel))
