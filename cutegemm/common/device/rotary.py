"""The rotary embedding of one head at one position. A warp takes it, with 8 channels in a lane."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.kv_cache import LANE_CHANNELS, Coord
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.core.rotary import RotaryKind
from cutegemm.formats.numeric import itemsize


class RotaryLayout(NamedTuple):
    batch_stride: Int64  # of both tables
    width: Int32  # of their rows, which is the head size or half of it
    head_dim: Int32
    eps: Float32
    offset: Float32


class RotaryAddresses(NamedTuple):
    cos: Int64
    sin: Int64
    q_gain: Int64
    k_gain: Int64


class GmemRotary(NamedTuple):
    addresses: RotaryAddresses
    layout: RotaryLayout

    def rotated(
        self, kind: RotaryKind, dtype: str, head: Int64, coord: Coord, gain: Int64
    ) -> Sequence[Int32]:
        """This lane's channels of the head at that address, as four words of `dtype`."""
        layout, channel = self.layout, LANE_CHANNELS * cute.arch.lane_idx()
        half, is_inside = layout.head_dim >> 1, channel < layout.head_dim
        is_first_half = channel < half
        channels = channel, cutlass.select_(is_first_half, channel + half, channel - half)

        def load(address: Int64, dtype: str, index: Int32 | Int64) -> list[Float32]:
            address += itemsize(dtype) * Int64(index)
            return ptx.load_floats(address, dtype, LANE_CHANNELS, is_inside)

        column = cutlass.select_(channel < layout.width, channel, channel - half)
        entry = coord.batch * layout.batch_stride + Int64(coord.row) * layout.width + column
        own, paired = (load(head, dtype, x) for x in channels)
        cos, sin = (load(x, kind.table_dtype, entry) for x in self.addresses[:2])
        if kind.gain_dtype:
            gains = [load(gain, kind.gain_dtype, x) for x in channels]
            squares = ptx.all_reduce(reduce(add, (x * x for x in own)), add, ALL_LANES)
            inverse = cute.math.rsqrt(squares / Float32(layout.head_dim) + layout.eps)
            own, paired = (
                [x * inverse * (g + layout.offset) for x, g in zip(*each, strict=True)]
                for each in zip((own, paired), gains, strict=True)
            )
        sign = cutlass.select_(is_first_half, Float32(-1.0), Float32(1.0))
        values = [own[i] * cos[i] + sign * paired[i] * sin[i] for i in range(LANE_CHANNELS)]
        return ptx.to_words(values, dtype)
