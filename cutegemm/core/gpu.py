"""What dispatch knows about a GPU: probed from a device, or looked up by name."""

import re
from dataclasses import dataclass, replace
from functools import cache

import torch

from cutegemm.core.clusters import AMPLE_SMS, MAX_CLUSTER, largest_cluster


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: str  # "nvidia", "amd" or "cpu"
    arch: str  # such as "sm90" or "gfx942"
    sms: int
    shared_kib: int  # for one block
    # The maker's figures, or None for a model that is not listed here.
    bandwidth: float | None = None  # GB/s
    tflops: tuple[float | None, ...] = (None, None, None, None)  # dense BF16, FP8, INT8, FP4
    compiled_for: str | None = None  # another GPU's target, to run this one's kernels there
    max_cluster: int = MAX_CLUSTER  # as the driver gives it, on a small GPU or a MIG slice

    def fits_cluster(self, ctas: int) -> bool:
        return ctas <= min(self.max_cluster, self.sms)

    @property
    def capability(self) -> int:
        """The compute capability, such as 89, or 0 for a GPU that is not NVIDIA's."""
        return int(self.arch.removeprefix("sm")) if self.vendor == "nvidia" else 0

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies and converts E4M3 and E5M2. gfx942 has only their fnuz kinds."""
        return self.capability >= 89 or self.arch == "gfx950"

    @property
    def has_scaled_mma(self) -> bool:
        return self.capability // 10 in (10, 11, 12) or self.arch == "gfx950"

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch, which overlaps consecutive kernels."""
        return self.capability >= 90

    @property
    def target(self) -> str:
        """What CuTe kernels are compiled for. An `a` target loads on that capability alone."""
        return self.compiled_for or f"sm_{self.capability}" + "a" * (self.capability >= 90)

    @property
    def is_tested(self) -> bool:
        """Whether the project has run its kernels on this model."""
        return "H100" in self.name

    def peak(self, dtype: str) -> float | None:
        """Dense tensor-core TFLOPS for operands of this dtype, with 32-bit accumulators."""
        kinds = ("float16", "float8", "int8", "float4")
        return next((n for kind, n in zip(kinds, self.tflops, strict=True) if kind in dtype), None)


CPU = Gpu("CPU", "cpu", "cpu", 1, 0)

# The rates are those of the MMAs that we issue. On the RTX 5090, plain FP8 MMA has half the rate of
# the block-scaled kind. The B300 is faster in FP4 only with an MMA that takes 96 values of K.
NAMED = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", "nvidia", "sm80", 108, 163, 2039, (312, None, 624, None)),
        Gpu("A10", "nvidia", "sm86", 72, 99, 600, (125, None, 250, None)),
        Gpu("L4", "nvidia", "sm89", 58, 99, 300, (121, 242, 242, None)),
        Gpu("RTX4090", "nvidia", "sm89", 128, 99, 1008, (165, 330, 661, None)),
        Gpu("H100", "nvidia", "sm90", 132, 227, 3350, (989, 1979, 1979, None)),
        Gpu("H200", "nvidia", "sm90", 132, 227, 4800, (989, 1979, 1979, None)),
        Gpu("B200", "nvidia", "sm100", 148, 227, 7700, (2250, 4500, 4500, 9000)),
        Gpu("B300", "nvidia", "sm103", 148, 227, 7700, (2250, 4500, None, 9000)),
        Gpu("Thor", "nvidia", "sm110", 20, 227, 273, (258, 517, 517, 1035)),
        Gpu("RTX5090", "nvidia", "sm120", 170, 99, 1792, (210, 838, 838, 1676)),
        Gpu("RTXPRO6000", "nvidia", "sm120", 188, 99, 1792, (504, 1008, 1008, 2015)),
        Gpu("GB10", "nvidia", "sm121", 48, 99, 273, (None, None, None, 500)),
        Gpu("MI300X", "amd", "gfx942", 304, 64, 5300, (1307, 2615, 2615, None)),
        Gpu("MI355X", "amd", "gfx950", 256, 160, 8000, (2517, 5033, 5033, 10066)),
    )
}


def find_gpu(name: str | Gpu) -> Gpu:
    if isinstance(name, Gpu):
        return name
    if gpu := {x.upper(): NAMED[x] for x in NAMED}.get(re.sub(r"[\s_-]", "", str(name)).upper()):
        return gpu
    raise ValueError(f"Unknown GPU {name!r}. Use one of: {', '.join(NAMED)}.")


def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cuda":
        return _probe(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "cpu":
        return CPU
    raise ValueError(f"Tensors on {device} are not supported. Move them to a GPU or the CPU.")


@cache
def _probe(index: int) -> Gpu:
    device = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        vendor, arch = "amd", device.gcnArchName.split(":")[0]
        shared = device.shared_memory_per_block
    else:
        vendor, arch = "nvidia", f"sm{device.major}{device.minor}"
        shared = device.shared_memory_per_block_optin  # type: ignore[attr-defined]
    gpu = Gpu(device.name, vendor, arch, device.multi_processor_count, shared // 1024)
    if gpu.capability >= 90 and gpu.sms < AMPLE_SMS:
        gpu = replace(gpu, max_cluster=largest_cluster(index, shared))
    # PCIe and NVL boards share a name with the listed ones, but not their clocks.
    label = re.sub(r"[\s_-]", "", device.name).upper()
    for known in NAMED.values():
        same_chip = (known.arch, known.sms) == (gpu.arch, gpu.sms)
        if same_chip and known.name.upper() in label and not re.search("PCIE|NVL", label):
            return replace(gpu, bandwidth=known.bandwidth, tflops=known.tflops)
    return gpu
