"""Which calls the fast loop serves. It hands any other back before it has changed anything."""

from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import GenerationMode

from cutegemm.hf.attention import NAME
from cutegemm.hf.cache import Fp8Cache
from cutegemm.hf.decoder.install import FusedLayer
from cutegemm.hf.decoder.proofs import CACHE_NAMES

MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE
INPUTS = {*CACHE_NAMES, "attention_mask", "position_ids", "logits_to_keep", "use_cache"}
MASKED_ATTENTION = NAME, "sdpa", "eager"  # these can be kept from the unused part of a cache
STEP_METHODS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


class UnsupportedError(Exception):
    """The call is for `model.generate`."""


def is_supported(
    model: PreTrainedModel, prompt: Tensor, config: GenerationConfig, inputs: dict
) -> bool:
    given = {name: x for name, x in inputs.items() if x is not None}
    if (types := given.get("token_type_ids")) is not None and not types.any():
        del given["token_type_ids"]  # a processor passes it even where there is only text
    records = config.output_attentions or config.output_hidden_states
    positions = given.get("position_ids")
    return (
        config.get_generation_mode() in MODES
        and (config.guidance_scale or 1) == 1
        and bool(config.use_cache)
        and not (records or model.config.is_encoder_decoder)
        and given.keys() <= INPUTS
        and prompt.dim() == 2
        and prompt.numel() > 0
        and positions is not None
        and positions.shape[1:] == prompt.shape[1:]
        and all(x.device == prompt.device for x in model.parameters())
        and _takes_static_cache(model)
    )


def _takes_static_cache(model: PreTrainedModel) -> bool:
    text_config = model.config.get_text_config(decoder=True)
    is_fused = any(isinstance(x, FusedLayer) for x in model.modules())
    has_usual_steps = all(
        getattr(type(model), x) is getattr(GenerationMixin, x) for x in STEP_METHODS
    )
    # A model that wraps a text decoder overrides those for its images alone.
    is_wrapper = is_fused and text_config is not model.config
    return (
        text_config._attn_implementation in MASKED_ATTENTION
        and (has_usual_steps or is_wrapper)
        and (is_fused or model._can_compile_fullgraph)
    )


def is_supported_cache(cache: Cache, prompt: Tensor) -> bool:
    if type(cache) is DynamicCache and not cache.offloading:
        kinds = {type(layer) for layer in cache.layers}
        if not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            return False
    elif not isinstance(cache, Fp8Cache):
        return False
    return int(cache.get_seq_length()) < prompt.shape[1]
