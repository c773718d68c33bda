"""The way out straight from registers, for kernels with no TMA or no shared memory to spare."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.dsl import ptx
from cutegemm.dsl.slab import SLAB_ROWS, lane_origin, position
from cutegemm.dsl.vectors import Vectors


class Output(NamedTuple):
    address: Int64
    pitch: Int64
    rows: Int32
    columns: Int32  # even, so a pair of values is inside or outside as a whole

    @staticmethod
    def of(out: cute.Tensor, pitch: Int64) -> "Output":
        return Output(out.iterator.toint(), pitch, *out.shape)


def store(
    out: Output, sums: cute.Tensor, vectors: Vectors, turn: Int32, origin: Any, corner: Any
) -> None:
    """Write out a warp's slabs. The tile starts at `origin`, and they at its `corner`."""
    spec, size = vectors.spec, ptx.DTYPES[vectors.spec.out_dtype].width // 8
    order = -1 if spec.config.swap else 1
    # 16-bit values are transposed in registers, so a lane's pair lies along the output's rows.
    lane = lane_origin()[:: order if size == 4 else 1]
    start = [origin[i] + corner[i] for i in range(2)][::order]
    row, column = start[0] + lane[0], start[1] + lane[1]
    first = out.address + (Int64(row) * out.pitch + Int64(column)) * size

    def write(i: int, top: int, words: list[Any]) -> None:
        down, across = (top + position(i)[0], position(i)[1])[::order]
        inside = (down < out.rows - row) & (across < out.columns - column)
        kind = "v2.b32" if len(words) == 2 else "b32"
        code = f"st.global.{kind} [{{$r0}}], {ptx.vector('r', 1, len(words))};"
        address = first + (down * size) * out.pitch + across * size
        inline_ptx(code, read_only_args=[address, *words], predicate=inside)

    for slab in range(cute.size(sums, mode=[1])):
        top = SLAB_ROWS * slab
        finish = vectors.finisher(turn, corner[0] + top, corner[1])
        for i in range(0, cute.size(sums, mode=[0]), 2):
            low, high = (finish(sums[j, slab], j) for j in (i, i + 1))
            if size == 2:
                pair = ptx.pack(low, high, spec.out_dtype)
                write(i, top, [ptx.transpose_matrix(pair) if spec.config.swap else pair])
            elif spec.config.swap:
                write(i, top, [low])
                write(i + 1, top, [high])
            else:
                write(i, top, [low, high])
