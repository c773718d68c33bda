"""The tcgen05 instructions and their descriptors, as inline PTX.

A tensor-memory address is `lane << 16 | column`. `ctas` is 1, or 2 for a pair.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32, Int64, Numeric, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.ptx import Int
from cutegemm.sm100.host import TMEM_COLUMNS, Sm100GemmSpec

DTYPE_CODES = {"float16": 0, "bfloat16": 1, "float8_e4m3fn": 0, "float8_e5m2": 1, "int8": 1}
DTYPE_CODES["float4_e2m1fn_x2"] = 1
SWIZZLE_CODES = {128: 2, 64: 4, 32: 6, 16: 0}  # by the bytes in a line
PLAIN_KINDS = {"float16": "f16", "bfloat16": "f16", "int8": "i8"}  # FP8 takes "f8f6f4"
SCALE_BLOCKS = {"mxf8f6f4": "", "mxf4": ".block32", "mxf4nvf4": ".block16"}


class TmemScales(NamedTuple):
    """Where a block-scaled MMA finds both operands' scales in tensor memory."""

    a: Int32
    b: Int32
    byte: int  # the first one that it uses of each word


def allocate(result: Int32, ctas: int) -> None:
    """One whole warp of each CTA calls this. The address is written to shared `result`."""
    group = f"cta_group::{ctas}.sync.aligned"
    _run(f"tcgen05.alloc.{group}.shared::cta.b32 [{{$r0}}], {TMEM_COLUMNS};", result)
    _run(f"tcgen05.relinquish_alloc_permit.{group};")


def free(address: Int32, ctas: int) -> None:
    _run(f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 {{$r0}}, {TMEM_COLUMNS};", address)


def fence_before_sync() -> None:
    """Orders this thread's tcgen05 work before the barrier that follows."""
    _run("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    """Orders this thread's later tcgen05 work after the preceding barrier."""
    _run("tcgen05.fence::after_thread_sync;")


def commit(barrier: cute.Pointer, ctas: int) -> None:
    """Arrives once in each of the CTAs, when this thread's MMAs and copies are done."""
    code = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if ctas == 1:
        _run(code + ".b64 [{$r0}];", barrier.toint())
    else:
        code += ".multicast::cluster.b64 [{$r0}], both;"
        _run(f"{{ .reg .b16 both; mov.b16 both, 3; {code} }}", barrier.toint())


def load_fragment(address: Int32, columns: int, dtype: type[Numeric]) -> tuple[Numeric, ...]:
    """Reads 16 lanes by some columns. The wait is included, so no use can move ahead of it."""
    code = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 "
    code += f"{ptx.vector('w', 0, columns // 2)}, [{{$r0}}]; tcgen05.wait::ld.sync.aligned;"
    results = [dtype] * (columns // 2)
    return tuple(inline_ptx(code, write_only_types=results, read_only_args=[address]))


def store(address: Int32, shape: str, values: Sequence[Numeric]) -> None:
    """With "32x32b", each lane writes its own row. "16x256b" takes a fragment."""
    count = len(values) // (4 if shape == "16x256b" else 1)
    code = f"tcgen05.st.sync.aligned.{shape}.x{count}.b32 [{{$r0}}], "
    _run(code + f"{ptx.vector('r', 1, len(values))};", address, *values)


def wait_for_stores() -> None:
    _run("tcgen05.wait::st.sync.aligned;")


def copy_scales(target: Int32, shared: Int32, ctas: int) -> None:
    """Copies one atom, which is 32 lines of 16 bytes, into each quarter of the lanes."""
    code = f"tcgen05.cp.cta_group::{ctas}.32x128b.warpx4 [{{$r0}}], {{$r1}};"
    _run(code, target, _descriptor(shared, 16, 0))


def operand_descriptor(tile: SmemTile, stage: Int32, k: int) -> Int64:
    """The descriptor of a stage's values from `k` on."""
    if tile.operand.k_major:
        strip, byte = divmod(k * tile.operand.bits // 8, tile.swizzle_bytes)
        return _descriptor(stage, tile.swizzle_bytes, 0) + (strip * tile.strip_bytes + byte) // 16
    return _descriptor(stage, tile.swizzle_bytes, tile.strip_bytes) + k * tile.swizzle_bytes // 16


def mma(
    spec: Sm100GemmSpec, acc: Int32, a: Int64 | Int32, b: Int64, accumulate: Int,
    scales: TmemScales | None,
) -> None:  # fmt: skip
    """One MMA over 32 bytes of K. `a` is a descriptor, or a transformed weight's address."""
    kind = PLAIN_KINDS.get(spec.mma_b.dtype, "f8f6f4")
    if scaled := spec.block_scaled_mma:
        kind = f"{scaled}.block_scale{SCALE_BLOCKS[scaled]}"
    code = f"tcgen05.mma.cta_group::{spec.cluster_size}.kind::{kind} [{{$r0}}], "
    code += "[{$r1}]" if spec.transforms else "{$r1}"
    code += ", {$r2}, shape, " + "[{$r4}], [{$r5}], " * bool(scales) + "keep;"
    shape = f".reg .b32 shape; mov.b32 shape, {_instruction(spec, scales.byte if scales else 0)};"
    predicate = ".reg .pred keep; setp.ne.b32 keep, {$r3}, 0;"
    addresses = (scales.a, scales.b) if scales else ()
    _run(f"{{ {shape} {predicate} {code} }}", acc, a, b, Int32(accumulate), *addresses)


def _instruction(spec: Sm100GemmSpec, scale_byte: int) -> int:
    """The instruction descriptor."""
    a, b = spec.operands
    bits = DTYPE_CODES[spec.mma_a_dtype] << 7 | DTYPE_CODES[b.dtype] << 10
    bits |= (not a.k_major) << 15 | (not b.k_major) << 16
    bits |= spec.tile[1] // 8 << 17 | spec.tile[0] * spec.cluster_size // 16 << 24
    if a.block_scale and spec.block_scaled_mma:
        is_e8m0 = a.block_scale.dtype == "float8_e8m0fnu"
        return bits | scale_byte << 4 | is_e8m0 << 23 | scale_byte << 29
    return bits | (2 if b.dtype == "int8" else 1) << 4  # INT32 accumulators, or FP32


def _descriptor(address: Int32, line_bytes: int, strip_bytes: int) -> Int64:
    """Groups of eight lines follow each other. Bit 46 is the format's version."""
    fixed = strip_bytes // 16 << 16 | 8 * line_bytes // 16 << 32 | 1 << 46
    fixed |= SWIZZLE_CODES[line_bytes] << 61
    signed = fixed - (fixed >> 63 << 64)
    return Int64((address >> 4) & 0x3FFF) | Int64(signed)


def _run(code: str, *inputs: Numeric) -> None:
    inline_ptx(code, read_only_args=list(inputs))
