"""A causal convolution of each channel with its own few weights, and its gradients."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.numbers import activate


@triton.jit
def convolve(
    out: tensor, x: tensor, weight: tensor, bias: tensor, channels: int, length: int,
    out_strides: tl.tuple, x_strides: tl.tuple,
    WIDTH: constexpr, ACTIVATION: constexpr, DIRECTION: constexpr,
    CHANNELS: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    """A `DIRECTION` of 1 looks back in time. With -1 it looks ahead, as a gradient does."""
    _, batch, channel, time = locate(channels, length, CHANNELS, STEPS)
    total = weighted_sum(
        x, weight, bias, batch, channel, time, channels, length, x_strides, WIDTH, DIRECTION
    )
    inside = (channel < channels) & (time < length)
    tl.store(address(out, out_strides, batch, channel, time), activate(total, ACTIVATION), inside)


@triton.jit
def convolve_channel_last(
    out: tensor, x: tensor, weight: tensor, bias: tensor, channels: int, length: int,
    out_strides: tl.tuple, x_strides: tl.tuple,
    WIDTH: constexpr, ACTIVATION: constexpr, DIRECTION: constexpr,
    CHANNELS: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    """The same, where a thread keeps its channel's steps in registers and so reads each once."""
    _, batch, top, start = corner(channels, length, CHANNELS, STEPS)
    channel, first = top + tl.arange(0, CHANNELS), start + tl.arange(0, 1)
    BEHIND: constexpr = WIDTH - 1 if DIRECTION == 1 else 0
    steps: tl.tuple = ()
    for i in tl.static_range(-BEHIND, STEPS + WIDTH - 1 - BEHIND):
        steps += (shifted(x, x_strides, batch, channel, first + i, channels, length),)
    factors: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        factors += (of_channel(weight + j, channel, channels, WIDTH),)
    offset = of_channel(bias, channel, channels, 1)
    for i in tl.static_range(STEPS):
        total = offset
        for j in tl.static_range(WIDTH):
            total += factors[j] * steps[BEHIND + i - DIRECTION * (WIDTH - 1 - j)]
        target = address(out, out_strides, batch, channel, first + i)
        tl.store(target, activate(total, ACTIVATION), (channel < channels) & (first + i < length))


@triton.jit
def differentiate(
    inner: tensor, parts: tensor, outer: tensor, x: tensor, weight: tensor, bias: tensor,
    channels: int, length: int,
    inner_strides: tl.tuple, outer_strides: tl.tuple, x_strides: tl.tuple,
    WIDTH: constexpr, ACTIVATION: constexpr, CHANNELS: constexpr, STEPS: constexpr,
) -> None:  # fmt: skip
    """The gradient before the activation, and this tile's part of those of weight and bias."""
    span, batch, channel, time = locate(channels, length, CHANNELS, STEPS)
    gradient = shifted(outer, outer_strides, batch, channel, time, channels, length)
    if ACTIVATION == "silu":
        total = weighted_sum(
            x, weight, bias, batch, channel, time, channels, length, x_strides, WIDTH, 1
        )
        gate = tl.sigmoid(total)
        gradient *= gate * (1 + total * (1 - gate))
        inside = (channel < channels) & (time < length)
        tl.store(address(inner, inner_strides, batch, channel, time), gradient, inside)
    part = parts + (span.to(tl.int64) * channels + channel) * (WIDTH + 1)
    for j in tl.static_range(WIDTH):
        values = shifted(x, x_strides, batch, channel, time - (WIDTH - 1 - j), channels, length)
        products = tl.where(time < length, gradient * values, 0.0)
        tl.store(part + j, tl.sum(products, 1, keep_dims=True), channel < channels)
    tl.store(part + WIDTH, tl.sum(gradient, 1, keep_dims=True), channel < channels)


@triton.jit
def corner(channels: int, length: int, CHANNELS: constexpr, STEPS: constexpr) -> tl.tuple:
    """This program's span of time, counted over all batches, its batch, and its first place."""
    down, along = tl.cdiv(channels, CHANNELS), tl.cdiv(length, STEPS)
    tile = tl.program_id(0)
    batch = tile // (down * along)
    if CHANNELS > STEPS:  # neighbouring programs read neighbouring memory
        row, step = tile % down, tile // down % along
    else:
        row, step = tile // along % down, tile % along
    return batch * along + step, batch, row * CHANNELS, step * STEPS


@triton.jit
def locate(channels: int, length: int, CHANNELS: constexpr, STEPS: constexpr) -> tl.tuple:
    """The same, with all its channels and times."""
    span, batch, top, start = corner(channels, length, CHANNELS, STEPS)
    return span, batch, top + tl.arange(0, CHANNELS)[:, None], start + tl.arange(0, STEPS)[None, :]


@triton.jit
def of_channel(values: tensor, channel: tensor, channels: int, STRIDE: constexpr) -> tensor:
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
def shifted(
    x: tensor, strides: tl.tuple, batch: tensor, channel: tensor, time: tensor, channels: int,
    length: int,
) -> tensor:  # fmt: skip
    inside = (channel < channels) & (time >= 0) & (time < length)
    return tl.load(address(x, strides, batch, channel, time), inside, 0).to(tl.float32)


@triton.jit
def weighted_sum(
    x: tensor, weight: tensor, bias: tensor, batch: tensor, channel: tensor, time: tensor,
    channels: int, length: int, strides: tl.tuple, WIDTH: constexpr, DIRECTION: constexpr,
) -> tensor:  # fmt: skip
    total = tl.zeros((channel.shape[0], time.shape[1]), tl.float32)
    total += of_channel(bias, channel, channels, 1)
    for j in tl.static_range(WIDTH):
        then = time - DIRECTION * (WIDTH - 1 - j)
        factor = of_channel(weight + j, channel, channels, WIDTH)
        total += factor * shifted(x, strides, batch, channel, then, channels, length)
    return total
