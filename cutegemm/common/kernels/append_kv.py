"""Appends keys and values to a KV cache. A warp takes one head of either, at one position."""

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.kv_cache import AppendLayout, CacheWriter, Coord, GmemSide
from cutegemm.common.device.launch import current_stream, fake_tensor, zeros
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.host.memory_bound import AppendKvSpec

WARPS = 4


def entry(spec: AppendKvSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 3, *[Int64(0), Float32(0)] * 2, Int64(0), Int64(0), zeros(AppendLayout)
    return AppendKvKernel(spec), fake_tensor(spec.dtype, 4), *inputs, current_stream()


class AppendKvKernel:
    def __init__(self, spec: AppendKvSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, new_k: cute.Tensor, new_v: Int64, k: Int64, v: Int64, k_scales: Int64,
        k_scale: Float32, v_scales: Int64, v_scale: Float32, lengths: Int64, table: Int64,
        layout: AppendLayout, stream: CUstream,
    ) -> None:  # fmt: skip
        batch, count, heads, _ = new_k.shape
        keys = GmemSide(new_k.iterator.toint(), k, k_scales, k_scale, layout.k)
        values = GmemSide(new_v, v, v_scales, v_scale, layout.v)
        self.kernel(keys, values, lengths, table, layout, batch, count, heads).launch(
            grid=(ceil_div(batch * count * heads, WARPS), 2, 1),
            block=(32 * WARPS, 1, 1),
            use_pdl=self.spec.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, keys: GmemSide, values: GmemSide, lengths: Int64, table: Int64, layout: AppendLayout,
        batches: Int32, count: Int32, heads: Int32,
    ) -> None:  # fmt: skip
        block, side, _ = cute.arch.block_idx()
        token, head = div_mod(block * WARPS + cute.arch.warp_idx(), heads)
        batch, row = div_mod(token, count)
        source = Coord(batch, row, head)
        writer = CacheWriter(self.spec.dtype, self.spec.cache_dtype, table, layout)
        if const_expr(self.spec.pdl):
            ptx.wait_for_previous_kernel()
        if batch < batches:
            position = ptx.load_global(lengths, Int32, batch) - count + row
            if side == 0:
                writer.append(keys, source, position, keys.load_new(source))
            else:
                writer.append(values, source, position, values.load_new(source))
