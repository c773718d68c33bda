"""Applies the rotary embedding to queries and keys. A warp takes one head at one position."""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.kv_cache import Coord, store_head
from cutegemm.common.device.launch import HeadStrides, current_stream, fake_tensor, zeros
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.device.rotary import GmemRotary, RotaryAddresses, RotaryLayout
from cutegemm.common.host.rotary import RotateSpec

WARPS = 4


class RotateLayout(NamedTuple):
    q: HeadStrides
    k: HeadStrides
    positions: Int32
    heads: Int32
    kv_heads: Int32
    rotary: RotaryLayout


class Addresses(NamedTuple):
    out_q: Int64  # both results are contiguous
    out_k: Int64
    q: Int64
    k: Int64


def entry(spec: RotateSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 3, zeros(RotaryAddresses), zeros(RotateLayout)
    return RotateKernel(spec), fake_tensor(spec.dtype, 4), *inputs, current_stream()


class RotateKernel:
    def __init__(self, spec: RotateSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, out_q: cute.Tensor, out_k: Int64, q: Int64, k: Int64, tables: RotaryAddresses,
        layout: RotateLayout, stream: CUstream,
    ) -> None:  # fmt: skip
        addresses = Addresses(out_q.iterator.toint(), out_k, q, k)
        tokens = out_q.shape[0] * layout.positions
        self.kernel(addresses, GmemRotary(tables, layout.rotary), layout).launch(
            grid=(tokens, ceil_div(layout.heads + layout.kv_heads, WARPS), 1),
            block=(32 * WARPS, 1, 1),
            use_pdl=self.spec.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, addresses: Addresses, rotary: GmemRotary, layout: RotateLayout) -> None:
        spec, (token, block, _) = self.spec, cute.arch.block_idx()
        index, head_dim = block * WARPS + cute.arch.warp_idx(), layout.rotary.head_dim
        is_key = index >= layout.heads
        head = cutlass.select_(is_key, index - layout.heads, index)
        heads = cutlass.select_(is_key, layout.kv_heads, layout.heads)
        coord = Coord(*div_mod(token, layout.positions), head)
        source = cutlass.select_(
            is_key,
            addresses.k + 2 * coord.offset(layout.k),
            addresses.q + 2 * coord.offset(layout.q),
        )
        gain = cutlass.select_(is_key, rotary.addresses.k_gain, rotary.addresses.q_gain)
        target = cutlass.select_(is_key, addresses.out_k, addresses.out_q)
        target += 2 * (Int64(token) * heads + head) * head_dim
        if const_expr(spec.pdl):
            ptx.wait_for_previous_kernel()
        if head < heads:
            words = rotary.rotated(spec.rotary, spec.dtype, source, coord, gain)
            store_head(target, words, head_dim)
