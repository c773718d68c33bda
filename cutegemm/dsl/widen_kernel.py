"""Writes rows of an MX or NVFP4 matrix out as BF16, with their block scales applied."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Int32, Int64, Uint8, const_expr, cute

from cutegemm.dsl import decode, ptx
from cutegemm.dsl.arguments import Extent, current_stream, example_extent
from cutegemm.dsl.scale_loads import scale_offset
from cutegemm.dsl.schedule import ceil_div, divide
from cutegemm.dsl.spec import Side

THREADS = 256
RUN = 16  # values for each thread; they share a scale


def entry(spec: tuple[Side, bool]) -> tuple[Any, ...]:
    shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), 1)
    out = cute.runtime.make_fake_tensor(BFloat16, shape, strides)
    source = Int64(0), Int64(0), example_extent()
    return Widen(*spec), out, *source, Int32(0), Int32(0), current_stream()


class Widen:
    def __init__(self, side: Side, since_hopper: bool) -> None:
        self.side, self.since_hopper = side, since_hopper

    @cute.jit
    def __call__(
        self, out: cute.Tensor, data: Int64, scale: Int64, extent: Extent, top: Int32,
        rows: Int32, stream: CUstream,
    ) -> None:  # fmt: skip
        k = out.shape[1]
        self.widen(out.iterator.toint(), data, scale, extent, top, rows, k).launch(
            grid=(ceil_div(rows * (k // RUN), THREADS), 1, 1), block=(THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def widen(
        self, out: Int64, data: Int64, scale: Int64, extent: Extent, top: Int32, rows: Int32,
        k: Int32,
    ) -> None:  # fmt: skip
        if const_expr(self.since_hopper):
            cute.arch.griddepcontrol_launch_dependents()  # the GEMM waits for all of this grid
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        row, run = divide(index, k // RUN)
        if row < rows:
            pairs = self.read(data, scale, extent, top + row, run * RUN, k)
            ptx.global_values(out + Int64(index) * (2 * RUN), Int32, RUN // 2).store(pairs.load())

    def read(
        self, data: Int64, scale: Int64, extent: Extent, row: Int32, start: Int32, k: Int32
    ) -> cute.Tensor:
        bits, block = self.side.bits, self.side.block_scale
        assert block is not None
        offset = scale_offset(block, extent, row, start // block.group, k // block.group)
        byte = Int32(ptx.load_global(scale, Uint8, offset)) & 0xFF
        decoder = decode.Decoder("bfloat16", self.since_hopper)
        factor = decoder.scales(byte, block.dtype)
        address = data + Int64(row) * extent.pitch + Int64(start // (8 // bits))
        words = ptx.global_values(address, Int32, RUN * bits // 32).load()
        pairs = cute.make_rmem_tensor(RUN // 2, Int32)
        for i in range(RUN // 2):
            word, shift = divmod(2 * bits * i, 32)
            code = (words[word] >> shift) & (4**bits - 1)
            pair = decoder.pair(code, self.side.dtype)
            pairs[i] = ptx.multiply_by_half(pair, factor, 0, "bfloat16")
        return pairs
