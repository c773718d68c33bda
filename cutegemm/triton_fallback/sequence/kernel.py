"""The sequence kernels.

The causal convolution gives each channel its own few weights. The gated delta rule computes each
chunk's output from the state that the chunk starts with.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.device import activate, row_pointer


@triton.jit
def convolve(
    out: tensor, x: tensor, weight: tensor, bias: tensor, channels: int, length: int,
    out_strides: tl.tuple, x_strides: tl.tuple,
    WIDTH: constexpr, ACTIVATION: constexpr, DIRECTION: constexpr,
    CHANNELS: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    """A `DIRECTION` of 1 looks back in time. With -1 it looks ahead, as a gradient does."""
    _, batch, channel, time = tile_coord(channels, length, CHANNELS, STEPS)
    acc = weighted_sum(
        x, weight, bias, batch, channel, time, channels, length, x_strides, WIDTH, DIRECTION
    )
    in_bounds = (channel < channels) & (time < length)
    tl.store(address(out, out_strides, batch, channel, time), activate(acc, ACTIVATION), in_bounds)


@triton.jit
def convolve_channel_last(
    out: tensor, x: tensor, weight: tensor, bias: tensor, channels: int, length: int,
    out_strides: tl.tuple, x_strides: tl.tuple,
    WIDTH: constexpr, ACTIVATION: constexpr, DIRECTION: constexpr,
    CHANNELS: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    """The same, where a thread keeps its channel's steps in registers and so reads each once."""
    _, batch, first_channel, start = tile_origin(channels, length, CHANNELS, STEPS)
    channel, first = first_channel + tl.arange(0, CHANNELS), start + tl.arange(0, 1)
    BEHIND: constexpr = WIDTH - 1 if DIRECTION == 1 else 0
    steps: tl.tuple = ()
    for i in tl.static_range(-BEHIND, STEPS + WIDTH - 1 - BEHIND):
        steps += (load_steps(x, x_strides, batch, channel, first + i, channels, length),)
    weights: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        weights += (load_per_channel(weight + j, channel, channels, WIDTH),)
    offset = load_per_channel(bias, channel, channels, 1)
    for i in tl.static_range(STEPS):
        acc = offset
        for j in tl.static_range(WIDTH):
            acc += weights[j] * steps[BEHIND + i - DIRECTION * (WIDTH - 1 - j)]
        target = address(out, out_strides, batch, channel, first + i)
        tl.store(target, activate(acc, ACTIVATION), (channel < channels) & (first + i < length))


@triton.jit
def convolve_backward(
    d_conv: tensor, partial_sums: tensor, dy: tensor, x: tensor, weight: tensor, bias: tensor,
    channels: int, length: int,
    d_conv_strides: tl.tuple, dy_strides: tl.tuple, x_strides: tl.tuple,
    WIDTH: constexpr, ACTIVATION: constexpr, CHANNELS: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    """The gradient before the activation, and this tile's part of those of weight and bias."""
    span, batch, channel, time = tile_coord(channels, length, CHANNELS, STEPS)
    gradient = load_steps(dy, dy_strides, batch, channel, time, channels, length)
    if ACTIVATION == "silu":
        acc = weighted_sum(
            x, weight, bias, batch, channel, time, channels, length, x_strides, WIDTH, 1
        )
        gate = tl.sigmoid(acc)
        gradient *= gate * (1 + acc * (1 - gate))
        in_bounds = (channel < channels) & (time < length)
        tl.store(address(d_conv, d_conv_strides, batch, channel, time), gradient, in_bounds)
    part = partial_sums + (span.to(tl.int64) * channels + channel) * (WIDTH + 1)
    for j in tl.static_range(WIDTH):
        values = load_steps(x, x_strides, batch, channel, time - (WIDTH - 1 - j), channels, length)
        products = tl.where(time < length, gradient * values, 0.0)
        tl.store(part + j, tl.sum(products, 1, keep_dims=True), channel < channels)
    tl.store(part + WIDTH, tl.sum(gradient, 1, keep_dims=True), channel < channels)


@triton.jit
def tile_origin(channels: int, length: int, CHANNELS: constexpr, STEPS: constexpr) -> tl.tuple:
    """This program's span of time over all batches, its batch, and its first channel and time."""
    down, along = tl.cdiv(channels, CHANNELS), tl.cdiv(length, STEPS)
    tile = tl.program_id(0)
    batch = tile // (down * along)
    if CHANNELS > STEPS:  # neighbouring programs read neighbouring memory
        row, step = tile % down, tile // down % along
    else:
        row, step = tile // along % down, tile % along
    return batch * along + step, batch, row * CHANNELS, step * STEPS


@triton.jit
def tile_coord(channels: int, length: int, CHANNELS: constexpr, STEPS: constexpr) -> tl.tuple:
    """The same, with all its channels and times."""
    span, batch, first_channel, start = tile_origin(channels, length, CHANNELS, STEPS)
    return (
        span,
        batch,
        first_channel + tl.arange(0, CHANNELS)[:, None],
        start + tl.arange(0, STEPS)[None, :],
    )


@triton.jit
def load_per_channel(values: tensor, channel: tensor, channels: int, STRIDE: constexpr) -> tensor:
    found = tl.zeros(channel.shape, tl.float32)
    if values is not None:
        found = tl.load(values + channel * STRIDE, channel < channels, 0).to(tl.float32)
    return found


@triton.jit
def address(
    base: tensor, strides: tl.tuple, batch: tensor, channel: tensor, time: tensor
) -> tensor:
    line = base + batch.to(tl.int64) * strides[0] + channel.to(tl.int64) * strides[1]
    return line + time.to(tl.int64) * strides[2]


@triton.jit
def load_steps(
    x: tensor, strides: tl.tuple, batch: tensor, channel: tensor, time: tensor, channels: int,
    length: int,
) -> tensor:  # fmt: skip
    in_bounds = (channel < channels) & (time >= 0) & (time < length)
    return tl.load(address(x, strides, batch, channel, time), in_bounds, 0).to(tl.float32)


@triton.jit
def weighted_sum(
    x: tensor, weight: tensor, bias: tensor, batch: tensor, channel: tensor, time: tensor,
    channels: int, length: int, strides: tl.tuple, WIDTH: constexpr, DIRECTION: constexpr,
) -> tensor:  # fmt: skip
    acc = tl.zeros((channel.shape[0], time.shape[1]), tl.float32)
    acc += load_per_channel(bias, channel, channels, 1)
    for j in tl.static_range(WIDTH):
        source_time = time - DIRECTION * (WIDTH - 1 - j)
        tap = load_per_channel(weight + j, channel, channels, WIDTH)
        acc += tap * load_steps(x, strides, batch, channel, source_time, channels, length)
    return acc


@triton.jit(do_not_specialize=["length"])
def gated_delta_chunk_output(
    out: tensor, q: tensor, k: tensor, v: tensor, h: tensor, g: tensor, scale: float,
    length: int, heads: int, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    h_strides: tl.tuple, g_strides: tl.tuple,
    KEYS: constexpr, VALUES: constexpr, CHUNK: constexpr, BLOCK_K: constexpr,
    BLOCK_V: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    """A program takes one chunk of one head, and one block of its values. `out` is contiguous."""
    v_blocks, chunks = tl.cdiv(VALUES, BLOCK_V), tl.cdiv(length, CHUNK)
    tile = tl.program_id(0)
    head, index = (tile // v_blocks % heads).to(tl.int64), (tile // v_blocks // heads).to(tl.int64)
    batch, chunk = index // chunks, index % chunks
    step = tl.arange(0, CHUNK)
    time = (chunk * CHUNK + step)[:, None]
    column = tile % v_blocks * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state = h + batch * h_strides[0] + chunk * h_strides[1] + head * h_strides[2]

    in_bounds = (time < length) & (column < VALUES)
    values = tl.load(
        row_pointer(v, v_strides, batch, time, head) + column * v_strides[3], in_bounds, 0
    )
    gate = tl.load(row_pointer(g, g_strides, batch, time, head), time < length, 0).to(tl.float32)
    from_state = tl.zeros((CHUNK, BLOCK_V), tl.float32)
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, KEYS, BLOCK_K):
        key = start + tl.arange(0, BLOCK_K)
        has_key = (time < length) & (key < KEYS)[None, :]
        queries = tl.load(
            row_pointer(q, q_strides, batch, time, head) + key * q_strides[3], has_key, 0
        )
        keys = tl.load(
            row_pointer(k, k_strides, batch, time, head) + key * k_strides[3], has_key, 0
        )
        pointers = state + key[:, None] * h_strides[3] + column * h_strides[4]
        state_tile = tl.load(pointers, (key < KEYS)[:, None] & (column < VALUES), 0).to(
            queries.dtype
        )
        from_state = tl.dot(queries, state_tile, from_state, input_precision=PRECISION)
        scores = tl.dot(queries, keys.T, scores, input_precision=PRECISION)

    # Masked before the exp: where j > i, the difference is positive and may overflow.
    causal = (step[:, None] >= step[None, :]) & (time < length)
    scores *= tl.exp(tl.where(causal, gate - gate.T, -float("inf")))
    weights = (scale * scores).to(values.dtype)
    acc = tl.dot(weights, values, scale * tl.exp(gate) * from_state, input_precision=PRECISION)
    tl.store(out + ((batch * length + time) * heads + head) * VALUES + column, acc, in_bounds)
