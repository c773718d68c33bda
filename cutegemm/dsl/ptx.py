"""Dtypes by name, and the instructions that the DSL has no handy name for."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.arch import inline_ptx

DTYPES = {
    "float32": cutlass.Float32,
    "int32": cutlass.Int32,
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int8": cutlass.Int8,
    # These two are moved as bytes and decoded by hand.
    "float8_e8m0fnu": cutlass.Uint8,
    "float4_e2m1fn_x2": cutlass.Uint8,
}
PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2"}


def compute(code: str, result: Any, *inputs: Any) -> Any:
    """Run PTX that only computes `{$w0}` from `{$r0}`, `{$r1}` and so on."""
    return inline_ptx(
        code, write_only_types=[result], read_only_args=list(inputs), has_side_effects=False
    )


def load_global(address: Int64, dtype: Any, index: Int64 | int = 0) -> Any:
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem)
    return cute.make_tensor(pointer + index, 1)[0]


def pack(low: Float32, high: Float32, dtype: str) -> Int32:
    """Round two floats into one register of 16-bit floats."""
    return compute(f"cvt.rn.{PAIRS[dtype]}.f32 {{$w0}}, {{$r1}}, {{$r0}};", Int32, low, high)


def add_product(total: Float32, x: Float32, y: Float32) -> Float32:
    """`total + x * y`, which the compiler may not put off past a later wgmma."""
    code = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};"
    return inline_ptx(code, write_only_types=[Float32], read_only_args=[x, y, total])


def multiply_pairs(x: Int32, y: Int32, dtype: str) -> Int32:
    return compute(f"mul.rn.{PAIRS[dtype]} {{$w0}}, {{$r0}}, {{$r1}};", Int32, x, y)


def multiply_by_half(x: Int32, y: Int32, half: int, dtype: str) -> Int32:
    """Both halves of `x` times one half of `y`. The choice costs no instruction."""
    spread = f"mov.b32 {{h0, h1}}, {{$r1}}; mov.b32 y, {{h{half}, h{half}}};"
    product = f"mul.rn.{PAIRS[dtype]} {{$w0}}, {{$r0}}, y;"
    return compute(f"{{ .reg .b16 h0, h1; .reg .b32 y; {spread} {product} }}", Int32, x, y)


def permute_bytes(x: Int32, y: Int32, selector: int) -> Int32:
    return compute(f"prmt.b32 {{$w0}}, {{$r0}}, {{$r1}}, {selector};", Int32, x, y)


def store_matrices(address: Int32, registers: Sequence[Int32], transpose: bool) -> None:
    """Store four 8x8 matrices of 16-bit values. Each lane gives the address of a row."""
    kind = "x4.trans" if transpose else "x4"
    inline_ptx(
        f"stmatrix.sync.aligned.m8n8.{kind}.shared.b16 "
        "[{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};",
        read_only_args=[address, *registers],
    )


def copy_word_async(shared: Int32, source: Int64, valid_bytes: Int32 | None = None) -> None:
    """Start a 4-byte copy to shared memory. Bytes past `valid_bytes` become zero."""
    code, inputs = "cp.async.ca.shared.global [{$r0}], [{$r1}], 4", [shared, source]
    if valid_bytes is not None:
        code, inputs = code + ", {$r2}", [*inputs, valid_bytes]
    inline_ptx(code + ";", read_only_args=inputs)


def hold_until_copied(barrier: cute.Pointer) -> None:
    """Keep the barrier's phase open until this thread's `cp.async` copies have landed."""
    inline_ptx("cp.async.mbarrier.arrive.shared.b64 [{$r0}];", read_only_args=[barrier.toint()])


def peer_address(address: Int32, rank: Int32) -> Int32:
    """Where a shared-memory address lies in another CTA of the cluster."""
    return compute("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", Int32, address, rank)


def store_to_peer(address: Int32, quad: Sequence[Any], barrier: Int32) -> None:
    """Send four 32-bit values to a `peer_address`. Their bytes count on its barrier."""
    inline_ptx(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[{$r0}], {{$r2}, {$r3}, {$r4}, {$r5}}, [{$r1}];",
        read_only_args=[address, barrier, *quad],
    )


def shared_values(address: Int32, dtype: Any, count: int = 1) -> cute.Tensor:
    """`count` values at a shared-memory byte address that is aligned to their size."""
    size = count * dtype.width // 8
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=size)
    return cute.make_tensor(pointer, count)


def swizzle(offset: Int32, row_bytes: int) -> Int32:
    """Where TMA's swizzle puts a byte of a tile whose rows are 32, 64 or 128 bytes."""
    return offset ^ ((offset >> 3) & (row_bytes - 16))
