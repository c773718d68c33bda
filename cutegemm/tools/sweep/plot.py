"""TFLOPS by size and by M, beside PyTorch and the roofline. It needs matplotlib."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from cutegemm.tools.sweep.results import Row, Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LINES: dict[str, tuple[Callable[[Row], float | None], dict[str, str | float]]] = {
    "cutegemm": (lambda row: row.tflops, {"linestyle": "-", "marker": "o", "markersize": 4}),
    "PyTorch": (lambda row: row.peer_tflops, {"linestyle": "--", "marker": "x", "markersize": 5}),
    "roofline": (lambda row: row.roofline_tflops, {"linestyle": ":", "linewidth": 1.2}),
}
COLUMNS = 4  # formats side by side
COLOURS = {"cutegemm": "#1565c0", "PyTorch": "#e65100", "roofline": "#616161"}


def check_path(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib. Run: pip install 'cutegemm[plot]'") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} has no picture's suffix. Use .png, .svg or .pdf.")


def save(sweeps: list[Sweep], path: Path) -> None:
    """A column for each device and format, and a row for the squares and for each (N, K)."""
    from matplotlib.figure import Figure

    panels: dict[tuple[tuple[int, ...], str], list[Row]] = defaultdict(list)
    for row in (row for sweep in sweeps for row in sweep.rows):
        device = f"\n{row.device}" * (len(sweeps) > 1)
        panels[() if row.size else (row.n, row.k), row.format + device].append(row)
    if not panels:
        raise ValueError("There are no products to plot. Add --formats, --sizes or --shapes.")
    width = min(len({name for _, name in panels}), COLUMNS)
    bands = []
    for layer in sorted({layer for layer, _ in panels}):
        keys = [key for key in panels if key[0] == layer]
        bands += [keys[i : i + width] for i in range(0, len(keys), width)]

    figure = Figure((max(4.2 * width, 6), 3.2 * len(bands) + 0.5), layout="constrained")
    for i, band in enumerate(bands):
        for j, (layer, name) in enumerate(band):
            axes = figure.add_subplot(len(bands), width, i * width + j + 1)
            across = "M, at N = {}, K = {}".format(*layer) if layer else "M = N = K"
            axes.set(title=name, xlabel=across, ylabel="TFLOPS" * (j == 0))
            _draw(axes, sorted(panels[layer, name], key=lambda row: row.m), bool(layer))
    figure.suptitle(", ".join(dict.fromkeys(sweep.device for sweep in sweeps)))
    figure.savefig(path, dpi=110)


def _draw(axes: "Axes", rows: list[Row], by_m: bool) -> None:
    from matplotlib.ticker import NullLocator

    peer = next((row.peer for row in reversed(rows) if row.peer), None)
    for name, (figure_of, style) in LINES.items():
        # Where that peer refused a size, another stood in, which the legend would misname.
        shown = [row for row in rows if name != "PyTorch" or row.peer == peer]
        if points := [(row.m, figure_of(row)) for row in shown if figure_of(row)]:
            label = peer if name == "PyTorch" else name
            axes.plot(*zip(*points, strict=True), label=label, color=COLOURS[name])[0].set(**style)
    axes.set_xscale("log", base=2)
    if by_m:  # small M would vanish on a linear scale
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8, loc="lower right", frameon=False)
