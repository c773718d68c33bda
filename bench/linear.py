"""Time `linear` with FP8 block weights, quantising included, against BF16 cuBLAS."""

import argparse
import os
from functools import partial
from statistics import median

import cutegemm
from cutegemm.measure import peers, timing
from cutegemm.measure.cases import example, values
from cutegemm.measure.tables import table

SIZE = 7168
# Just past a multiple of 64 rows, tiles fit worst.
ROWS = [1, 4, 16, 32, 64, 96, 128, 136, 192, 200, 256, 264, 288, 320, 328, 384, 392, 448, 512]
ROWS += [520, 576, 640, 648, 768, 776, 896, 1024, 1032, 1280, 1536, 2048, 3072, 4096, 8192]


def main(arguments: list[str] | None = None) -> None:
    argparse.ArgumentParser("python -m bench.linear", description=__doc__).parse_args(arguments)
    os.environ["CUTEGEMM_STRICT"] = "1"
    results = []
    for m in ROWS:
        x, b = example("bf16:fp8_block", m, SIZE, SIZE, "cuda")
        expected, peer = values(x) @ values(b), peers.baseline("bf16", x, b)
        error = (cutegemm.linear(x, b.T) - expected).norm() / expected.norm()
        if not error < 0.04:  # FP8 activations cost about 0.027
            raise ArithmeticError(f"the result is wrong: its relative error is {error:.2g}")
        calls = [partial(cutegemm.linear, x, b.T) for x, b in timing.input_sets(x, b)]
        ours, theirs = timing.race([calls, peer.calls])
        results.append((m, median(ours), timing.ratio(theirs, ours)))
    print(table(["M", "µs", "cuBLAS BF16's time over ours"], results))


if __name__ == "__main__":
    main()
