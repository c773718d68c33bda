"""Wall time of small calls in eager mode, where the host decides it, beside PyTorch's own."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import cutegemm
from bench.overhead import wall_times
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.tools import timing
from cutegemm.tools.tables import markdown_table

Call = Callable[[], object]
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
MAX_M = 2048


class Result(NamedTuple):
    work: str
    peer: str
    ours: list[float]  # the time in each round
    theirs: list[float]

    def row(self) -> tuple[str, str, float, float, float]:
        times = median(self.ours), median(self.theirs)
        return self.work, self.peer, *times, timing.ratio(self.theirs, self.ours)


def compare(work: str, peer: str, ours: Call, theirs: Call, count: int = 300) -> Result:
    return Result(work, peer, *wall_times([ours, theirs], count=count))


@torch.no_grad()
def layers() -> Iterator[Result]:
    x = timing.random(1, 512)
    plain = torch.nn.Linear(512, 512, False, x.device, x.dtype)
    for format in ("fp8_block", "fp8_row", "nvfp4", "int4_group"):
        layer = cutegemm.nn.Linear.from_weight(cutegemm.quantize(plain.weight, format))
        timing.require_close(layer(x), plain(x), 0.15)
        work = f"a 512 x 512 layer on one token, {format}"
        yield compare(work, "nn.Linear", partial(layer, x), partial(plain, x))


def attention() -> Iterator[Result]:
    """SDPA is given its own layout, so it pays for no views."""
    q, k, v = (timing.random(1, 128, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    last, lengths = q[:, -1:], torch.tensor([128], dtype=torch.int32, device=q.device)
    for work, queries, ours in (
        ("attention on 128 tokens", q, partial(cutegemm.attention, q, k, v, causal=True)),
        ("decode_attention", last, partial(cutegemm.decode_attention, last, k, v, lengths)),
    ):
        inputs = [x.transpose(1, 2) for x in (queries, k, v)]
        theirs = partial(
            scaled_dot_product_attention, *inputs, is_causal=queries is q, enable_gqa=True
        )
        timing.require_close(ours(), theirs().transpose(1, 2), 0.01)
        yield compare(work, "SDPA", ours, theirs)


def memory_bound() -> Iterator[Result]:
    x = timing.random(1, 512)
    yield compare(
        "quantize to fp8_group",
        "a plain cast",
        partial(cutegemm.quantize, x, "fp8_group"),
        partial(x.to, torch.float8_e4m3fn),
    )
    new, caches = timing.random(2, 1, 1, KV_HEADS, HEAD_DIM), timing.random(2, 1, 64, KV_HEADS, 128)
    pairs, lengths = list(zip(caches, new, strict=True)), torch.tensor([9], device=x.device)
    position, ours = lengths - 1, partial(cutegemm.append_kv, *new, *caches, lengths.int())
    yield compare(
        "append_kv",
        "index_copy_, twice",
        ours,
        lambda: [cache.index_copy_(1, position, part) for cache, part in pairs],
    )


def unseen_m() -> Iterator[Result]:
    """Each call has an M of its own. Other sizes have loaded both sides' kernels by then."""
    x, weight = timing.random(MAX_M, 4096), timing.random(4096, 4096).T
    calls, firsts = (cutegemm.mm, torch.mm), range(24, MAX_M, 32)
    for m, call in product(range(16, MAX_M + 1, 16), calls):
        call(x[:m], weight)

    def time_once(sizes: Iterable[int]) -> list[list[float]]:
        times: list[list[float]] = [[], []]
        for rows in (x[:m] for m in sizes):
            for call, own in zip(calls, times, strict=True):
                torch.cuda.synchronize()
                start = time.perf_counter()
                call(rows, weight)
                torch.cuda.synchronize()
                own.append(1e6 * (time.perf_counter() - start))
        return times

    others = [m for m in range(17, MAX_M) if m % 16 and m not in firsts]
    yield Result("mm at an unseen M", "torch.mm", *time_once(random.Random(0).sample(others, 200)))
    clear_caches()
    yield Result("mm at the first M of its range", "torch.mm", *time_once(firsts))


def lora() -> Iterator[Result]:
    weight, dy = timing.random(512, 512), timing.random(256, 512)
    trained = [timing.random(*x).requires_grad_() for x in ((256, 512), (16, 512), (512, 16))]
    x, a, b = trained

    def ours() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(cutegemm.lora_linear(x, weight, a, b, 2.0), trained, dy)

    def theirs() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(linear(x, weight) + linear(linear(x, a), b) * 2.0, trained, dy)

    for pair in zip(ours(), theirs(), strict=True):
        timing.require_close(*pair, 0.02)
    yield compare("lora_linear, 256 x 512 x 512, with backward", "eager torch", ours, theirs, 50)


CASES = layers, attention, memory_bound, unseen_m, lora


def main() -> None:
    rows = [result.row() for case in CASES for result in case()]
    print(markdown_table(["eager call", "peer", "our µs", "its µs", "speed"], rows))


if __name__ == "__main__":
    main()
