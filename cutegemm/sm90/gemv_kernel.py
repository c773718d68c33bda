"""4-bit weights times a few rows, with no stop in shared memory. A CTA has 16 rows of the weight.

A sum does not care about the order of K. So a lane takes 32 neighbouring values of each operand,
in whole 16-byte loads, and feeds them to `mma.sync` as if they were the ones that it expects.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, Uint16, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl import arguments, decode, ptx
from cutegemm.dsl.arguments import Sizes, Source, sources_of
from cutegemm.dsl.direct_store import Output
from cutegemm.dsl.mma_sync import mma_of_halves
from cutegemm.dsl.scale_loads import scale_offset
from cutegemm.dsl.schedule import ceil_div, divide
from cutegemm.dsl.slab import lane_origin, position
from cutegemm.dsl.spec import Spec
from cutegemm.dsl.vectors import ACTIVATIONS
from cutegemm.sm90.gemv import CHUNK


def entry(spec: Spec) -> tuple[Any, ...]:
    return Gemv(spec), *arguments.examples(spec), arguments.current_stream()


class Gemv:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Any, scale_b: Any,
        global_a: Int64, global_b: Int64, bias: Int64, sizes: Sizes, stream: CUstream,
    ) -> None:  # fmt: skip
        sources = sources_of(self.spec, sizes, a, b, scale_a, scale_b, global_a, global_b, bias)
        self.gemv(Output.of(out, sizes.out_pitch), sources, sizes.k).launch(
            grid=(sizes.ctas, 1, 1),
            block=(32 * self.spec.config.warps, 1, 1),
            min_blocks_per_mp=self.spec.config.resident,
            preferred_smem_carveout=25,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def gemv(self, out: Output, sources: tuple[Source, Source], k: Int32) -> None:
        config, warp, thread = self.spec.config, cute.arch.warp_idx(), cute.arch.thread_idx()[0]
        parts = ptx.allocate_bytes(SmemAllocator(), config.warps * 32 * 16)
        across, down = divide(cute.arch.block_idx()[0], ceil_div(out.columns, 16))
        lane = Lane(self.spec, sources, k, 16 * down, 8 * across)
        sums = cute.make_rmem_tensor(4, Float32)
        sums.fill(0.0)
        lane.warm(warp * CHUNK)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for start in cutlass.range(warp * CHUNK, k, config.depth, unroll=1):
            lane.step(sums, start)
        ptx.shared_values(parts + 16 * thread, Float32, 4).store(sums.load())
        cute.arch.sync_threads()
        if thread < 128:
            lane.finish(out, parts)


@dataclass(frozen=True)
class Lane:
    spec: Spec
    sources: tuple[Source, Source]  # the weight, then the rows
    k: Int32
    top: Int32  # the first row of the weight
    first: Int32  # the first row of the output

    def place(self, start: Int32) -> tuple[Int32, Any]:
        """Where this lane's values of a chunk start, and whether that is inside K."""
        wanted = start + 16 * lane_origin()[1]
        return cutlass.min(wanted, self.k - 32), wanted < self.k

    def rows(self) -> list[Int32]:
        last = self.sources[0].extent.rows - 1
        return [cutlass.min(self.top + lane_origin()[0] + down, last) for down in (0, 8)]

    def weight_address(self, row: Int32, k: Int32) -> Int64:
        return self.sources[0].data + row * self.sources[0].extent.pitch + Int64(k >> 1)

    def warm(self, start: Int32) -> None:
        """This CTA may start beside the last kernel's. L2 sees every write, so this is safe."""
        for row in self.rows():
            address = self.weight_address(row, self.place(start)[0])
            cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address])

    def step(self, sums: cute.Tensor, start: Int32) -> None:
        rows, (k, inside) = self.sources[1], self.place(start)
        halves = [self.load_weights(row, k, inside) for row in self.rows()]
        row = cutlass.min(self.first + lane_origin()[0], rows.extent.rows - 1)
        line = rows.data + 2 * (row * rows.extent.pitch + Int64(k))
        total = [sums[i] for i in range(4)]
        for word in range(4):
            right = ptx.load_words(line + 16 * word, "")
            for i in (0, 2):
                left = [self.pair(*half, 4 * word + i + j) for j in (0, 1) for half in halves]
                total = mma_of_halves(self.spec.right.dtype, left, right[i : i + 2], total)
        for i in range(4):
            sums[i] = total[i]

    def load_weights(self, row: Int32, k: Int32, inside: Any) -> tuple[Any, Int32]:
        source, scale = self.sources[0], self.spec.left.block_scale
        assert scale is not None
        columns = divide(k, scale.group)[0], divide(self.k, scale.group)[0]
        address = source.scale + scale_offset(scale, source.extent, row, *columns)
        scales = ptx.load_global(address, Uint16 if scale.group == 16 else Uint8)
        words = ptx.load_words(self.weight_address(row, k), ".L1::no_allocate", inside)
        return words, Int32(scales)

    def pair(self, words: Any, scales: Int32, byte: int) -> Int32:
        side, decoder = self.spec.left, decode.Decoder(self.spec.right.dtype, True)
        assert side.block_scale is not None
        code = ptx.permute_bytes(words[byte // 4], Int32(0), 0x4440 + byte % 4)
        return decoder.scaled_pair(code, scales, 2 * byte // side.block_scale.group, side)

    @cute.jit
    def finish(self, out: Output, parts: Int32) -> None:
        """Warp `i` adds up every warp's value `i`, in a fixed order."""
        spec, value, (down, across) = self.spec, cute.arch.warp_idx(), lane_origin()
        address, total = parts + 16 * cute.arch.lane_idx() + 4 * value, Float32(0.0)
        for warp in cutlass.range_constexpr(spec.config.warps):
            total += ptx.shared_values(address + warp * 32 * 16, Float32)[0]
        column, row = self.top + down + position(value)[0], self.first + across + position(value)[1]
        if (row < out.rows) & (column < out.columns):
            self.store(out, row, column, total)

    def store(self, out: Output, row: Int32, column: Int32, total: Float32) -> None:
        spec, weight, factor = self.spec, self.sources[0], Float32(1.0)
        for side, source in zip(spec.sides, self.sources, strict=True):
            if side.global_scale:
                factor *= ptx.load_global(source.global_scale, Float32)
        total = total * decode.shortfall(spec) * factor
        if spec.left.bias:
            offset = column * weight.extent.bias_stride
            total += Float32(ptx.load_global(weight.bias, ptx.DTYPES[spec.left.bias], offset))
        dtype = ptx.DTYPES[spec.out_dtype]
        target = out.address + (row * out.pitch + Int64(column)) * (dtype.width // 8)
        ptx.global_values(target, dtype, 1)[0] = dtype(ACTIVATIONS[spec.activation](total))
