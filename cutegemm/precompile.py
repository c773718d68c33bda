"""Fill the kernel cache ahead of time. This needs no GPU."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from cutegemm.core import settings
from cutegemm.core.build import Build, KernelUnavailableError, torch_cuda
from cutegemm.core.gpu import NAMED, Gpu, find_gpu
from cutegemm.dispatch import choice, record, tuned
from cutegemm.jit.pool import build_all, usual_jobs
from cutegemm.tools import precompile
from cutegemm.tools.cases import parse_formats, problem_of
from cutegemm.tools.shapes import gather
from cutegemm.tools.tune.candidates import job_for


def wanted(options: argparse.Namespace, gpu: Gpu) -> Iterator[Build]:
    ops = precompile.parse_ops(options.ops) + ["attention", "decode"] * options.attention
    formats = parse_formats(options.formats or "bf16")
    for op in ops:
        yield from precompile.builds_of(precompile.op_plans(op, formats, gpu))
    if not options.shapes and (options.formats or not (options.record or ops)):
        for name in formats:
            plans = precompile.gemm_plans(name, gpu) + precompile.quantizer_plans(name, gpu)
            yield from precompile.builds_of(plans)
    if options.record:
        yield from precompile.builds_for_record(record.read(options.record), gpu)
    shapes = gather.from_file(options.shapes, options.formats) if options.shapes else []
    for name in dict.fromkeys(shape.formats for shape in shapes):
        yield from precompile.builds_of(precompile.quantizer_plans(name, gpu))
    for shape in shapes:
        if options.tuning:
            yield from job_for(shape, gpu, tuned.tables(gpu)).builds()
        else:
            yield from choice.choose(problem_of(shape), gpu).builds()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m cutegemm.precompile", description=__doc__)
    add = parser.add_argument
    add("--gpu", required=True, help=f"one of {', '.join(NAMED)}")
    add("--formats", help="such as bf16,fp8_block,bf16:nvfp4 (default: bf16, if none else)")
    add("--shapes", type=Path, metavar="FILE", help="only what these shapes will run")
    add("--tuning", action="store_true", help="with --shapes: all that `tune` will try for them")
    add("--from", dest="record", type=Path, help="a file that CUTEGEMM_RECORD wrote")
    add("--ops", help=f"the kernels of other ops: all, or any of {','.join(precompile.OPS)}")
    add("--attention", action="store_true", help="the same as --ops attention,decode")
    add("--cuda", type=int, choices=(12, 13), default=torch_cuda(), help="torch's version there")
    add("--jobs", type=int, default=usual_jobs(), help="parallel builds")
    options = parser.parse_args(arguments)
    if options.tuning and not options.shapes:
        parser.error("--tuning needs --shapes")
    try:
        gpu = find_gpu(options.gpu)
        built, kept = build_all(wanted(options, gpu), options.cuda, options.jobs)
    except (ValueError, OSError, KernelUnavailableError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"{built} kernels built and {kept} already there, in {settings.cache_dir()}")
    if not built + kept:
        print(f"These calls run in Triton on {gpu.name}, which compiles on first use.")


if __name__ == "__main__":
    main()
