"""One or more sweeps as Markdown."""

from collections.abc import Iterator, Sequence

from cutegemm.tools.sweep.results import Row, Sweep
from cutegemm.tools.tables import markdown_table

FIGURES = "kernel", "µs", "TFLOPS", "PyTorch", "its TFLOPS", "ratio", "roofline TFLOPS"


def report(sweeps: list[Sweep]) -> str:
    parts = (*_best(sweeps), *_products(sweeps), *_ops(sweeps))
    return "\n\n".join(
        ("A ratio is the peer's time over ours: above 1, cutegemm is faster.", *parts)
    )


def _best(sweeps: list[Sweep]) -> Iterator[str]:
    squares = [row for sweep in sweeps for row in sweep.rows if row.size]
    formats, sizes = list(dict.fromkeys(r.format for r in squares)), [r.m for r in squares]

    def best(sweep: Sweep, format: str) -> float | None:
        return max((r.tflops for r in sweep.rows if r.size and r.format == format), default=None)

    if squares:
        lines = [(s.device, s.memcpy_gb_per_s, *(best(s, x) for x in formats)) for s in sweeps]
        yield f"## Best TFLOPS over square sizes {min(sizes)} to {max(sizes)}"
        yield markdown_table(["device", "memcpy GB/s", *formats], lines)


def _products(sweeps: list[Sweep]) -> Iterator[str]:
    """Squares that were timed only for the best figure have no peer, and get no line."""
    rows = [row for sweep in sweeps for row in sweep.rows]
    compared = {row.size for row in rows if row.peer} or {row.size for row in rows}
    for title, sizes, chosen in (
        ("By size", ["size"], [row for row in rows if row.size and row.size in compared]),
        ("By shape", ["M", "N", "K"], [row for row in rows if not row.size]),
    ):
        if chosen:
            yield f"## {title}"
            yield _by_device(sweeps, ["format", *sizes, *FIGURES], list(map(_line, chosen)))


def _line(r: Row) -> tuple[object, ...]:
    sizes = [r.size] if r.size else [r.m, r.n, r.k]
    figures = r.microseconds, r.tflops, r.peer, r.peer_tflops, r.ratio, r.roofline_tflops
    return r.device, r.format, *sizes, r.kernel, *figures


def _ops(sweeps: list[Sweep]) -> Iterator[str]:
    for op in dict.fromkeys(op for sweep in sweeps for op in sweep.ops):
        found = [(sweep.device, timing) for sweep in sweeps for timing in sweep.ops.get(op, [])]
        peers = list(dict.fromkeys(peer for _, timing in found for peer in timing.ratios))
        lines = [(device, t.case, t.microseconds, *map(t.ratios.get, peers)) for device, t in found]
        yield f"## {op}"
        yield _by_device(sweeps, ["case", "µs", *(f"ratio to {peer}" for peer in peers)], lines)


def _by_device(sweeps: list[Sweep], header: list[str], lines: Sequence[tuple[object, ...]]) -> str:
    """Each line starts with its device, which is shown where there are several."""
    first = int(len(sweeps) == 1)
    return markdown_table(["device", *header][first:], [line[first:] for line in lines])
