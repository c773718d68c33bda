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
    """Build what the cache lacks. Returns how many it lacked, and how many were there.

    Each build starts as soon as `builds` yields it.
    """
    root, wanted, futures = settings.cache_dir(), set(), []
    cache.check_private(root)
    # A forked process would inherit the compiler's threads in a broken state.
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        # A new process would run the user's script again, which need not have a guard against that.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            for build in builds:
                if build not in wanted and not cache.is_usable(root / build.path(cuda)):
                    futures.append(pool.submit(cache.ensure, build, cuda, root))
                wanted.add(build)
            quiet = None if futures else True
            for future in tqdm(as_completed(futures), "building", len(futures), disable=quiet):
                if not tolerant:
                    future.result()
        finally:
            sys.modules["__main__"] = script
            pool.shutdown(cancel_futures=True)
    return len(futures), len(wanted) - len(futures)
