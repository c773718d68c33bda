"""Every kernel of every op. Among kernels with no estimate, the earlier one is chosen."""

from cutegemm.common.host import memory_bound
from cutegemm.common.host.decode import CuteDecode
from cutegemm.common.host.norm import CuteRmsNorm
from cutegemm.common.host.rotary import CuteRotate
from cutegemm.core.kernel import Kernel, Problem
from cutegemm.reference import host as reference
from cutegemm.sm80 import host as sm80
from cutegemm.sm90.attention.host import Sm90Attention
from cutegemm.sm90.gemm import host as sm90
from cutegemm.sm100 import host as sm100
from cutegemm.sm120 import host as sm120
from cutegemm.triton_fallback.attention import decode as triton_decode
from cutegemm.triton_fallback.attention import host as triton_attention
from cutegemm.triton_fallback.attention.inputs import prepare_inputs
from cutegemm.triton_fallback.gemm import host as triton_gemm
from cutegemm.triton_fallback.lora import host as triton_lora
from cutegemm.triton_fallback.moe import host as triton_moe
from cutegemm.triton_fallback.norm import host as triton_norm
from cutegemm.triton_fallback.quantize import host as triton_quantize
from cutegemm.triton_fallback.sequence import host as triton_sequence

_ALL: list[Kernel] = [
    *sm80.KERNELS,
    *sm90.KERNELS,
    # Back ends do not import each other, so this one is given its Triton helper here.
    Sm90Attention(prepare_inputs),
    *sm100.KERNELS,
    *sm120.KERNELS,
    *(
        kernel
        for gemm, *_ in (sm80.KERNELS, sm90.KERNELS, sm100.KERNELS, sm120.KERNELS)
        for kernel in (
            *memory_bound.kernels(gemm.back_end, gemm.native_on),
            CuteDecode(f"{gemm.back_end}.decode", gemm.native_on),
            CuteRmsNorm(f"{gemm.back_end}.rms_norm", gemm.native_on),
            CuteRotate(f"{gemm.back_end}.rotate", gemm.native_on),
        )
    ),
    *triton_gemm.KERNELS,
    *triton_quantize.KERNELS,
    *triton_norm.KERNELS,
    *triton_lora.KERNELS,
    *triton_moe.KERNELS,
    *triton_attention.KERNELS,
    *triton_decode.KERNELS,
    *triton_sequence.KERNELS,
    *reference.KERNELS,
]
KERNELS = {kernel.name: kernel for kernel in _ALL}
PROBLEM_TYPES: dict[str, type[Problem]] = {x.problem_type.op: x.problem_type for x in _ALL}


def matching(forced: str | None, op: str | None = None) -> list[str]:
    """The kernels that `kernel=` names: all, one back end's, or one. `op` keeps only that op's."""
    forced = "triton_fallback" if forced == "triton" else forced
    names = list(KERNELS)
    if forced is not None:
        names = [x for x in names if forced in (x, KERNELS[x].back_end)]
    if not names:
        known = ", ".join(matching(None, op))
        raise ValueError(
            f"Unknown kernel {forced!r}. Use one of {known}, or the part before a dot."
        )
    return names if op is None else [x for x in names if KERNELS[x].problem_type.op == op]
