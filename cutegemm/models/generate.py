"""`generate`. It imports transformers only when it is called."""

from typing import cast

from torch import Tensor
from torch.nn import Module

from cutegemm.models.warmup import warm_up_for_generation


def generate(model: Module, inputs: Tensor | None = None, **options: object) -> Tensor:
    """Does what `model.generate` does, with each step after the prompt in one CUDA graph.

    It needs no `torch.compile`. Its first call on a model builds the model's kernels in parallel.
    What it has no fast loop for, such as beam search, goes to `model.generate`.

    Args:
        model: a transformers model, quantised or not. It may have a PEFT adapter.
        inputs: `[B, S]` token ids.
        **options: the arguments of `model.generate`, such as `attention_mask`, `max_new_tokens`,
            `do_sample` and `streamer`. The cache may be a `cutegemm.hf.Fp8Cache`.

    Returns:
        `[B, S + new tokens]`, or with `return_dict_in_generate` the same object as transformers.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
        >>> model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).bfloat16()
        >>> prompt = torch.tensor([[5, 6]])
        >>> cutegemm.generate(model, prompt, max_new_tokens=3, min_new_tokens=3).shape
        torch.Size([1, 5])
    """
    if not callable(own := getattr(model, "generate", None)):
        raise TypeError(
            f"{type(model).__name__} has no generate method. Load the model with a language "
            "modelling head, as AutoModelForCausalLM does."
        )
    from cutegemm.hf.generation.call import fast_generate

    result = fast_generate(model, inputs, options, warm_up_for_generation)
    return cast(Tensor, own(inputs, **options) if result is None else result)
