"""The tcgen05 instructions and their descriptors, as inline PTX.

A tensor-memory address is `lane << 16 | column`. `ctas` is 1, or 2 for a pair.
"""

from typing import Any

from cutlass import Int32, Int64, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.dsl import ptx
from cutegemm.dsl.tile import Tile
from cutegemm.sm100.config import TENSOR_COLUMNS, Variant

FORMATS = {"float16": 0, "bfloat16": 1, "float8_e4m3fn": 0, "float8_e5m2": 1, "int8": 1}
FORMATS["float4_e2m1fn_x2"] = 1
SWIZZLES = {128: 2, 64: 4, 32: 6, 16: 0}  # by the bytes in a line
# By the bits of a value, and the values of K in a word of scales.
SCALED_KINDS = {
    (8, 128): "mxf8f6f4.block_scale",
    (4, 128): "mxf4.block_scale.block32",
    (4, 64): "mxf4nvf4.block_scale.block16",
}


def allocate(result: Int32, ctas: int) -> None:
    """One whole warp of each CTA calls this. The address is written to shared `result`."""
    group = f"cta_group::{ctas}.sync.aligned"
    _run(f"tcgen05.alloc.{group}.shared::cta.b32 [{{$r0}}], {TENSOR_COLUMNS};", result)
    _run(f"tcgen05.relinquish_alloc_permit.{group};")


def free(address: Int32, ctas: int) -> None:
    _run(f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 {{$r0}}, {TENSOR_COLUMNS};", address)


def before_sync() -> None:
    """Orders this thread's tcgen05 work before the barrier that follows."""
    _run("tcgen05.fence::before_thread_sync;")


def after_sync() -> None:
    """Orders this thread's later tcgen05 work after the barrier that given before."""
    _run("tcgen05.fence::after_thread_sync;")


def commit(barrier: cute.Pointer, ctas: int) -> None:
    """One arrival, in each of the CTAs, once this thread's MMAs and copies are done."""
    code = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if ctas == 1:
        _run(code + ".b64 [{$r0}];", barrier.toint())
    else:
        code += ".multicast::cluster.b64 [{$r0}], both;"
        _run(f"{{ .reg .b16 both; mov.b16 both, 3; {code} }}", barrier.toint())


def load_slab(address: Int32, columns: int, dtype: Any) -> tuple[Any, ...]:
    """16 lanes by some columns, as a slab. The wait is part of it, so nothing can pass that."""
    code = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 "
    code += f"{ptx.vector('w', 0, columns // 2)}, [{{$r0}}]; tcgen05.wait::ld.sync.aligned;"
    results = [dtype] * (columns // 2)
    return tuple(inline_ptx(code, write_only_types=results, read_only_args=[address]))


def copy_scales(target: Int32, shared: Int32, ctas: int) -> None:
    """One atom of 32 lines of 16 bytes, into each quarter of the lanes."""
    code = f"tcgen05.cp.cta_group::{ctas}.32x128b.warpx4 [{{$r0}}], {{$r1}};"
    _run(code, target, _descriptor(shared, 16, 0))


def operand(tile: Tile, stage: Int32, k: int) -> Int64:
    """The descriptor of a stage's values from `k` on."""
    if tile.side.k_major:
        strip, byte = divmod(k * tile.side.bits // 8, tile.strip_width)
        return _descriptor(stage, tile.strip_width, 0) + (strip * tile.strip_bytes + byte) // 16
    return _descriptor(stage, tile.strip_width, tile.strip_bytes) + k * tile.strip_width // 16


def mma(
    variant: Variant, target: Int32, left: Int64, right: Int64, add: Any,
    scales: tuple[Any, ...] = (), byte: int = 0,
) -> None:  # fmt: skip
    """32 bytes of K. A block-scaled MMA takes both `scales` addresses, and their first `byte`."""
    if scales:
        kind = SCALED_KINDS[variant.left.bits, variant.word_k]
    else:
        kind = "f16" if variant.left.bits == 16 else "i8" if _is_int(variant) else "f8f6f4"
    code = f"tcgen05.mma.cta_group::{variant.ctas}.kind::{kind} [{{$r0}}], {{$r1}}, {{$r2}}, "
    code += "shape, " + "[{$r4}], [{$r5}], " * bool(scales) + "keep;"
    shape = f".reg .b32 shape; mov.b32 shape, {_instruction(variant, byte)};"
    predicate = ".reg .pred keep; setp.ne.b32 keep, {$r3}, 0;"
    _run(f"{{ {shape} {predicate} {code} }}", target, left, right, Int32(add), *scales)


def _instruction(variant: Variant, byte: int) -> int:
    left, right = variant.sides
    bits = FORMATS[left.dtype] << 7 | FORMATS[right.dtype] << 10
    bits |= (not left.k_major) << 15 | (not right.k_major) << 16
    bits |= variant.tile[1] // 8 << 17 | variant.tile[0] * variant.ctas // 16 << 24
    if variant.packed_scales:
        is_e8m0 = variant.word_k == 128
        return bits | byte << 4 | is_e8m0 << 23 | byte << 29
    return bits | (2 if _is_int(variant) else 1) << 4  # INT32 sums, or FP32


def _descriptor(address: Int32, line_bytes: int, strip_bytes: int) -> Int64:
    """Groups of eight lines follow each other. Bit 46 is the format's version."""
    fixed = strip_bytes // 16 << 16 | 8 * line_bytes // 16 << 32 | 1 << 46
    fixed |= SWIZZLES[line_bytes] << 61
    signed = fixed - (fixed >> 63 << 64)
    return Int64((address >> 4) & 0x3FFF) | Int64(signed)


def _is_int(variant: Variant) -> bool:
    return variant.left.dtype == "int8"


def _run(code: str, *inputs: Any) -> None:
    inline_ptx(code, read_only_args=list(inputs))
