"""The kernels that a model's step would launch on a named GPU. They are found with no GPU."""

from functools import partial
from inspect import signature
from unittest.mock import patch

import torch
from tiny import transformers

import cutegemm
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch.choice import choose
from cutegemm.hf.decoder.proofs import CACHE_NAMES
from cutegemm.hf.step_cache import StepCache
from cutegemm.nn import joining
from cutegemm.ops.explain import explanation_of

SIZES = {"hidden_size": 2048, "intermediate_size": 4096, "head_dim": 128, "vocab_size": 256}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 3}
HELD = 1000  # the tokens in the cache


def on_meta(name, format, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES | options)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return cutegemm.quantize_model(model.eval(), format)


def with_steps(plan):
    """The plans of a call's launches, in order."""
    before, after = [], []
    for step in filter(lambda step: step.problem, plan.steps):
        (before if step.precedes else after).append(with_steps(choose(step.problem, plan.gpu)))
    return [x for each in (*before[::-1], [plan], *after) for x in each]


@torch.no_grad()
@patch.object(joining, "joined", lambda _, parts: joining.joined_on_meta(parts))
def plans_of_a_step(model, batch, gpu):
    """Those of the decoder layers and the last norm, as `cutegemm.generate` calls them."""
    source, layers = transformers.DynamicCache(), list(model.model.layers)
    keys = torch.empty(batch, SIZES["num_key_value_heads"], HELD, SIZES["head_dim"], device="meta")
    for index in range(len(layers)):
        source.update(keys.bfloat16(), keys.bfloat16(), index)
    tokens = torch.zeros(batch, 1, dtype=torch.int64, device="meta")
    cache = StepCache(source, tokens[0, 0], HELD, 2048, False, layers)
    name = next(x for x in CACHE_NAMES if x in signature(model.model.forward).parameters)
    step = partial(model.model, tokens, position_ids=tokens, **{name: cache})
    found = explanation_of(step, NAMED[gpu])
    return [x for problem, _ in found.calls for x in with_steps(choose(problem, NAMED[gpu]))]
