"""Which kernels a decoder layer launches in a step, on each named GPU and in each format."""

from functools import cache

import pytest
from chips import FOLDERS
from launches import on_meta, plans_of_a_step
from tiny import needs_transformers_5

from cutegemm.common.host.decode import MAX_COMBINE_BATCH
from cutegemm.core.attention import DecodeProblem
from cutegemm.core.gpu import NAMED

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


# The kinds of kernel that multiply a layer's weights, for few rows and for many.
DENSE, DEQUANTIZED = {"skinny", "persistent", "multistage"}, {"weight_only", "gemv"}


def kinds_for(gpu, format):
    if format == "bf16" or (format.startswith("fp8") and gpu.has_fp8):
        return DENSE
    return {"block_scaled"} if format == "mxfp8" and gpu.has_scaled_mma else DEQUANTIZED


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("gpu", NAMED.values(), ids=NAMED)
def test_each_gpu_has_its_own_kernels_for_a_layer(gpu, format):
    for batch in (1, 32, 256):
        plans = plans_of_a_layer(model_of("gemma2", format), batch, gpu.name)
        folder = "triton_fallback" if gpu.vendor == "amd" else FOLDERS[gpu.arch[:-1]]
        assert {plan.kernel.split(".")[0] for plan in plans} == {folder}
        if gpu.vendor == "nvidia":
            assert launches(plans) <= 8
            qkv, gated = (
                plan for plan in plans if plan.problem.op == "gemm" and plan.problem.n > 2048
            )
            assert {x.kernel.split(".")[1] for x in (qkv, gated)} <= kinds_for(gpu, format)


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("gpu", NAMED.values(), ids=NAMED)
def test_each_gpu_has_its_own_kernels_for_a_layer_of_experts(gpu, format):
    model = model_of("qwen3_moe", format, num_experts=32, num_experts_per_tok=4)
    kinds = {"grouped" if x in DENSE else f"grouped_{x}" for x in kinds_for(gpu, format)}
    for batch in (1, 256):
        plans = plans_of_a_layer(model, batch, gpu.name)
        products = [x.kernel for x in plans if x.problem.op == "gemm" and x.problem.experts]
        others = {x.problem.op for x in plans if x.kernel.startswith("triton")}
        assert len(products) == 2
        if gpu.vendor == "amd":
            assert set(products) == {"triton_fallback.gemm"}
        else:
            assert set(products) <= {f"{FOLDERS[gpu.arch[:-1]]}.{kind}" for kind in kinds}
            assert others <= {"moe_sort", "moe_sum"}
