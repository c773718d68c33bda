"""The tile scheduler for groups of rows, each with its own weights."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from cutegemm.core.gemm import BITS
from cutegemm.dsl import ptx
from cutegemm.dsl.schedule import Schedule, ceil_div, divide
from cutegemm.dsl.spec import Spec


class Experts(NamedTuple):
    count: Int32
    scale_stride: Int64
    bias_stride: Int64
    offsets: Int64


class GroupTile(NamedTuple):
    expert: Int32
    origin: tuple[Int32, Int32]  # a row of all `a`, and a row of that expert's weights
    end: Int32  # the row of `a` that its group ends before


@dataclass(frozen=True)
class GroupedSchedule(Schedule):
    """Each group's blocks of tiles are numbered as a plain product's, after the last group's."""

    spec: Spec
    experts: Experts
    table: Int32  # the shared address of each group's first row and first row of blocks

    @staticmethod
    def extend(plain: Schedule, spec: Spec, experts: Experts, table: Int32, m: Int32) -> Any:
        """Every thread of the CTA calls this."""
        self = GroupedSchedule(**vars(plain), spec=spec, experts=experts, table=table)
        self._fill_table(m)
        blocks = self.entry(experts.count)[1] * self.blocks[1 - self.ragged]
        # As `plan_grid` does on the host: more CTAs would finish no sooner, and only draw power.
        stride = ceil_div(cutlass.max(blocks, 1), ceil_div(cutlass.max(blocks, 1), self.stride))
        turns = ceil_div(cutlass.max(blocks - self.first, 0), stride)
        return replace(self, stride=stride, turns=turns * Int32(self.first < stride))

    @property
    def ragged(self) -> int:
        """The side whose rows are grouped."""
        return int(self.spec.config.swap)

    def entry(self, expert: Int32) -> Any:
        return ptx.shared_values(self.table + 8 * expert, Int32, 2)

    def index(self, turn: Int32) -> Any:
        number, across = self.first + turn * self.stride, self.blocks[1 - self.ragged]
        expert = self._search(divide(number, across)[0])
        this, following, order = self.entry(expert), self.entry(expert + 1), 1 - 2 * self.ragged
        blocks: Any = (following[1] - this[1], across)[::order]
        tile = self.locate(number - this[1] * across, blocks)
        origin: Any = tuple(tile[i] * self.tile[i] + (this[0], 0)[::order][i] for i in range(2))
        return GroupTile(expert, origin, following[0])

    def origin(self, turn: Int32) -> Any:
        return self.index(turn).origin

    def sources(self, turn: Int32, sources: Any) -> Any:
        index, expert = 1 - self.ragged, Int64(self.index(turn).expert)
        side, weights = self.spec.sides[index], sources[index]
        if dtype := side.block_scale.dtype if side.block_scale else side.row_scale:
            step = self.experts.scale_stride * (BITS[dtype] // 8)
            weights = weights._replace(scale=weights.scale + expert * step)
        if side.bias:
            step = self.experts.bias_stride * (BITS[side.bias] // 8)
            weights = weights._replace(bias=weights.bias + expert * step)
        return (weights, sources[1]) if self.ragged else (sources[0], weights)

    @cute.jit
    def _search(self, row_of_blocks: Int32) -> Int32:
        """The last group that starts at or before it, which is never an empty one."""
        low, high = Int32(0), self.experts.count
        while high - low > 1:
            middle = (low + high) >> 1
            starts_before = self.entry(middle)[1] <= row_of_blocks
            low = cutlass.select_(starts_before, middle, low)
            high = cutlass.select_(starts_before, high, middle)
        return low

    @cute.jit
    def _fill_table(self, m: Int32) -> None:
        """Offsets that fall, or pass M, are held back: nothing is written outside the output."""
        lane, height = cute.arch.lane_idx(), self.tile[self.ragged] * self.group[self.ragged]
        if cute.arch.warp_idx() == 0:
            cute.arch.griddepcontrol_wait()
            row, blocks = Int32(0), Int32(0)
            _write(self.entry(Int32(0)), row, blocks)
            for first in cutlass.range(0, self.experts.count, 32, unroll=1):
                expert = cutlass.min(first + lane, self.experts.count - 1)
                end = cutlass.min(ptx.load_global(self.experts.offsets, Int32, expert), m)
                end = _scan(cutlass.max(end, row), cutlass.max)
                start = cutlass.select_(lane == 0, row, _from_below(end, 1))
                total = blocks + _scan(ceil_div(end - start, height), lambda x, y: x + y)
                if first + lane < self.experts.count:
                    _write(self.entry(expert + 1), end, total)
                row, blocks = cute.arch.shuffle_sync(end, 31), cute.arch.shuffle_sync(total, 31)
        cute.arch.sync_threads()


def _write(entry: cute.Tensor, row: Int32, row_of_blocks: Int32) -> None:
    entry[0], entry[1] = row, row_of_blocks


def _scan(value: Int32, combine: Any) -> Int32:
    """Combine each lane's value with those of all lanes below it."""
    for step in (1, 2, 4, 8, 16):
        both = combine(value, _from_below(value, step))
        value = cutlass.select_(cute.arch.lane_idx() >= step, both, value)
    return value


def _from_below(value: Int32, step: int) -> Int32:
    return cute.arch.shuffle_sync(value, (cute.arch.lane_idx() - step) & 31)
