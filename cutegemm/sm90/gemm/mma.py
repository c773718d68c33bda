"""Which wgmma the Hopper GEMM uses, and its A operand where that is a dequantised weight."""

from collections.abc import Sequence

from cutlass import Float32, Int32, TFloat32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import acc_dtype
from cutegemm.common.host.spec import OperandSpec
from cutegemm.sm90.gemm.config import Sm90GemmSpec


class Tf32MmaOp(warpgroup.MmaF16BF16Op):
    """The DSL's compiler has this wgmma, but its Python classes lack it."""

    def __init__(self, mma_n: int) -> None:
        dtypes, source = (TFloat32, TFloat32, Float32), warpgroup.OperandSource.SMEM
        majors = OperandMajorMode.K, OperandMajorMode.K
        warpgroup.mma.MmaOp.__init__(self, *dtypes, (64, mma_n, 8), source, *majors)


def tiled_mma(spec: Sm90GemmSpec, mma_n: int) -> cute.TiledMma:
    (a, b), source = spec.operands, warpgroup.OperandSource.SMEM
    if spec.dequantizes:  # registers hold the dequantised weight, and are always K-major
        a, source = OperandSpec(spec.mma_a_dtype), warpgroup.OperandSource.RMEM
    if b.dtype == "float32":
        return cute.make_tiled_mma(Tf32MmaOp(mma_n))
    dtypes = ptx.DTYPES[a.dtype], ptx.DTYPES[b.dtype]
    majors = [OperandMajorMode.K if x.k_major else OperandMajorMode.MN for x in (a, b)]
    return make_trivial_tiled_mma(*dtypes, *majors, acc_dtype(spec), (1, 1, 1), (64, mma_n), source)


def in_registers(spec: Sm90GemmSpec, mma: cute.TiledMma, words: Sequence[Int32]) -> cute.Tensor:
    """The A operand that these words of a dequantised weight make."""
    shape = mma.partition_shape_A((64, 256 // spec.mma_b.bits))
    a = cute.make_rmem_tensor(shape, ptx.DTYPES[spec.mma_a_dtype])
    registers = cute.recast_tensor(a, Int32)
    for i, word in enumerate(words):
        registers[i] = word
    return a[None, 0, 0]
