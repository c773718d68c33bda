"""One call of `generate`, from transformers' preparation of it to its result."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TypeAlias

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StaticCache,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from cutegemm.hf.decoder.proofs import CACHE_NAMES
from cutegemm.hf.generation.loop import Loop, Recorder
from cutegemm.hf.generation.sampling import Sampler
from cutegemm.hf.generation.support import UnsupportedError, is_supported, is_supported_cache

Output: TypeAlias = Tensor | GenerateDecoderOnlyOutput

# With any of these, a call needs a loop of transformers' own.
OTHER_LOOPS = "assistant_model", "custom_generate", "synced_gpus"


def fast_generate(
    model: PreTrainedModel,
    inputs: Tensor | None,
    options: dict,
    warm_up: Callable[[PreTrainedModel], None],
) -> Output | None:
    """It gives None for a call that the fast loop does not serve."""
    adapter = getattr(model, "active_peft_config", None)
    if any(map(options.get, OTHER_LOOPS)) or getattr(adapter, "is_prompt_learning", False):
        return None
    # transformers hands neither a streamer nor a tokenizer to another's loop.
    options = dict(options)
    owns_cache = any(options.get(name) is not None for name in CACHE_NAMES)
    call = Call(options.pop("streamer", None), owns_cache, warm_up)
    config = options.get("generation_config") or model.generation_config
    if config.stop_strings or options.get("token_healing", config.token_healing):
        return None
    if options.get("stop_strings") and options.get("tokenizer"):
        strings = StopStringCriteria(options["tokenizer"], options.pop("stop_strings"))
        others = options.get("stopping_criteria") or ()
        options["stopping_criteria"] = StoppingCriteriaList([*others, strings])
    try:
        return model.generate(inputs, custom_generate=call.run, **options)
    except UnsupportedError:
        return None


@dataclass
class Call:
    """What transformers does not hand to a loop."""

    streamer: BaseStreamer | None
    owns_cache: bool  # the user passed one
    warm_up: Callable[[PreTrainedModel], None]

    def run(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: object,
    ) -> Output:
        """It is the `custom_generate` of `model.generate`."""
        config, name = generation_config, next((x for x in CACHE_NAMES if x in model_kwargs), "")
        if type(cache := model_kwargs.get(name)) is StaticCache and not self.owns_cache:
            cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        if not (
            is_supported(model, input_ids, config, model_kwargs)
            and is_supported_cache(cache, input_ids)
        ):
            raise UnsupportedError
        self.warm_up(model)
        sampler = Sampler(input_ids, logits_processor, stopping_criteria, config)
        loop = Loop(model, sampler, model_kwargs, name, cache)
        recorder = Recorder(config, self.streamer)
        if self.streamer:
            self.streamer.put(input_ids.cpu())
        with torch.cuda.device_of(input_ids):
            keeps_cache = self.owns_cache or bool(config.return_dict_in_generate)
            length = loop.run(config.prefill_chunk_size, recorder, keeps_cache)
        if self.streamer:
            self.streamer.end()
        sequences = sampler.tokens[:, :length].clone(memory_format=torch.contiguous_format)
        if not config.return_dict_in_generate:
            return sequences
        (field,) = {x.name for x in fields(GenerateDecoderOnlyOutput)}.intersection(CACHE_NAMES)
        records = recorder.records(length - input_ids.shape[1])
        return GenerateDecoderOnlyOutput(sequences, **records, **{field: cache})
