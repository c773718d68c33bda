"""Says what tuning won, shape by shape."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from cutegemm.dispatch.gpu import Gpu
from cutegemm.dispatch.table import Row
from cutegemm.measure import roofline
from cutegemm.measure.tables import table

HEADER = "M", "N", "K", "formats", "verdict", "default µs", "tuned µs", "PyTorch µs"


def report(rows: Sequence[Row], gpu: Gpu) -> str:
    times = [(row.figure("default_us"), row.figure("us")) for row in rows]
    gain = geometric_mean([old / new if old and new else 1 for old, new in times])
    counts = Counter(row.cells.get("verdict") for row in rows)
    return (
        f"{table([*HEADER, 'roofline %', 'config'], [_line(row, gpu) for row in rows])}\n\n"
        f"{counts['improved']} improved, {counts['tie']} tied and {counts['default']} kept the "
        f"default. The geometric mean gain is {100 * (gain - 1):.1f}%."
    )


def _line(row: Row, gpu: Gpu) -> tuple[Any, ...]:
    shape, time = row.key.shape, row.figure("us")
    least = roofline.least_microseconds(shape, gpu)
    return (
        *shape[:3], shape.kind, row.cells.get("verdict"), row.figure("default_us"), time,
        row.figure("torch_us"), 100 * least / time if least and time else None,
        f"{row.kernel} {row.config}",
    )  # fmt: skip
