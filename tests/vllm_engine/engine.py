"""Runs the real engine on a tiny model, and compares it with the same model in transformers."""

from contextlib import contextmanager

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

PROMPT = [(7 * i + 3) % 64 for i in range(24)]
SMALL = {
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 16 << 20,
    "kernel_config": {"enable_jit_warmup": False},
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "quantization": "cutegemm",
    "distributed_executor_backend": "uni",
    "dtype": "bfloat16",
}


@contextmanager
def engine(folder, **options):
    if options.get("tensor_parallel_size"):
        options["distributed_executor_backend"] = "mp"
    llm = None
    try:
        yield (llm := LLM(str(folder), **SMALL | options))
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def log_probabilities(llm):
    """Those of the prompt's own tokens."""
    options = SamplingParams(max_tokens=2, prompt_logprobs=0, temperature=0, detokenize=False)
    (output,) = llm.generate([{"prompt_token_ids": PROMPT}], options, use_tqdm=False)
    pairs = zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)
    return torch.tensor([each[token].logprob for each, token in pairs])


@torch.no_grad()
def distance(found, model):
    """As a share of the spread of the model's own. A rounding can change one token's experts."""
    tokens = torch.tensor(PROMPT)
    rows = model(tokens[None, :-1]).logits[0].float().log_softmax(1)
    expected = rows.gather(1, tokens[1:, None])[:, 0]
    return float((found - expected).abs().quantile(0.75) / rows.std())


def formats_in(llm):
    def of(model):
        holders = [x for x in model.modules() if hasattr(x, "weight_names")]
        weights = [x.matrix(name) for x in holders for name in x.weight_names()]
        return {getattr(x, "format", "plain") for x in weights}

    return llm.apply_model(of)[0]
