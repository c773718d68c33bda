"""Dtypes by name, and the instructions that the DSL has no handy name for."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.arch import inline_ptx
from cutlass.memory import SmemAllocator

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


def vector(role: str, first: int, count: int) -> str:
    """A list of `count` operands that are written ("w") or read ("r")."""
    return "{" + ", ".join(f"{{${role}{first + i}}}" for i in range(count)) + "}"


def global_values(address: Int64, dtype: Any, count: int) -> cute.Tensor:
    """`count` values at a byte address that is aligned to their size, or to 16."""
    size = min(count * dtype.width // 8, 16)
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=size)
    return cute.make_tensor(pointer, count)


def load_global(address: Int64, dtype: Any, index: Int64 | int = 0) -> Any:
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem)
    return cute.make_tensor(pointer + index, 1)[0]


def load_words(address: Int64, hint: str, wanted: Any = None) -> Any:
    """16 bytes, or zeros where they are not wanted."""
    code, inputs = f"ld.global{hint}.v4.b32 {vector('w', 0, 4)}, [{{$r0}}];", [address]
    if wanted is not None:
        zeros = " ".join(f"mov.b32 {{$w{i}}}, 0;" for i in range(4))
        code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r1}}, 0; {zeros} @p {code} }}"
        inputs.append(Int32(wanted))
    return inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=inputs)


def pack(low: Float32, high: Float32, dtype: str) -> Int32:
    """Round two floats into one register of 16-bit floats."""
    return compute(f"cvt.rn.{PAIRS[dtype]}.f32 {{$w0}}, {{$r1}}, {{$r0}};", Int32, low, high)


def add_product(total: Float32, x: Float32, y: Float32) -> Float32:
    """`total + x * y`, which the compiler may not put off past a later wgmma."""
    code = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};"
    return inline_ptx(code, write_only_types=[Float32], read_only_args=[x, y, total])


def multiply_pairs(x: Int32, y: Int32, dtype: str) -> Int32:
    return compute(f"{{ .reg .b32 z; {_product(dtype, '{$r1}')} }}", Int32, x, y)


def multiply_by_half(x: Int32, y: Int32, half: int, dtype: str) -> Int32:
    """Both halves of `x` times one half of `y`. The choice costs no instruction."""
    spread = f"mov.b32 {{h0, h1}}, {{$r1}}; mov.b32 y, {{h{half}, h{half}}};"
    code = f"{{ .reg .b16 h0, h1; .reg .b32 y, z; {spread} {_product(dtype, 'y')} }}"
    return compute(code, Int32, x, y)


def _product(dtype: str, factor: str) -> str:
    # Ampere has no BF16 `mul`, and adding -0 changes nothing.
    return f"mov.b32 z, 0x80008000; fma.rn.{PAIRS[dtype]} {{$w0}}, {{$r0}}, {factor}, z;"


def permute_bytes(x: Int32, y: Int32, selector: int) -> Int32:
    return compute(f"prmt.b32 {{$w0}}, {{$r0}}, {{$r1}}, {selector};", Int32, x, y)


def load_matrices(address: Int32, transpose: bool) -> tuple[Int32, ...]:
    """Load four 8x8 matrices of 16-bit values. Each lane gives the address of a row."""
    kind = "x4.trans" if transpose else "x4"
    code = f"ldmatrix.sync.aligned.m8n8.{kind}.shared.b16 {vector('w', 0, 4)}, [{{$r0}}];"
    return tuple(inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[address]))


def transpose_matrix(register: Int32) -> Int32:
    code = "movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};"
    return inline_ptx(code, write_only_types=[Int32], read_only_args=[register])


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
    _copy_async("ca", 4, [shared, source, valid_bytes], None)


def copy_line_async(
    shared: Int32, source: Int64, valid_bytes: Int32 | None = None, wanted: Any = None
) -> None:
    """The same for 16 bytes, which need not pass through L1."""
    _copy_async("cg", 16, [shared, source, valid_bytes], wanted)


def _copy_async(cache: str, size: int, inputs: list[Any], wanted: Any) -> None:
    inputs = [x for x in inputs if x is not None]
    code = f"cp.async.{cache}.shared.global [{{$r0}}], [{{$r1}}], {size}"
    inline_ptx(code + ", {$r2}" * (len(inputs) > 2) + ";", read_only_args=inputs, predicate=wanted)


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


def allocate_bytes(smem: SmemAllocator, size: int, alignment: int = 16) -> Int32:
    """The shared address of a new buffer."""
    return smem.allocate_array(cutlass.Uint8, max(size, 16), byte_alignment=alignment).toint()


def shared_values(address: Int32, dtype: Any, count: int = 1) -> cute.Tensor:
    """`count` values at a shared-memory byte address that is aligned to their size."""
    size = count * dtype.width // 8
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=size)
    return cute.make_tensor(pointer, count)


def swizzle(offset: Int32, row_bytes: int) -> Int32:
    """Where TMA's swizzle puts a byte of a tile whose rows are 32, 64 or 128 bytes."""
    return offset ^ ((offset >> 3) & (row_bytes - 16))
