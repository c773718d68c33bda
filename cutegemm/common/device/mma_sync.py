"""How a warp multiplies its part of a tile with `ldmatrix` and `mma.sync`, a K tile at a time.

One `mma.sync` covers 16 rows by 8 columns by 32 bytes of K.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from cutlass import Float16, Float32, Int32, Numeric, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import apply_acc_scale
from cutegemm.common.device.layout import FRAGMENT_ROWS, SmemTile, acc_dtype
from cutegemm.common.device.ptx import div_mod
from cutegemm.common.device.scales import BlockScales, KTile
from cutegemm.common.device.weights import weight_reader
from cutegemm.common.host.spec import MmaSyncSpec

PTX_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float4_e2m1fn_x2": "e2m1",
}
# For each kind of block-scaled MMA: its scale vector's size, and the type of its scales.
SCALE_VECTORS = {"mxf8f6f4": ("1X", "ue8m0"), "mxf4": ("2X", "ue8m0"), "mxf4nvf4": ("4X", "ue4m3")}
E8M0_ONES = 0x7F7F7F7F


class MmaScales(NamedTuple):
    """Where a block-scaled MMA finds one operand's scales."""

    word: Int32
    byte: int
    lanes: int  # which lane of each four holds them; for the A operand, which two lanes


@dataclass(frozen=True)
class WarpMma:
    spec: MmaSyncSpec
    bases: tuple[Int32, Int32]  # the shared addresses of each operand's stages
    scales: BlockScales
    corner: tuple[Int32, Int32]  # this warp's first row and column in the tile

    def multiply(
        self, acc: cute.Tensor, k_tile: KTile, copies: Sequence[Callable[[], None]] = ()
    ) -> None:
        """Adds one K tile's products to `acc`. The `copies` are issued between the MMAs."""
        spec, (count, fragments) = self.spec, acc.shape
        tile_k, mma_k, promote_k = spec.tile[2], 256 // spec.mma_b.bits, spec.promote_k
        total = [[acc[i, fragment] for i in range(count)] for fragment in range(fragments)]
        for start in range(0, tile_k, promote_k or tile_k):
            partial_acc = [[Float32(0.0)] * count for _ in range(fragments)] if promote_k else total
            for k in range(start, start + (promote_k or tile_k), mma_k):
                self._multiply_slice(partial_acc, k_tile, k)
                for copy in copies[k // mma_k :: tile_k // mma_k]:
                    copy()
            for fragment in range(fragments if promote_k else 0):
                row = self.corner[0] + FRAGMENT_ROWS * fragment
                scale = self.scales.reader(k_tile, start, row, self.corner[1])
                for i, value in enumerate(partial_acc[fragment]):
                    total[fragment][i] = ptx.ordered_fma(value, scale(i), total[fragment][i])
        for fragment, i in product(range(fragments), range(count)):
            acc[i, fragment] = total[fragment][i]

    def _multiply_slice(self, acc: list[list[Numeric]], k_tile: KTile, k: int) -> None:
        """One MMA for each fragment and each 8 columns."""
        spec, count = self.spec, 2 if self.spec.fp16_acc else 4
        a = [self._load_a(k_tile, k, fragment) for fragment in range(len(acc))]
        scale_word = cache(partial(self._scale_word, k_tile, k))
        for n in range(spec.warp_tile[1] // 8):
            if n % 2 == 0:
                two_b = self._ldmatrix(1, k_tile, k, 8 * n)
            b, columns = two_b[2 * (n % 2) :][:2], slice(count * n, count * (n + 1))
            for fragment, values in enumerate(acc):
                scales = [MmaScales(Int32(E8M0_ONES), 0, 0)] * 2 if spec.unit_scales else []
                if spec.block_scaled_mma:
                    scales.append(MmaScales(*scale_word(0, fragment // 2), fragment % 2))
                    scales.append(MmaScales(*scale_word(1, n // 4), n % 4))
                values[columns] = _mma(_opcode(spec), a[fragment], b, values[columns], scales)

    def _load_a(self, k_tile: KTile, k: int, fragment: int) -> Sequence[Int32]:
        if self.spec.dequantizes:
            read = weight_reader(self.bases[0], self.scales, k_tile, self.corner[0])
            return read(k, FRAGMENT_ROWS * fragment)
        return self._ldmatrix(0, k_tile, k, FRAGMENT_ROWS * fragment)

    def _ldmatrix(self, mode: int, k_tile: KTile, k: int, row: int) -> Sequence[Int32]:
        """16 rows by 32 bytes of K. The MMA takes A's matrices by rows first, and B's by K."""
        tile, lane = SmemTile.of(self.spec, mode), cute.arch.lane_idx()
        row_half, k_half = ((lane >> 3) & 1, lane >> 4)[:: -1 if mode else 1]
        first_row = self.corner[mode] + 8 * row_half
        if tile.operand.k_major:
            first = tile.offset(first_row + (lane & 7), 16 * k_half)
            offset = tile.shift(first, row, k * tile.operand.bits // 8)
        else:
            offset = tile.shift(tile.offset(8 * k_half + (lane & 7), 2 * first_row), k, 2 * row)
        stage = self.bases[mode] + k_tile.stage.index * tile.bytes
        return ptx.ldmatrix(stage + offset, transpose=not tile.operand.k_major)

    def _scale_word(self, k_tile: KTile, k: int, mode: int, block: int) -> tuple[Int32, int]:
        """The scales of 32 rows. Each four lanes hold those of rows r, r + 8, r + 16 and r + 24."""
        lane = cute.arch.lane_idx()
        row = ((lane >> 2) + 8 * (lane & 3)) & (self.spec.warp_tile[mode] - 1)
        return self.scales.packed_word(k_tile, k, mode, self.corner[mode] + 32 * block + row)


def warp_corner(spec: MmaSyncSpec, warp: Int32) -> tuple[Int32, Int32]:
    row, column = div_mod(warp, spec.config.warps[1])
    return row * spec.warp_tile[0], column * spec.warp_tile[1]


def zero_acc(spec: MmaSyncSpec) -> cute.Tensor:
    """A warp's accumulators, as (register, fragment). FP16 accumulators are two to a register."""
    rows, columns = spec.warp_tile
    shape = columns // (4 if spec.fp16_acc else 2), rows // FRAGMENT_ROWS
    acc = cute.make_rmem_tensor(shape, Int32 if spec.fp16_acc else acc_dtype(spec))
    acc.fill(acc.element_type(0))
    return acc


def finish_acc(spec: MmaSyncSpec, acc: cute.Tensor) -> cute.Tensor:
    """The accumulators after the main loop, one to a register."""
    if spec.fp16_acc:
        halves = cute.recast_tensor(acc, Float16)
        acc = cute.make_rmem_tensor(halves.shape, Float32)
        acc.store(halves.load().to(Float32))
    apply_acc_scale(spec, acc)
    return acc


def mma_16bit(
    dtype: str, a: Sequence[Int32], b: Sequence[Int32], acc: Sequence[Float32]
) -> list[Float32]:
    """`acc + a @ b` for BF16 or FP16 operands, from four registers of `a` and two of `b`."""
    types = f"f32.{PTX_TYPES[dtype]}.{PTX_TYPES[dtype]}.f32"
    return _mma(f"mma.sync.aligned.m16n8k16.row.col.{types}", a, b, acc)


def _mma(
    opcode: str, a: Sequence[Int32], b: Sequence[Int32], acc: Sequence[Numeric],
    scales: Sequence[MmaScales] = (),
) -> list[Numeric]:  # fmt: skip
    inputs = [*a, *b, *acc]
    operands = [ptx.vector("w", 0, len(acc)), ptx.vector("r", 0, 4), ptx.vector("r", 4, 2)]
    operands.append(ptx.vector("r", 6, len(acc)))
    for word, byte, lanes in scales:
        operands += [ptx.vector("r", len(inputs), 1), f"{{{byte}, {lanes}}}"]
        inputs.append(word)
    code, results = f"{opcode} {', '.join(operands)};", [type(x) for x in acc]
    return list(
        inline_ptx(code, write_only_types=results, read_only_args=inputs, has_side_effects=False)
    )


def _opcode(spec: MmaSyncSpec) -> str:
    a, b = PTX_TYPES[spec.mma_a_dtype], PTX_TYPES[spec.mma_b.dtype]
    acc = "s32" if b == "s8" else "f16" if spec.fp16_acc else "f32"
    start = f"mma.sync.aligned.m16n8k{256 // spec.mma_b.bits}.row.col"
    types = f"{acc}.{a}.{b}.{acc}"
    kind = "mxf8f6f4" if spec.unit_scales else spec.block_scaled_mma
    if kind is None:
        return f"{start}.{types}"
    size, scale_type = SCALE_VECTORS[kind]
    return f"{start}.kind::{kind}.block_scale.scale_vec::{size}.{types}.{scale_type}"
