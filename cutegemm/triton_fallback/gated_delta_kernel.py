"""The output of each chunk of a gated delta rule, from the state that the chunk starts with."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.sequences import line_of


@triton.jit(do_not_specialize=["length"])
def chunk_output(
    out: tensor, q: tensor, k: tensor, v: tensor, h: tensor, g: tensor, scale: float,
    length: int, heads: int, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    h_strides: tl.tuple, g_strides: tl.tuple,
    KEYS: constexpr, VALUES: constexpr, CHUNK: constexpr, KEY_RUN: constexpr,
    VALUE_RUN: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of one head, and one run of its values. `out` is contiguous."""
    runs, chunks = tl.cdiv(VALUES, VALUE_RUN), tl.cdiv(length, CHUNK)
    tile = tl.program_id(0)
    head, number = (tile // runs % heads).to(tl.int64), (tile // runs // heads).to(tl.int64)
    batch, chunk = number // chunks, number % chunks
    step = tl.arange(0, CHUNK)
    time = (chunk * CHUNK + step)[:, None]
    column = tile % runs * VALUE_RUN + tl.arange(0, VALUE_RUN)[None, :]
    state = h + batch * h_strides[0] + chunk * h_strides[1] + head * h_strides[2]

    inside = (time < length) & (column < VALUES)
    values = tl.load(line_of(v, v_strides, batch, time, head) + column * v_strides[3], inside, 0)
    gate = tl.load(line_of(g, g_strides, batch, time, head), time < length, 0).to(tl.float32)
    carried = tl.zeros((CHUNK, VALUE_RUN), tl.float32)
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, KEYS, KEY_RUN):
        key = start + tl.arange(0, KEY_RUN)
        wanted = (time < length) & (key < KEYS)[None, :]
        queries = tl.load(line_of(q, q_strides, batch, time, head) + key * q_strides[3], wanted, 0)
        keys = tl.load(line_of(k, k_strides, batch, time, head) + key * k_strides[3], wanted, 0)
        place = state + key[:, None] * h_strides[3] + column * h_strides[4]
        memory = tl.load(place, (key < KEYS)[:, None] & (column < VALUES), 0).to(queries.dtype)
        carried = tl.dot(queries, memory, carried, input_precision=PRECISION)
        scores = tl.dot(queries, keys.T, scores, input_precision=PRECISION)

    # Masked before the exp: where j > i, the difference is positive and may overflow.
    causal = (step[:, None] >= step[None, :]) & (time < length)
    scores *= tl.exp(tl.where(causal, gate - gate.T, -float("inf")))
    weights = (scale * scores).to(values.dtype)
    total = tl.dot(weights, values, scale * tl.exp(gate) * carried, input_precision=PRECISION)
    tl.store(out + ((batch * length + time) * heads + head) * VALUES + column, total, inside)
