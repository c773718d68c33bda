"""Which kernels a decoder layer launches in a step, on each named GPU and in each format."""

from functools import cache

import pytest
from launches import on_meta, plans_of_a_step
from tiny import needs_transformers_5

from cutegemm.common.host.decode import MAX_COMBINE_BATCH
from cutegemm.core.attention import DecodeProblem

pytestmark = needs_transformers_5
FORMATS = ["bf16", "fp8_block", "fp8_row", "fp8_tensor", "int8_row", "int8_group"]
FORMATS += ["int4_group", "mxfp8", "mxfp4", "nvfp4"]
BATCHES = 1, 4, 12, 17, 32, 256
model_of = cache(on_meta)


def plans_of_a_layer(model, batch, gpu):
    """From the attention of a layer in the middle to that of the next."""
    plans = plans_of_a_step(model, batch, gpu)
    starts = [i for i, plan in enumerate(plans) if isinstance(plan.problem, DecodeProblem)]
    return plans[starts[1] : starts[2]]


def launches(plans):
    """A small batch may need a second kernel, to combine the splits of its keys."""
    return len(plans) + (plans[0].problem.batch <= MAX_COMBINE_BATCH)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gemma3_text"])
def test_a_dense_layer_takes_at_most_8_launches(name, format):
    for batch in BATCHES:
        plans = plans_of_a_layer(model_of(name, format), batch, "H100")
        assert {plan.kernel.split(".")[0] for plan in plans} == {"sm90"}
        assert 7 <= launches(plans) <= 8, (batch, [plan.kernel for plan in plans])
