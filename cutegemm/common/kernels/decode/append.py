"""What a decoding CTA does first: it rotates its queries, and appends its head's new keys.

Every CTA that will read a row writes it, with the same bytes, so no CTA waits for another.
"""

from typing import NamedTuple, cast

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.kv_cache import AppendLayout, CacheWriter, Coord, GmemSide, store_head
from cutegemm.common.device.launch import HeadStrides, HeadTensor
from cutegemm.common.device.rotary import GmemRotary, RotaryAddresses, RotaryLayout
from cutegemm.common.host.decode import BLOCK_QUERIES, DecodeSpec
from cutegemm.common.kernels.decode.loads import BlockTable, DecodeTile, GmemCache
from cutegemm.core.rotary import RotaryKind


class NewLayout(NamedTuple):
    q: HeadStrides  # of the queries before their rotation
    append: AppendLayout
    rotary: RotaryLayout


class NewAddresses(NamedTuple):
    q: Int64
    k: Int64
    v: Int64
    k_scale: Float32
    v_scale: Float32
    rotary: RotaryAddresses


class NewTokens(NamedTuple):
    addresses: NewAddresses
    layout: NewLayout
    lengths: Int64


@cute.jit
def append_new_tokens(
    spec: DecodeSpec, new: NewTokens, tile: DecodeTile, q: HeadTensor, cache: GmemCache,
    table: BlockTable,
) -> None:  # fmt: skip
    """The rotated queries go to `q`. Each warp takes a key, a value or a query at a time."""
    (addresses, layout, _), shape, positions = new, tile.shape, tile.shape.positions
    rotary = GmemRotary(addresses.rotary, layout.rotary)
    writer = CacheWriter(spec.dtype, spec.cache_dtype, table.data, layout.append)
    keys = GmemSide(
        addresses.k, cache.k.data, cache.k_scales.data, addresses.k_scale, layout.append.k
    )
    values = GmemSide(
        addresses.v, cache.v.data, cache.v_scales.data, addresses.v_scale, layout.append.v
    )
    queries = cutlass.min(positions * shape.group - tile.first_query, BLOCK_QUERIES)
    count = 2 * positions + queries * int(spec.rotary is not None)
    first = ptx.load_global(new.lengths, Int32, tile.batch) - positions
    for i in cutlass.range(cute.arch.warp_idx(), count, spec.warps, unroll=1):
        if i < positions:
            key = Coord(tile.batch, i, tile.kv_head)
            writer.append(keys, key, first + i, _new_key(spec, keys, rotary, key))
        elif i < 2 * positions:
            value = Coord(tile.batch, i - positions, tile.kv_head)
            writer.append(values, value, first + value.row, values.load_new(value))
        elif const_expr(spec.rotary is not None):
            query = Coord(tile.batch, *tile.query_coord(i - 2 * positions))
            source, gain = addresses.q + 2 * query.offset(layout.q), addresses.rotary.q_gain
            words = rotary.rotated(cast(RotaryKind, spec.rotary), spec.dtype, source, query, gain)
            target = q.data + 2 * query.offset(HeadStrides(*q[1:]))
            store_head(target, words, layout.rotary.head_dim)
    cute.arch.sync_threads()


def _new_key(spec: DecodeSpec, keys: GmemSide, rotary: GmemRotary, coord: Coord) -> list[Int32]:
    if spec.rotary is None:
        return list(keys.load_new(coord))
    address, gain = keys.address_of_new(coord), rotary.addresses.k_gain
    return list(rotary.rotated(spec.rotary, spec.dtype, address, coord, gain))
