"""Writes rows of an MX or NVFP4 matrix out as BF16, with their block scales applied."""

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint8, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import ROUTINES
from cutegemm.common.device.launch import OperandLayout, current_stream, fake_tensor, zeros
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.device.scales import scale_offset
from cutegemm.common.host.spec import OperandSpec

THREADS = 256
THREAD_K = 16  # the values that each thread converts, which share a scale


def entry(spec: tuple[OperandSpec, bool]) -> tuple[object, ...]:
    operand = Int64(0), Int64(0), zeros(OperandLayout)
    rows = Int32(0), Int32(0)
    return DequantKernel(*spec), fake_tensor("bfloat16"), *operand, *rows, current_stream()


class DequantKernel:
    def __init__(self, operand: OperandSpec, since_hopper: bool) -> None:
        self.operand, self.since_hopper = operand, since_hopper

    @cute.jit
    def __call__(
        self, out: cute.Tensor, data: Int64, scale: Int64, layout: OperandLayout, first_row: Int32,
        rows: Int32, stream: CUstream,
    ) -> None:  # fmt: skip
        k = out.shape[1]
        grid = ceil_div(rows * (k // THREAD_K), THREADS), 1, 1
        self.kernel(out.iterator.toint(), data, scale, layout, first_row, rows, k).launch(
            grid=grid, block=(THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def kernel(
        self, out: Int64, data: Int64, scale: Int64, layout: OperandLayout, first_row: Int32,
        rows: Int32, k: Int32,
    ) -> None:  # fmt: skip
        if const_expr(self.since_hopper):
            cute.arch.griddepcontrol_launch_dependents()  # the GEMM waits for all of this grid
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        row, part = div_mod(index, k // THREAD_K)
        if row < rows:
            pairs = self.convert(data, scale, layout, first_row + row, part * THREAD_K, k)
            target = ptx.gmem_tensor(out + Int64(index) * (2 * THREAD_K), Int32, THREAD_K // 2)
            target.store(pairs.load())

    def convert(
        self, data: Int64, scale: Int64, layout: OperandLayout, row: Int32, start: Int32, k: Int32
    ) -> cute.Tensor:
        operand, bits, block = self.operand, self.operand.bits, self.operand.block_scale
        assert block is not None
        assert operand.dequant is not None
        dequant = ROUTINES[operand.dequant](operand.dtype, "bfloat16", self.since_hopper)
        offset = scale_offset(block, layout, row, start // block.group, k // block.group)
        scales = dequant.scales(Int32(ptx.load_global(scale, Uint8, offset)) & 0xFF)
        address = data + Int64(row) * layout.pitch + Int64(start // operand.packing)
        words = ptx.gmem_tensor(address, Int32, THREAD_K * bits // 32).load()
        pairs = cute.make_rmem_tensor(THREAD_K // 2, Int32)
        for i in range(THREAD_K // 2):
            word, shift = divmod(2 * bits * i, 32)
            values = dequant.values((words[word] >> shift) & (4**bits - 1))
            pairs[i] = ptx.multiply_by_half(values, scales, 0, "bfloat16")
        return pairs
