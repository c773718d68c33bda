"""Causal attention beside cuDNN, and FlashAttention-4 where it is installed, under CUDA graphs."""

import os
from functools import partial

import cutegemm
from bench.peers import flash_attention_4
from cutegemm.tools.sweep.attention import cudnn
from cutegemm.tools.tables import markdown_table
from cutegemm.tools.timing import contest, random, require_close

# The batch, the length and the head size. There are 32 query heads on 8.
CASES = [(32, 256, 128), (8, 1024, 128), (2, 4096, 128), (2, 16384, 128)]
CASES += [(2, 4096, 64), (2, 4096, 256)]


def main() -> None:
    os.environ["CUTEGEMM_STRICT"] = "1"
    ours, peers, rows = partial(cutegemm.attention, causal=True), {"cuDNN": cudnn}, []
    if flash := flash_attention_4():
        peers["FlashAttention-4"] = flash
    for batch, length, size in CASES:
        inputs = [random(batch, length, heads, size) for heads in (32, 8, 8)]
        for peer in peers.values():
            require_close(ours(*inputs), peer(*inputs), 0.01)
        timing = contest("", ours, peers, inputs)
        rows.append((batch, length, size, timing.microseconds, *timing.ratios.values()))
    print(markdown_table(["B", "S", "D", "µs", *peers], rows))


if __name__ == "__main__":
    main()
