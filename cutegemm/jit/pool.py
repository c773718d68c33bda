"""Builds many kernels at once."""

import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from types import ModuleType

from tqdm import tqdm

from cutegemm.core import settings
from cutegemm.core.build import Build
from cutegemm.jit import cache


def usual_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), 16)


def build_all(
    builds: Iterable[Build], cuda: int, jobs: int, tolerant: bool = False
) -> tuple[int, int]:
    """Build what the cache lacks. Returns how many it lacked, and how many were there."""
    root, wanted = settings.cache_dir(), dict.fromkeys(builds)
    cache.check_private(root)
    missing = [build for build in wanted if not cache.is_usable(root / build.path(cuda))]
    # A forked process would inherit the compiler's threads in a broken state.
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        # A new process would run the user's script again, which need not have a guard against that.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            futures = [pool.submit(cache.ensure, build, cuda, root) for build in missing]
        finally:
            sys.modules["__main__"] = script
        try:
            for future in tqdm(as_completed(futures), "building", len(futures), disable=None):
                if not tolerant:
                    future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return len(missing), len(wanted) - len(missing)
