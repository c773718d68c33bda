"""Report the GPU, versions and cache, and check the kernel that each format gets."""

import argparse
import platform
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import torch
from tqdm import tqdm

import cutegemm
from cutegemm.core import settings
from cutegemm.core.build import KernelUnavailableError
from cutegemm.core.gpu import Gpu, gpu_of
from cutegemm.dispatch import binding, self_check
from cutegemm.dispatch.choice import Plan
from cutegemm.dispatch.self_check import Trial, Verdict
from cutegemm.jit import cache, compiler
from cutegemm.jit.runtime import cuda_fault, driver_cuda
from cutegemm.tools import precompile
from cutegemm.tools.cases import parse_formats
from cutegemm.tools.tables import markdown_table

FORMATS = "bf16,fp16,int8_row,fp8_tensor,fp8_row,fp8_block,mxfp8,mxfp4,nvfp4"
FORMATS += ",bf16:fp8_block,bf16:mxfp4,bf16:nvfp4,int4_group"
PACKAGES = "triton", "nvidia-cutlass-dsl", "apache-tvm-ffi"


def surroundings(gpu: Gpu) -> dict[str, str]:
    chip = f"{gpu.name}, {gpu.arch}, {gpu.sms} SMs, {gpu.shared_kib} KiB of shared memory"
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    driver = driver_cuda()
    return {
        "GPU": "none; CPU tensors run the reference" if gpu.vendor == "cpu" else chip,
        "cutegemm": cutegemm.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, {runtime}",
        "NVIDIA driver": f"for CUDA {driver[0]}.{driver[1]}" if driver else "none",
        **({"CuTe kernels cannot run": fault} if (fault := cuda_fault()) else {}),
        "C compiler": " ".join(compiler.c_compiler() or [compiler.NO_C_COMPILER]),
        **{name: _version(name) for name in PACKAGES},
        "cache": f"{settings.cache_dir()}, with {cache_size()}",
    }


def cache_size() -> str:
    files = cache.files(settings.cache_dir())
    kernels = sum(path.suffix == ".so" for path in files)
    return f"{kernels} kernels in {sum(path.stat().st_size for path in files) / 1e6:.1f} MB"


def clear_cache() -> str:
    size = cache_size()
    for path in cache.files(settings.cache_dir()):
        path.unlink(missing_ok=True)
    return f"Removed {size}, and all self-check verdicts, from {settings.cache_dir()}."


def trials(plans: list[Plan]) -> list[Trial]:
    """For each op, the best config of each family of kernels, or else the reference."""
    found: list[Trial] = []
    for op in dict.fromkeys(plan.problem.op for plan in plans):
        options = [binding.trial_of(plan) for plan in plans if plan.problem.op == op]
        families = {trial.family: trial for trial in reversed(options) if trial.family}
        found += [families[name] for name in sorted(families)] or options[:1]
    return found


def examine(trial: Trial, device: torch.device) -> Verdict:
    try:
        trial.kernel.bind(trial.problem, trial.config, trial.gpu)  # builds outside the time limit
    except KernelUnavailableError as error:
        return Verdict("not run", error.reason)
    return self_check.run(trial, device)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m cutegemm.doctor", description=__doc__)
    parser.add_argument("--formats", default=FORMATS, help="default: %(default)s")
    parser.add_argument("--ops", help=f"also check all, or any of {','.join(precompile.OPS)}")
    parser.add_argument("--jobs", type=int, default=4, help="checks to run at once")
    parser.add_argument("--clear-cache", action="store_true", help="empty the cache, and stop")
    options = parser.parse_args(arguments)
    try:
        if options.clear_cache:
            print(clear_cache())
            return
        names, ops = parse_formats(options.formats), precompile.parse_ops(options.ops)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    gpu = gpu_of(device)
    print("\n".join(f"{name}: {text}" for name, text in surroundings(gpu).items()), end="\n\n")

    cases = [(name, trial) for name in names for trial in trials(precompile.gemm_plans(name, gpu))]
    cases += [(op, trial) for op in ops for trial in trials(precompile.op_plans(op, names, gpu))]
    with ThreadPoolExecutor(options.jobs) as pool:
        running = pool.map(lambda case: examine(case[1], device), cases)
        verdicts = list(tqdm(running, "checking", len(cases), disable=None, leave=False))
    rows = [
        (name, trial.kernel.name, str(trial.config or "-"), str(verdict))
        for (name, trial), verdict in zip(cases, verdicts, strict=True)
    ]
    print(markdown_table(["formats or op", "kernel", "config", "self-check"], rows))
    if bad := sum(verdict.outcome != "passed" for verdict in verdicts):
        parser.exit(1, f"\n{bad} of {len(rows)} checks did not pass. Please report this output.\n")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":
    main()
