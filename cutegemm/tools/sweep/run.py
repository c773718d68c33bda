"""Checks and times one product."""

from cutegemm.dispatch.shape import Shape
from cutegemm.ops.explain import explain
from cutegemm.tools import roofline
from cutegemm.tools.cases import mm_options, operand_a, operand_b
from cutegemm.tools.compare import baseline, compare, same_format, same_work
from cutegemm.tools.sweep.results import Row


def measure(shape: Shape, device: str, name: str, is_square: bool, with_peer: bool) -> Row:
    a, b, options = operand_a(shape, device), operand_b(shape, device), mm_options(shape, device)
    plan, peer = explain(a, b, **options), None
    if with_peer and device == "cuda":
        peer = (
            same_work(shape.formats, a, b, **options)
            or same_format(shape.formats, a, b)
            or baseline(shape.formats, a, b)
        )
    result, work = compare(a, b, [peer], **options), roofline.operations(shape) / 1e6
    least = roofline.least_microseconds(shape, plan.gpu)
    return Row(
        name,
        shape.kind,
        shape.m if is_square else None,
        plan.kernel,
        result.microseconds,
        work / result.microseconds,
        result.error,
        roofline.peak_tflops(shape, plan.gpu),
        peer.name if peer else None,
        work / result.peer_microseconds[peer.name] if peer else None,
        result.ratios[peer.name] if peer else None,
        shape.m,
        shape.n,
        shape.k,
        work / least if least else None,
    )
