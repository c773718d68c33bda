"""How long the tuner takes for a shape, once its candidates are compiled."""

from time import perf_counter

import torch

from cutegemm.core.gpu import Gpu, gpu_of
from cutegemm.jit.pool import usual_jobs
from cutegemm.tools.cases import Request
from cutegemm.tools.tables import markdown_table
from cutegemm.tools.tune.candidates import Job, compile_all, job_for
from cutegemm.tools.tune.worker import Worker

# From the most sets of inputs, through the largest weights, to calls of about 1 ms.
SIZES = [(8, 256, 256), (16, 4096, 4096), (1024, 896, 7168), (256, 7168, 35840)]
SIZES += [(1, 129280, 7168), (32768, 32768, 256), (4096, 8192, 10240), (8192, 8192, 8192)]


def jobs_for(gpu: Gpu) -> list[Job]:
    shapes = [shape for size in SIZES for shape in Request(*size).shapes(["bf16", "fp8_block"])]
    return [job_for(shape, gpu, []) for shape in shapes]


def main() -> None:
    jobs, worker, rows = jobs_for(gpu_of(torch.device("cuda"))), Worker("cuda", 3, 30), []
    compile_all(jobs, usual_jobs())
    for job in [jobs[0], *jobs]:  # the first line includes starting the worker
        start = perf_counter()
        row = worker.tune(job, print)
        rows.append((str(job.shape), len(job.candidates), row.figure("us"), perf_counter() - start))
    worker.stop()
    print(markdown_table(["shape", "candidates", "µs a call", "s to tune"], rows))


if __name__ == "__main__":
    main()
