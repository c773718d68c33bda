"""What Triton can use on each GPU."""

import torch

from cutegemm.core.gpu import Gpu


def capability(gpu: Gpu) -> int:
    """Such as 89, or 0 for a GPU that is not NVIDIA's."""
    return int(gpu.arch.removeprefix("sm")) if gpu.vendor == "nvidia" else 0


def has_fp8(gpu: Gpu) -> bool:
    """Whether it multiplies and converts E4M3 and E5M2. gfx942 has only their fnuz kinds."""
    return capability(gpu) >= 89 or gpu.arch == "gfx950"


def has_scaled_mma(gpu: Gpu) -> bool:
    return capability(gpu) // 10 in (10, 11, 12) or gpu.arch == "gfx950"


def overlaps(gpu: Gpu) -> bool:
    """Whether a kernel can start before the last ends. It must then call `overlap_launches`."""
    return capability(gpu) >= 90


def early(is_wanted: bool) -> dict[str, bool]:
    """The launch option for that, which AMD's compiler does not know."""
    return {"launch_pdl": True} if is_wanted else {}


def fp32_precision(gpu: Gpu) -> str:
    """How `tl.dot` is to multiply FP32, following torch's setting."""
    has_tf32 = capability(gpu) >= 80 or gpu.arch == "gfx942"
    return "tf32" if has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
