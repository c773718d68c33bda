"""Runs a test on cases that Hypothesis draws from a fixed seed."""

import hypothesis
from exact import DEVICE
from hypothesis import strategies as st


def for_drawn_cases(request, one_case, is_triton=False):
    """Calls `one_case(draw)` as many times as `--examples` says."""
    examples, passed = request.config.getoption("examples"), []
    if is_triton and DEVICE == "cuda":  # which compiles anew for most strides
        examples = -(-examples // 10)

    @hypothesis.seed(request.node.name)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        one_case(data.draw)
        passed.append(data)

    run()
    assert len(passed) >= examples


def sizes(draw, steps, most):
    """Multiples of `steps`, up to `most`."""
    pairs = zip(steps, most, strict=True)
    return [step * draw(st.integers(1, top // step)) for step, top in pairs]
