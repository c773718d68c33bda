"""Writes rows of an MX or NVFP4 matrix out as BF16, with their block scales applied."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import AddressSpace, BFloat16, Int32, Int64, Uint8, cute

from cutegemm.dsl import decode, ptx
from cutegemm.dsl.arguments import Extent
from cutegemm.dsl.block_scales import scale_offset
from cutegemm.dsl.schedule import ceil_div, divide
from cutegemm.dsl.spec import Side

THREADS = 256
RUN = 16  # values for each thread; they share a scale


def entry(side: Side) -> tuple[Any, ...]:
    shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), 1)
    out = cute.runtime.make_fake_tensor(BFloat16, shape, strides)
    extent = Extent(Int32(0), Int64(0), Int64(0), Int64(0), Int64(0))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return Widen(side), out, Int64(0), Int64(0), extent, Int32(0), Int32(0), stream


class Widen:
    def __init__(self, side: Side) -> None:
        self.side = side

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
        cute.arch.griddepcontrol_launch_dependents()  # the GEMM waits for all of this grid
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        row, run = divide(index, k // RUN)
        if row < rows:
            pairs = self.read(data, scale, extent, top + row, run * RUN, k)
            _words(out + Int64(index) * (2 * RUN), RUN // 2).store(pairs.load())

    def read(
        self, data: Int64, scale: Int64, extent: Extent, row: Int32, start: Int32, k: Int32
    ) -> cute.Tensor:
        bits, block = self.side.bits, self.side.block_scale
        assert block is not None
        offset = scale_offset(block, extent, row, start // block.group, k // block.group)
        byte = Int32(ptx.load_global(scale, Uint8, offset)) & 0xFF
        factor = decode.widen_scales(byte, block.dtype, "bfloat16")
        address = data + Int64(row) * extent.pitch + Int64(start // (8 // bits))
        words = _words(address, RUN * bits // 32).load()
        pairs = cute.make_rmem_tensor(RUN // 2, Int32)
        for i in range(RUN // 2):
            word, shift = divmod(2 * bits * i, 32)
            code = (words[word] >> shift) & (4**bits - 1)
            pair = decode.widen_pair(code, self.side.dtype, "bfloat16")
            pairs[i] = ptx.multiply_by_half(pair, factor, 0, "bfloat16")
        return pairs


def _words(address: Int64, count: int) -> cute.Tensor:
    pointer = cute.make_ptr(Int32, address, AddressSpace.gmem, assumed_align=min(4 * count, 16))
    return cute.make_tensor(pointer, count)
