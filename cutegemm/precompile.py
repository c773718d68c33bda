"""Fill the kernel cache ahead of time. This needs no GPU."""

import argparse
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from tqdm import tqdm

from cutegemm import settings
from cutegemm.dispatch import choice, record
from cutegemm.dispatch.gpu import NAMED, Gpu, find_gpu
from cutegemm.jit import cache
from cutegemm.jit.build import Build, KernelUnavailableError, torch_cuda
from cutegemm.measure.cases import example, parse_formats
from cutegemm.ops.explain import explain


def builds_for_format(formats: str, gpu: Gpu) -> list[Build]:
    """Every kernel that `mm(a, weight.T)` can choose, at any M, N and K."""
    problem = explain(*example(formats, 1024, 1024, 1024, "meta"), gpu=gpu).problem
    return [build for plan in choice.plans(problem, gpu) for build in plan.builds()]


def builds_for_entry(entry: record.Entry, gpu: Gpu) -> list[Build]:
    """What a recorded call would ask for on this GPU."""
    plans = choice.plans(entry.problem, gpu, entry.kernel)
    plans = [plan for plan in plans if entry.config in (None, str(plan.config))]
    return plans[0].builds() if plans else []


def build_all(builds: Iterable[Build], cuda: int, jobs: int) -> tuple[int, int]:
    """Build what the cache lacks. Returns how many were built, and how many were there."""
    root, wanted = settings.cache_dir(), dict.fromkeys(builds)
    missing = [build for build in wanted if not cache.is_sound(root / build.path(cuda))]
    # A forked process would inherit the compiler's threads in a broken state.
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        futures = [pool.submit(cache.ensure, build, cuda, root) for build in missing]
        try:
            for future in tqdm(as_completed(futures), "building", len(futures), disable=None):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return len(missing), len(wanted) - len(missing)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m cutegemm.precompile", description=__doc__)
    add = parser.add_argument
    add("--gpu", required=True, help=f"one of {', '.join(NAMED)}")
    add(
        "--formats",
        help="such as bf16,fp8_block,bf16:nvfp4 (default: bf16, unless --from is given)",
    )
    add("--from", dest="record", type=Path, help="a file that CUTEGEMM_RECORD wrote")
    add(
        "--cuda",
        type=int,
        choices=(12, 13),
        default=torch_cuda(),
        help="torch's CUDA version there",
    )
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="parallel builds")
    options = parser.parse_args(arguments)
    try:
        gpu = find_gpu(options.gpu)
        formats = options.formats or (None if options.record else "bf16")
        names = parse_formats(formats) if formats else []
        builds = [build for name in names for build in builds_for_format(name, gpu)]
        for entry in record.read(options.record) if options.record else []:
            builds += builds_for_entry(entry, gpu)
        built, kept = build_all(builds, options.cuda, options.jobs)
    except (ValueError, OSError, KernelUnavailableError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"{built} kernels built and {kept} already there, in {settings.cache_dir()}")
    if not builds:
        print(f"These calls run in Triton on {gpu.name}, which compiles on first use.")


if __name__ == "__main__":
    main()
