"""Dtypes by name, and the instructions that the DSL has no convenient name for."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import TypeAlias

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, Uint32, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.arch import inline_ptx
from cutlass.memory import SmemAllocator

DTYPES = {
    "float32": cutlass.Float32,
    "tfloat32": cutlass.TFloat32,
    "int32": cutlass.Int32,
    "int64": cutlass.Int64,
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
    "int8": cutlass.Int8,
    # These are moved as bytes, and converted with integer instructions.
    "uint8": cutlass.Uint8,
    "float8_e8m0fnu": cutlass.Uint8,
    "float4_e2m1fn_x2": cutlass.Uint8,
}
UINTS = {1: cutlass.Uint8, 2: cutlass.Uint16}  # by size in bytes
PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2"}
FP8_PAIRS = {"float8_e4m3fn": "e4m3x2", "float8_e5m2": "e5m2x2"}

# These may be known at compile time or only at run time.
Int: TypeAlias = Int32 | int
Bool: TypeAlias = Boolean | bool


def div_mod(x: Int, y: Int) -> tuple[Int32, Int32]:
    """The quotient and remainder of non-negative numbers. Unsigned division is cheaper."""
    quotient = Int32(Uint32(x) // Uint32(y))
    return quotient, x - quotient * y


def ceil_div(x: Int, y: Int) -> Int32:
    return div_mod(x + (y - 1), y)[0]


def compute(code: str, result: type[Numeric], *inputs: Numeric) -> Numeric:
    """Runs PTX that has no side effects, and computes `{$w0}` from `{$r0}`, `{$r1}` and so on."""
    return compute_many(code, [result], inputs)[0]


def compute_many(
    code: str, results: Sequence[type[Numeric]], inputs: Sequence[Numeric]
) -> list[Numeric]:
    """In DSL 4.8 every `inline_ptx` is volatile, so equal ones would never be merged."""
    for role, first, count in (("w", 0, len(results)), ("r", len(results), len(inputs))):
        for i in range(count):
            code = code.replace(f"{{${role}{i}}}", f"${first + i}")
    inputs = [cutlass.as_numeric(x) for x in inputs]
    registers = ["f" if x is Float32 else "r" for x in (*results, *map(type, inputs))]
    constraints = ",".join("=" * (i < len(results)) + x for i, x in enumerate(registers))
    types = [x.mlir_type for x in results]
    both = llvm.StructType.get_literal(types) if types[1:] else types[0]
    found = llvm.inline_asm(both, [x.ir_value() for x in inputs], code, constraints)
    parts = (
        [llvm.extractvalue(x, found, [i]) for i, x in enumerate(types)] if types[1:] else [found]
    )
    return [dtype(x) for dtype, x in zip(results, parts, strict=True)]


def opaque(x: Int) -> Int32:
    """The same value, which the compiler neither merges with another nor moves out of a loop."""
    return inline_ptx("mov.b32 {$w0}, {$r0};", write_only_types=[Int32], read_only_args=[Int32(x)])


def wait_for_previous_kernel(after: Sequence[Int64] = ()) -> None:
    """Under programmatic dependent launch. It also lets the next kernel start.

    Arithmetic costs nothing before the wait, but ptxas moves it after. So the wait can depend on
    some addresses, through a test that always passes.
    """
    if after:
        inline_ptx("griddepcontrol.wait;", predicate=opaque(Int32(reduce(or_, after) >> 32)) >= 0)
    else:
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def vector(role: str, first: int, count: int) -> str:
    """A list of `count` PTX operands that are written ("w") or read ("r")."""
    return "{" + ", ".join(f"{{${role}{first + i}}}" for i in range(count)) + "}"


# Arithmetic.


def pack(low: Float32, high: Float32, dtype: str) -> Int32:
    """Rounds two floats into one register of 16-bit floats, or into its low half as FP8."""
    if dtype in FP8_PAIRS:
        convert = f"cvt.rn.satfinite.{FP8_PAIRS[dtype]}.f32 pair, {{$r1}}, {{$r0}};"
        code = f"{{ .reg .b16 pair; {convert} cvt.u32.u16 {{$w0}}, pair; }}"
        return compute(code, Int32, low, high)
    return compute(f"cvt.rn.{PAIRS[dtype]}.f32 {{$w0}}, {{$r1}}, {{$r0}};", Int32, low, high)


def unpack(word: Int32, half: int, dtype: str) -> Float32:
    """One of the two 16-bit floats in a register."""
    if dtype == "bfloat16":  # Ampere has no `cvt` for it
        return (word & -(2**16) if half else word << 16).bitcast(Float32)
    code = f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, {{$r0}}; cvt.f32.f16 {{$w0}}, h{half}; }}"
    return compute(code, Float32, word)


def pack_bytes(values: Sequence[Float32], dtype: str) -> Int32:
    """Rounds four floats into one register of FP8 or INT8. Ties go to even, and they saturate."""
    if dtype == "int8":  # the clamp keeps NaN, which then converts to 0
        code = (
            "{ .reg .f32 x; max.NaN.f32 x, {$r0}, 0fC2FE0000; min.NaN.f32 x, x, 0f42FE0000; "
            "cvt.rni.s32.f32 {$w0}, x; }"
        )
        a, b, c, d = (compute(code, Int32, x) for x in values)
        return prmt(prmt(a, b, 0x40), prmt(c, d, 0x40), 0x5410)
    convert = f"cvt.rn.satfinite.{FP8_PAIRS[dtype]}.f32"
    halves = f"{convert} low, {{$r1}}, {{$r0}}; {convert} high, {{$r3}}, {{$r2}};"
    return compute(
        f"{{ .reg .b16 low, high; {halves} mov.b32 {{$w0}}, {{low, high}}; }}", Int32, *values
    )


def div_rn(x: Float32 | float, y: Float32 | float) -> Float32:
    """Division that rounds as IEEE's does. The DSL's operator takes more instructions."""
    return compute("div.rn.f32 {$w0}, {$r0}, {$r1};", Float32, Float32(x), Float32(y))


def max_nan(x: Float32, y: Float32) -> Float32:
    """The larger value, or NaN if either is NaN."""
    return cute.arch.fmax(x, y, nan=True)


def min_nan(x: Float32, y: Float32) -> Float32:
    return cute.arch.fmin(x, y, nan=True)


def ordered_fma(x: Float32, y: Float32, acc: Float32) -> Float32:
    """`x * y + acc`, which the compiler may not delay past a later wgmma."""
    code = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};"
    return inline_ptx(code, write_only_types=[Float32], read_only_args=[x, y, acc])


def packed_fma(x: Sequence[Float32], y: Sequence[Float32], acc: Sequence[Float32]) -> list[Float32]:
    """`x * y + acc` for two values, in one instruction of sm100."""
    pairs = " ".join(f"mov.b64 {name}, {vector('r', 2 * i, 2)};" for i, name in enumerate("xyz"))
    code = (
        f"{{ .reg .b64 x, y, z; {pairs} fma.rn.f32x2 z, x, y, z; mov.b64 {vector('w', 0, 2)}, z; }}"
    )
    return list(inline_ptx(code, write_only_types=[Float32] * 2, read_only_args=[*x, *y, *acc]))


def multiply_pairs(x: Int32, y: Int32, dtype: str) -> Int32:
    return compute(f"{{ .reg .b32 z; {_product(dtype, '{$r1}')} }}", Int32, x, y)


def multiply_by_half(x: Int32, y: Int32, half: int, dtype: str) -> Int32:
    """Both halves of `x` times one half of `y`. Choosing the half costs no instruction."""
    spread = f"mov.b32 {{h0, h1}}, {{$r1}}; mov.b32 y, {{h{half}, h{half}}};"
    code = f"{{ .reg .b16 h0, h1; .reg .b32 y, z; {spread} {_product(dtype, 'y')} }}"
    return compute(code, Int32, x, y)


def _product(dtype: str, factor: str) -> str:
    # Ampere has no BF16 `mul`, and adding -0 changes nothing.
    return f"mov.b32 z, 0x80008000; fma.rn.{PAIRS[dtype]} {{$w0}}, {{$r0}}, {factor}, z;"


def add_pairs(x: Int32, y: Int32, dtype: str) -> Int32:
    ones = 0x3F803F80 if dtype == "bfloat16" else 0x3C003C00  # Ampere has no BF16 `add` either
    return fma_pairs(x, Int32(ones), y, dtype)


def fma_pairs(x: Int32, y: Int32, z: Int32, dtype: str) -> Int32:
    return compute(f"fma.rn.{PAIRS[dtype]} {{$w0}}, {{$r0}}, {{$r1}}, {{$r2}};", Int32, x, y, z)


def mask_and_set(x: Int32, mask: int, bits: int) -> Int32:
    """`x & mask | bits`. The compiler would make two instructions of two constants."""
    return cute.arch.lop3(x, Int32(mask), Int32(bits), 0xEA)


def prmt(x: Int32, y: Int32, selector: Int) -> Int32:
    """With the DSL's own `prmt`, the compiler reorders the loop of the GEMV."""
    return compute("prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};", Int32, x, y, Int32(selector))


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def tanh(x: Float32) -> Float32:
    """Its relative error is at most 2^-11."""
    return cute.math.tanh(x, approx=True)


def all_reduce(
    value: Float32, combine: Callable[[Float32, Float32], Float32], lane_masks: tuple[int, ...]
) -> Float32:
    """A butterfly reduction among the lanes whose indices differ only in these bits."""
    for mask in lane_masks:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, mask))
    return value


# Global memory.


def gmem_tensor(address: Int64, dtype: type[Numeric], count: int) -> cute.Tensor:
    """`count` values at a byte address that is aligned to their total size, or to 16."""
    size = min(count * dtype.width // 8, 16)
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=size)
    return cute.make_tensor(pointer, count)


def load_global(address: Int64, dtype: type[Numeric], index: Int64 | int = 0) -> Numeric:
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem)
    return cute.make_tensor(pointer + index, 1)[0]


def prefetch_to_l2(address: Int64, predicate: Boolean | None = None) -> None:
    inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address], predicate=predicate)


def load_words(
    address: Int64, size: int, predicate: Bool | None = None, hint: str = ""
) -> Sequence[Int32]:
    """Loads from 1 to 16 bytes, or gives zeros where the predicate is false."""
    count, inputs = max(size // 4, 1), [address]
    code = f"ld.global{hint}.{_access_type(size)} {vector('w', 0, count)}, [{{$r0}}];"
    if predicate is not None:
        zeros = " ".join(f"mov.b32 {{$w{i}}}, 0;" for i in range(count))
        code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r1}}, 0; {zeros} @p {code} }}"
        inputs.append(Int32(predicate))
    words = inline_ptx(code, write_only_types=[Int32] * count, read_only_args=inputs)
    return words if count > 1 else [words]


def _access_type(size: int) -> str:
    return f"v{size // 4}.b32" if size > 4 else f"b{8 * size}"


def load_floats(address: Int64, dtype: str, count: int, predicate: Boolean) -> list[Float32]:
    """Loads vectors of 16 bytes as FP32 values, or gives zeros where the predicate is false."""
    size = count * DTYPES[dtype].width // 8
    words = [word for i in range(0, size, 16) for word in load_words(address + i, 16, predicate)]
    return to_floats(words, dtype)


def to_floats(words: Sequence[Int32], dtype: str) -> list[Float32]:
    if dtype == "float32":
        return [word.bitcast(Float32) for word in words]
    return [unpack(word, half, dtype) for word in words for half in range(2)]


def to_words(values: Sequence[Float32], dtype: str) -> list[Int32]:
    """Rounds the values to this dtype, and packs them."""
    if dtype == "float32":
        return [value.bitcast(Int32) for value in values]
    if dtype in PAIRS:
        return [pack(values[i], values[i + 1], dtype) for i in range(0, len(values), 2)]
    return [pack_bytes(values[i : i + 4], dtype) for i in range(0, len(values), 4)]


def store_global(
    address: Int64, words: Sequence[Numeric], predicate: Boolean | None = None, size: int = 0
) -> None:
    """Stores one, two or four 32-bit values, or else the low `size` bytes of one."""
    kind = _access_type(size or 4 * len(words))
    code = f"st.global.{kind} [{{$r0}}], {vector('r', 1, len(words))};"
    inline_ptx(code, read_only_args=[address, *words], predicate=predicate)


# Shared memory.


def allocate_bytes(smem: SmemAllocator, size: int, alignment: int = 16) -> Int32:
    """The shared address of a new buffer."""
    return smem.allocate_array(cutlass.Uint8, max(size, 16), byte_alignment=alignment).toint()


def smem_tensor(address: Int32, dtype: type[Numeric], count: int = 1) -> cute.Tensor:
    """`count` values at a shared byte address that is aligned to their total size."""
    size = count * dtype.width // 8
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=size)
    return cute.make_tensor(pointer, count)


def ldmatrix(address: Int32, transpose: bool) -> tuple[Int32, ...]:
    """Loads four 8x8 matrices of 16-bit values. Each lane gives the address of a row."""
    kind = "x4.trans" if transpose else "x4"
    code = f"ldmatrix.sync.aligned.m8n8.{kind}.shared.b16 {vector('w', 0, 4)}, [{{$r0}}];"
    return tuple(inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[address]))


def stmatrix(address: Int32, registers: Sequence[Int32], transpose: bool) -> None:
    """Stores four 8x8 matrices of 16-bit values. Each lane gives the address of a row."""
    kind = "x4.trans" if transpose else "x4"
    code = f"stmatrix.sync.aligned.m8n8.{kind}.shared.b16 [{{$r0}}], {vector('r', 1, 4)};"
    inline_ptx(code, read_only_args=[address, *registers])


def movmatrix(register: Int32) -> Int32:
    """Transposes an 8x8 matrix of 16-bit values across the warp."""
    code = "movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};"
    return inline_ptx(code, write_only_types=[Int32], read_only_args=[register])


def cp_async(
    smem: Int32, gmem: Int64, size: int, valid_bytes: Int32 | None = None,
    predicate: Boolean | None = None, hint: str = "",
) -> None:  # fmt: skip
    """Starts a copy of 4 or 16 bytes. The bytes past `valid_bytes` become zero."""
    cache = "cg" if size == 16 else "ca"  # only 16-byte copies can bypass L1
    code = f"cp.async.{cache}.shared.global{hint} [{{$r0}}], [{{$r1}}], {size}"
    inputs = [smem, gmem]
    if valid_bytes is not None:
        code, inputs = code + ", {$r2}", [*inputs, valid_bytes]
    inline_ptx(code + ";", read_only_args=inputs, predicate=predicate)


def cp_async_mbarrier_arrive(barrier: cute.Pointer, counts: bool = False) -> None:
    """Keeps the barrier's phase open until this thread's `cp.async` copies have completed.

    With `counts`, their completion is also this thread's arrival.
    """
    code = f"cp.async.mbarrier.arrive{'.noinc' * counts}.shared.b64 [{{$r0}}];"
    inline_ptx(code, read_only_args=[barrier.toint()])


def mapa(address: Int32, rank: Int32) -> Int32:
    """The cluster address of the same shared memory in another CTA."""
    return compute("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", Int32, address, rank)


def st_async(address: Int32, values: Sequence[Numeric], barrier: Int32) -> None:
    """Sends four 32-bit values to a cluster address. Their bytes count on the barrier there."""
    inline_ptx(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        f"[{{$r0}}], {vector('r', 2, 4)}, [{{$r1}}];",
        read_only_args=[address, barrier, *values],
    )
