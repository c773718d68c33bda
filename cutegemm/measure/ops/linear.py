"""`linear` with FP8 block weights, quantising included, against BF16 cuBLAS."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from cutegemm.measure import peers, timing
from cutegemm.measure.cases import example, values
from cutegemm.measure.ops.common import Timing, require_close
from cutegemm.ops.linear import linear

SIZE = 7168
# Just past a multiple of 64 rows, tiles fit worst.
ROWS = [1, 4, 16, 32, 64, 96, 128, 136, 192, 200, 256, 264, 288, 320, 328, 384, 392, 448, 512]
ROWS += [520, 576, 640, 648, 768, 776, 896, 1024, 1032, 1280, 1536, 2048, 3072, 4096, 8192]


def block_fp8() -> Iterator[Timing]:
    for m in ROWS:
        x, b = example("bf16:fp8_block", m, SIZE, SIZE, "cuda")
        require_close(linear(x, b.T), values(x) @ values(b), 0.04)  # FP8 activations cost 0.027
        peer = peers.baseline("bf16", x, b)
        assert peer is not None
        calls = [partial(linear, x, b.T) for x, b in timing.input_sets(x, b)]
        ours, theirs = timing.race([calls, peer.calls])
        yield Timing(f"{m}x{SIZE}x{SIZE}", median(ours), {peer.name: timing.ratio(theirs, ours)})
