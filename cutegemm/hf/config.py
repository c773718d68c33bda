"""`Config`, and how it combines with the one in a checkpoint."""

from collections.abc import Callable, Iterable
from copy import copy

from transformers import PreTrainedConfig, modeling_utils
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from cutegemm.formats.checkpoints.config import Config as CheckpointConfig
from cutegemm.formats.descriptors import find_format
from cutegemm.ops.gemm.fp8_training import check_recipe
from cutegemm.ops.quantize import check_symmetric

METHOD = "cutegemm"
FOR_ONE_LOAD = "checkpoint", "head", "fp8_training", "names_attention"  # these are not saved


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """The `quantization_config` that makes transformers load a model with cutegemm's layers.

    Args:
        format: the format to quantise each `[N, K]` weight to. A quantised checkpoint needs none.
        activations: the format to quantise each layer's input to, as in `cutegemm.linear`.
        skip: glob patterns for the names of layers to leave unquantised.
        group_size: as in `cutegemm.quantize`.
        symmetric: as in `cutegemm.quantize`.
        fuse: as in `cutegemm.quantize_model`.
        head: as in `cutegemm.quantize_model`.
        fp8_training: as in `cutegemm.quantize_model`. It takes no format.

    Example:
        >>> config = cutegemm.hf.Config("nvfp4", skip=["down_proj"])
        >>> AutoModelForCausalLM.from_pretrained(name, quantization_config=config)  # doctest: +SKIP
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        activations: str | None = "auto",
        skip: str | Iterable[str] = (),
        group_size: int | None = None,
        symmetric: bool = True,
        fuse: bool = True,
        head: bool = False,
        fp8_training: bool | str = False,
    ) -> None:
        check_recipe(fp8_training)
        if format is not None and fp8_training:
            raise ValueError(f"Weights in {format} are frozen. Drop the format, or fp8_training.")
        if format is not None and not find_format(format, group_size).scale_dtypes:
            raise ValueError(f"{format} has no scale. Name a scaled format, or pass dtype instead.")
        if format is not None:
            check_symmetric(find_format(format), symmetric)
        if activations not in ("auto", None):
            find_format(str(activations))
        self.quant_method, self.format, self.activations = METHOD, format, activations
        self.skip, self.group_size = [skip] if isinstance(skip, str) else list(skip), group_size
        self.symmetric, self.fuse, self.head = symmetric, fuse, head
        self.fp8_training = fp8_training
        self.layer_activations: dict[str, str | None] = {}  # saved layers that differ from the rest
        self.checkpoint: dict | None = None  # the checkpoint's own config, while it loads
        self.names_attention = False  # the user has chosen an `attn_implementation`

    @classmethod
    def from_dict(
        cls, config_dict: dict, return_unused_kwargs: bool = False, **kwargs: object
    ) -> "Config | tuple[Config, dict[str, object]]":
        """Reads a saved config. A checkpoint's tensors say which of its layers are quantised."""
        names = "format", "activations", "group_size", "symmetric", "fuse"
        self = cls(**{name: config_dict[name] for name in names if name in config_dict})
        self.layer_activations = config_dict.get("layer_activations", {})
        self.checkpoint = {"quant_method": METHOD}
        return (self, kwargs) if return_unused_kwargs else self

    def to_dict(self) -> dict[str, object]:
        return {k: copy(v) for k, v in vars(self).items() if k not in FOR_ONE_LOAD}

    def activations_finder(self) -> Callable[[str], str | None]:
        """A checkpoint may be loaded with another head, which adds or removes a prefix."""
        saved = self.layer_activations
        shorter = {end: x for name, x in saved.items() for end in _endings(name)}

        def activations_of(name: str) -> str | None:
            longer = [saved[end] for end in _endings(name) if end in saved]
            return longer[0] if longer else shorter.get(name, self.activations)

        return activations_of


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def forget_stored_config(config: PreTrainedConfig) -> dict | QuantizationConfigMixin | None:
    """Takes the `quantization_config` out of a model's config, and returns it."""
    configs = config, config.get_text_config(decoder=True)
    outer, inner = (vars(each).pop("quantization_config", None) for each in configs)
    return outer or inner


_get_quantizer = modeling_utils.get_hf_quantizer


def _get_our_quantizer(
    config: PreTrainedConfig, passed: object, *arguments: object, **options: object
) -> object:
    """transformers refuses to load one quantiser's checkpoint with another, and has no hook."""
    if isinstance(passed, Config) and (stored := forget_stored_config(config)):
        scheme = stored.to_dict() if isinstance(stored, QuantizationConfigMixin) else stored
        CheckpointConfig(scheme, "config.json").check()
        passed = copy(passed)
        passed.checkpoint = scheme
        passed.fuse &= scheme.get("fuse") is not False
        if scheme.get("quant_method") == METHOD and passed.activations == "auto":
            passed.activations = scheme.get("activations", "auto")
            passed.layer_activations = scheme.get("layer_activations", {})
    result = _get_quantizer(config, passed, *arguments, **options)
    if isinstance(own := getattr(result[0], "quantization_config", None), Config):
        own.names_attention = bool(config.get_text_config(decoder=True)._attn_implementation)
    return result


modeling_utils.get_hf_quantizer = _get_our_quantizer
