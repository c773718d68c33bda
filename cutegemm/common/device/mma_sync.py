"""How a warp multiplies its part of a tile with `ldmatrix` and `mma.sync`, a K tile at a time.

One `mma.sync` covers 16 rows by 8 columns by 32 bytes of K.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, product
from typing import NamedTuple, cast

from cutlass import Float16, Float32, Int32, Numeric, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import Dequant, apply_acc_scale, interleave_halves
from cutegemm.common.device.layout import FRAGMENT_ROWS, SmemTile, acc_dtype, lane_coord
from cutegemm.common.device.ptx import div_mod
from cutegemm.common.device.scales import BlockScales, KTile
from cutegemm.common.device.weights import Run, WeightReader, dequant_run, weight_reader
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


class Step(NamedTuple):
    """The registers for some consecutive MMAs along K, two words of a row for each MMA."""

    k: int
    a: list[Sequence[Int32]]  # by fragment
    b: Callable[[int], Sequence[Int32]]  # from a block of 8 columns


@dataclass(frozen=True)
class WarpMma:
    spec: MmaSyncSpec
    bases: tuple[Int32, Int32]  # the shared addresses of each operand's stages
    scales: BlockScales
    corner: tuple[Int32, Int32]  # this warp's first row and column in the tile
    deferred: cute.Tensor  # the registers of the last step, where its MMAs are deferred

    @staticmethod
    def make(
        spec: MmaSyncSpec, bases: tuple[Int32, Int32], scales: BlockScales, warp: Int32
    ) -> "WarpMma":
        row, column = div_mod(warp, spec.config.warps[1])
        corner = row * spec.warp_tile[0], column * spec.warp_tile[1]
        deferred = cute.make_rmem_tensor(sum(spec.warp_tile) // 4, Int32)
        return WarpMma(spec, bases, scales, corner, deferred)

    def start(self) -> cute.Tensor:
        """New accumulators, as (register, fragment). FP16 accumulators are two to a register."""
        spec, (rows, columns) = self.spec, self.spec.warp_tile
        shape = columns // (4 if spec.fp16_acc else 2), rows // FRAGMENT_ROWS
        acc = cute.make_rmem_tensor(shape, Int32 if spec.fp16_acc else acc_dtype(spec))
        acc.fill(acc.element_type(0))
        for i in range(cute.size(self.deferred) * spec.defers_last_mmas):
            # Given one zero for them all, ptxas copies the registers before each MMA.
            self.deferred[i] = ptx.opaque(0)
        return acc

    def multiply(
        self, acc: cute.Tensor, k_tile: KTile, copies: Sequence[Callable[[], None]] = ()
    ) -> None:
        """Adds one K tile's products to `acc`. The `copies` are issued between the MMAs."""
        spec, total = self.spec, _registers(acc)
        tile_k, promote_k = spec.tile[2], spec.promote_k
        step_k = 4 * spec.run_k or 256 // spec.mma_b.bits
        for start in range(0, tile_k, promote_k or tile_k):
            partial_acc = [[Float32(0.0)] * len(x) for x in total] if promote_k else total
            for k in range(start, start + (promote_k or tile_k), step_k):
                for step in self._run_steps(k_tile, k) if spec.run_k else [self._step(k_tile, k)]:
                    step = self._defer(step) if spec.defers_last_mmas else step
                    self._multiply_step(partial_acc, step, k_tile)
                for copy in copies[k // step_k :: tile_k // step_k]:
                    copy()
            for fragment in range(len(total) if promote_k else 0):
                row = self.corner[0] + FRAGMENT_ROWS * fragment
                scale = self.scales.reader(k_tile, start, row, self.corner[1])
                for i, value in enumerate(partial_acc[fragment]):
                    total[fragment][i] = ptx.ordered_fma(value, scale(i), total[fragment][i])
        _assign(acc, total)

    def finish(self, acc: cute.Tensor) -> cute.Tensor:
        """The accumulators after the main loop, one to a register."""
        if self.spec.defers_last_mmas:
            self._multiply_step(total := _registers(acc), self._deferred_step(), None)
            _assign(acc, total)
        if self.spec.fp16_acc:
            halves = cute.recast_tensor(acc, Float16)
            acc = cute.make_rmem_tensor(halves.shape, Float32)
            acc.store(halves.load().to(Float32))
        apply_acc_scale(self.spec, acc)
        return acc

    def _multiply_step(self, acc: list[list[Numeric]], step: Step, k_tile: KTile | None) -> None:
        spec, count = self.spec, 2 if self.spec.fp16_acc else 4
        scale_word = cache(partial(self._scale_word, cast(KTile, k_tile), step.k))
        for n in range(spec.warp_tile[1] // 8):
            b, columns = step.b(n), slice(count * n, count * (n + 1))
            for i, (fragment, values) in product(range(0, len(b), 2), enumerate(acc)):
                scales = [MmaScales(Int32(E8M0_ONES), 0, 0)] * 2 if spec.unit_scales else []
                if spec.block_scaled_mma:
                    scales.append(MmaScales(*scale_word(0, fragment // 2), fragment % 2))
                    scales.append(MmaScales(*scale_word(1, n // 4), n % 4))
                a = step.a[fragment][2 * i : 2 * i + 4]
                values[columns] = _mma(_opcode(spec), a, b[i : i + 2], values[columns], scales)

    def _step(self, k_tile: KTile, k: int) -> Step:
        """One MMA's operands, with K in its own order."""
        read: WeightReader = partial(self._ldmatrix, 0, k_tile)
        if self.spec.dequantizes or self.spec.widens_fp4:
            read = weight_reader(self.bases[0], self.scales, k_tile, self.corner[0])
        a = [read(k, row) for row in range(0, self.spec.warp_tile[0], FRAGMENT_ROWS)]
        two_b = cache(partial(self._ldmatrix, 1, k_tile, k))
        return Step(k, a, lambda n: two_b(8 * (n & -2))[2 * (n % 2) :][:2])

    @property
    def interleaves(self) -> bool:
        return self.spec.interleaves and not Dequant.of(self.spec).converts_fp4

    def _run_steps(self, k_tile: KTile, k: int) -> Iterator[Step]:
        """Each lane takes a run of K, of which a step has up to 16 bytes of `mma_b`."""
        spec, tile, (row, pair) = self.spec, SmemTile.of(self.spec, 1), lane_coord()
        run = Run(self.corner[0] + row, 0, k, spec.run_k // 2 * pair, spec.run_k, 4 * spec.run_k)
        rows = [
            dequant_run(self.bases[0], self.scales, k_tile, run._replace(down=x), self.interleaves)
            for x in range(0, spec.warp_tile[0], 8)
        ]
        stage, count = self.bases[1] + k_tile.stage.index * tile.bytes, min(len(rows[0]), 4)
        first = tile.offset(self.corner[1] + row, run.own_k * tile.itemsize)

        def load_b(start: int, n: int) -> Sequence[Int32]:
            address = stage + tile.shift(first, 8 * n, k * tile.itemsize + 4 * start)
            vector = ptx.smem_tensor(address, Int32, count).load()
            words = [vector[i] for i in range(count)]
            return interleave_halves(words) if self.interleaves else words

        for start in range(0, len(rows[0]), count):
            a: list[Sequence[Int32]] = [
                [each[start + i] for i in range(count) for each in rows[top : top + 2]]
                for top in range(0, len(rows), 2)
            ]
            yield Step(k, a, partial(load_b, start))

    def _defer(self, step: Step) -> Step:
        """Keeps this step's registers, and returns the previous step."""
        previous, blocks = self._deferred_step(), map(step.b, range(self.spec.warp_tile[1] // 8))
        for i, word in enumerate(chain(*step.a, *blocks)):
            self.deferred[i] = word
        return previous

    def _deferred_step(self) -> Step:
        words = [self.deferred[i] for i in range(cute.size(self.deferred))]
        first_b = self.spec.warp_tile[0] // 4
        a: list[Sequence[Int32]] = [words[i : i + 4] for i in range(0, first_b, 4)]
        return Step(0, a, lambda n: words[first_b + 2 * n :][:2])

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
        rows = self.spec.warp_tile[mode]
        row = self.corner[mode] + (((lane >> 2) + 8 * (lane & 3)) & (rows - 1))
        return self.scales.mma_word(k_tile, k, mode, row, block, max(rows // 32, 1))


def _registers(acc: cute.Tensor) -> list[list[Numeric]]:
    return [[acc[i, fragment] for i in range(acc.shape[0])] for fragment in range(acc.shape[1])]


def _assign(acc: cute.Tensor, registers: list[list[Numeric]]) -> None:
    for fragment, i in product(range(acc.shape[1]), range(acc.shape[0])):
        acc[i, fragment] = registers[fragment][i]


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
    return ptx.compute_many(f"{opcode} {', '.join(operands)};", [type(x) for x in acc], inputs)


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
