"""Every plan that dispatch can choose for a pair of formats, whatever the shape."""

from cutegemm.core.gpu import Gpu
from cutegemm.dispatch import choice, tuned
from cutegemm.dispatch.choice import Plan
from cutegemm.dispatch.shape import Shape
from cutegemm.ops.arguments import check
from cutegemm.tools.cases import example

# Some kernels take only a few rows. Others differ where a row of scales ends inside a word.
SHAPES = [(m, n, k) for m, n in ((4096, 4096), (1, 128)) for k in (4096, 4096 + 32)]


def plans(formats: str, gpu: Gpu) -> list[Plan]:
    """For `mm(a, weight.T)`. The best for a large square comes first."""
    found = []
    for shape in SHAPES:
        problem = check(*example(formats, *shape, "meta")).problem
        found += choice.plans(problem, gpu)
        for name in _in_tables(Shape.of(problem).kind, gpu):
            found += choice.plans(problem, gpu, name)
    return found


def _in_tables(kind: str, gpu: Gpu) -> list[str]:
    """A table may name a kernel that was written for another GPU."""
    named: set[str] = set()
    for path in tuned.tables(gpu):
        for layer, rows in tuned.rows_by_layer(path, gpu).items():
            named |= {row.kernel for row in rows if layer.kind == kind}
    return [name for name in choice.KERNELS if name in named]
