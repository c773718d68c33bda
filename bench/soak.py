"""100,000 calls over changing M. Host and GPU memory must stay flat."""

import os
import random
from pathlib import Path

import torch

import cutegemm
from cutegemm.tools.cases import example
from cutegemm.tools.tables import markdown_table

CALLS, MOST_ROWS, SIZE = 100_000, 1024, 4096
ALLOWED_MB = 8  # of growth, once every M has been seen


def megabytes() -> tuple[float, float, float]:
    """The process's resident memory, what torch holds on the GPU, and all that is used there."""
    torch.cuda.synchronize()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = torch.cuda.mem_get_info()
    sizes = pages * os.sysconf("SC_PAGE_SIZE"), torch.cuda.memory_reserved(), total - free
    return tuple(size / 1e6 for size in sizes)


def main() -> None:
    os.environ["CUTEGEMM_STRICT"] = "1"
    x, b = example("bf16", MOST_ROWS, SIZE, SIZE, "cuda")
    weights, rows = [b.T, cutegemm.quantize(b.T, "fp8_block")], []
    cases = [(m, weight) for m in range(1, MOST_ROWS + 1) for weight in weights]
    for call in range(1, CALLS + 1):
        m, weight = cases[call - 1] if call <= len(cases) else random.choice(cases)
        cutegemm.linear(x[:m], weight)
        if call % (CALLS // 10) == 0:
            rows.append((call, *megabytes()))
    print(markdown_table(["calls", "host MB", "torch's GPU MB", "all GPU MB"], rows))
    growth = max(last - first for first, last in zip(rows[0][1:], rows[-1][1:], strict=True))
    if growth > ALLOWED_MB:
        raise SystemExit(f"Memory grew by {growth:.0f} MB.")


if __name__ == "__main__":
    main()
