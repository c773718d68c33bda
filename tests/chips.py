"""Which GPU the tests take this machine for. docs/testing.md describes `--chip`."""

import os
from dataclasses import dataclass, replace

import torch
from emulator import link

from cutegemm.core import gpu, settings
from cutegemm.core.build import torch_cuda
from cutegemm.core.gpu import NAMED, Gpu
from cutegemm.dispatch import choice, launch, record
from cutegemm.dispatch.registry import KERNELS, matching
from cutegemm.jit import cache, compiler
from cutegemm.ops.gemm import arguments
from cutegemm.tools import precompile

REAL = gpu.gpu_of(torch.device("cuda")) if torch.cuda.is_available() else None
INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
FOLDERS = {"sm8": "sm80", "sm9": "sm90", "sm10": "sm100", "sm11": "sm100", "sm12": "sm120"}


@dataclass
class Chip:
    gpu: Gpu
    folder: str  # the back end under test
    emulated: bool = False
    stands_in: bool = False
    builds: bool = False  # a run with no GPU fills the cache for one that has no compiler


STAND_INS = {
    "A100": Chip(replace(NAMED["A100"], compiled_for="sm_90a"), "sm80"),
    "RTX4090": Chip(replace(NAMED["RTX4090"], compiled_for="sm_90a"), "sm80"),
    "sm120": Chip(NAMED["H100"], "sm120"),
    "RTX5090": Chip(NAMED["RTX5090"], "sm120", emulated=True),
    "B200": Chip(NAMED["B200"], "sm100", emulated=True),
}
CHIP = Chip(REAL or NAMED["H100"], FOLDERS.get((REAL or NAMED["H100"]).arch[:-1], "triton"))


def stand_in(name):
    """Make dispatch see another GPU, whose kernels then run on this H100."""
    vars(CHIP).update(vars(STAND_INS[name]), stands_in=True)
    os.environ["CUTEGEMM_SELF_CHECK"] = "0"  # its process would see the real GPU
    gpu._probe = lambda index: CHIP.gpu
    if name == "sm120":  # an H100 would prefer its own kernels
        for other in matching("sm90") + matching("sm80"):
            del KERNELS[other]
        for own in (
            "quantize",
            "quantize_both_ways",
            "append_kv",
            "decode",
            "rms_norm",
            "rotate",
            "grouped_gemv",
        ):  # these refuse other GPUs
            key = f"sm120.{own}"
            KERNELS[key] = replace(KERNELS[key], native_on=(*KERNELS[key].native_on, CHIP.gpu.arch))
    if CHIP.emulated:  # these builds must never be taken for the real ones
        if not settings.cache_dir().name.startswith("emulated-"):  # as it is in xdist's workers
            folder = settings.cache_dir() / f"emulated-{link.version()}"
            os.environ["CUTEGEMM_CACHE_DIR"] = str(folder)
        compiler.compile_library = link.compile_emulated
        if REAL:
            link.scratch()


def build_each_call():
    """With no GPU: build what each call on the CPU would load on the chip."""
    CHIP.builds, append = True, record._append
    arguments.gpu_for = lambda x: launch.gpu_for(x) if x.type == "meta" else CHIP.gpu
    os.environ.setdefault("CUTEGEMM_RECORD", os.devnull)

    def build_too(path, entry):
        append(path, entry)
        for build in precompile.builds_for_entry(entry, CHIP.gpu) if is_plain(path) else []:
            cache.ensure(build, torch_cuda(), settings.cache_dir())

    def is_plain(path):
        """A test that keeps a record of its own also looks at the cache."""
        return str(path) == os.devnull

    record._append = build_too
    for op in ("attention", "decode"):
        for build in precompile.builds_of(precompile.op_plans(op, [], CHIP.gpu)):
            cache.ensure(build, torch_cuda(), settings.cache_dir())


def interpret():
    """Give CPU tensors the Triton kernels of LoRA, attention and grouped products."""
    os.environ["CUTEGEMM_SELF_CHECK"] = "0"
    triton_only = replace(NAMED["A10"], arch="sm75", sms=2)

    def choose(problem, gpu, *rest):
        is_plain = problem.op == "quantize" or (problem.op == "gemm" and not problem.extension)
        return choice.choose(problem, gpu if is_plain else triton_only, *rest)

    launch.choose = choose
