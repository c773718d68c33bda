"""The quantiser that transformers calls as it loads and saves a model."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, modeling_utils
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from cutegemm.formats.checkpoints import files
from cutegemm.formats.checkpoints.config import Config as CheckpointConfig
from cutegemm.formats.descriptors import WHOLE_ROW, find_format
from cutegemm.formats.numeric import FLOATS
from cutegemm.hf.accounting import check_complete
from cutegemm.hf.config import METHOD, Config, forget_stored_config
from cutegemm.hf.decoder import install
from cutegemm.hf.loading import Loader
from cutegemm.nn import swap
from cutegemm.nn.conversion import Target, train_in_fp8
from cutegemm.nn.head import head_slot, quantize_head
from cutegemm.nn.holder import WeightHolder
from cutegemm.nn.summary import summary, warn_of_unquantized

PARALLEL_OPTIONS = {"tp_plan", "tp_size", "device_mesh", "distributed_config"}
HUB_OPTIONS = "cache_dir", "revision", "subfolder", "token", "local_files_only", "trust_remote_code"


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Config
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Config, **options: object) -> None:
        # Every weight goes through `Loader.convert`, which transformers keeps for 16-bit files.
        super().__init__(copy(quantization_config), pre_quantized=False)
        self.loader: Loader | None = None

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in FLOATS else torch.bfloat16

    def param_needs_quantization(self, model: PreTrainedModel, name: str, **_: object) -> bool:
        return self.loader is not None and self.loader.handles(name)

    def param_element_size(self, model: PreTrainedModel, name: str, parameter: Tensor) -> float:
        """For `device_map="auto"`. Other methods than GPTQ and AWQ are counted as 8 bits."""
        config = self.quantization_config
        if not (
            self.loader and name in self.loader.chosen and (config.format or config.checkpoint)
        ):
            return parameter.element_size()
        scheme = config.checkpoint or {}
        usual_bits = 4 if scheme.get("quant_method") in ("gptq", "awq") else 8
        is_int4 = scheme.get("bits", usual_bits) == 4
        name = config.format or ("int4_group" if is_int4 else "fp8_row")
        format = find_format(name, config.group_size)
        has_groups = format.rows == 1 and format.group
        return 1 / format.packing + (
            format.scale_dtypes[0].itemsize / format.group if has_groups else 0
        )

    def get_quantize_ops(self) -> Loader | None:
        return self.loader

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        self.loader = Loader(model, self.quantization_config)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        loader, self.loader = cast(Loader, self.loader), None
        if loader.incoming is None:
            raise RuntimeError(
                f"transformers {transformers.__version__} loads weights in a way that cutegemm "
                "does not know. Upgrade cutegemm, or use quantize_model(model, weights=load(path))."
            )
        loader.finish()
        for each in filter(swap.is_transformers_model, model.modules()):
            vars(each.config).pop("_is_quantized", None)  # it makes models avoid reading weights
        config = self.quantization_config
        if config.head:
            quantize_head(model, head_slot(model, config.skip))
        if config.fp8_training:
            train_in_fp8(model, config.skip, config.fp8_training)
        if config.fuse:
            install.fuse(model, keep_attention=config.names_attention)
        formats, config.checkpoint = summary(model).formats, None
        if formats:
            config.format = max(formats, key=formats.__getitem__)
        elif config.fp8_training:
            return detach(model)
        elif not (config.format or loader.incoming):
            advice = 'Name a format, such as "fp8_block", to quantise it.'
            warnings.warn(f"The checkpoint has no quantised weights. {advice}", stacklevel=4)
            return detach(model)
        forget_stored_config(model.config)
        model.config.quantization_config = config
        warn_of_unquantized(model)

    def _dequantize(self, model: PreTrainedModel, dtype: object = None) -> PreTrainedModel:
        return swap.dequantize_layers(model)


def attach(model: PreTrainedModel, target: Target, fuse: bool) -> None:
    """Marks a model that `quantize_model` has changed, as transformers marks one that it loads."""
    if not any(isinstance(x, WeightHolder) for x in model.modules()):
        return
    formats = summary(model).formats
    usual = max(formats, key=formats.__getitem__, default=None)
    config = Config(usual, fuse=fuse)
    if usual and usual == target.format:
        sizes = None, find_format(usual).group, *find_format(usual).group_sizes
        config.group_size = target.group_size if target.group_size in sizes else WHOLE_ROW
        config.symmetric = target.symmetric
    model.hf_quantizer = Quantizer(config)


def detach(model: PreTrainedModel) -> None:
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer.remove_quantization_config(model)
        forget_stored_config(model.config)


def model_class(name: str, options: dict[str, object]) -> type[PreTrainedModel]:
    """The class that a checkpoint was saved from, if transformers has it."""
    _check_folder(Path(name, str(options.get("subfolder", ""))))
    hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
    config = options.get("config") or AutoConfig.from_pretrained(name, **hub_options)
    is_remote = options.get("trust_remote_code") and getattr(config, "auto_map", None)
    names = [] if is_remote else getattr(config, "architectures", None) or []
    return next(
        (getattr(transformers, x) for x in names if hasattr(transformers, x)), AutoModelForCausalLM
    )


def _check_folder(folder: Path) -> None:
    """transformers reads these files with no limit, and its errors do not name them."""
    if folder.is_dir():
        CheckpointConfig.read(folder)
        if (folder / files.INDEX).exists():
            files.read_index(folder / files.INDEX)


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Early versions of transformers 5 read ahead, until the whole 16-bit model is in memory."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


_load = modeling_utils.convert_and_load_state_dict_in_model


def _load_with_scales(
    model: PreTrainedModel,
    state_dict: dict[str, Tensor],
    load_config: modeling_utils.LoadStateDictConfig,
    *arguments: object,
    **options: object,
) -> object:
    """A quantiser gets one tensor at a time, and has no hook to join a weight with its scales."""
    quantizer = load_config.hf_quantizer
    if not isinstance(quantizer, Quantizer) or (loader := quantizer.loader) is None:
        return _load(model, state_dict, load_config, *arguments, **options)
    if load_config.device_mesh is not None:
        raise ValueError(
            "cutegemm cannot load a model with tp_plan or a device mesh. Use device_map to spread "
            "its layers over GPUs, or load it whole and call torch's parallelize_module."
        )
    weight_map = (load_config.sharded_metadata or {}).get("weight_map", {})
    files.check_shard_names(weight_map, files.INDEX)
    files.check_listed(weight_map, state_dict)
    mapping = load_config.weight_mapping or []
    if loader.is_saved and any(name.endswith(".quantization") for name in state_dict):
        mapping = [x for x in mapping if not isinstance(x, WeightConverter)]
    loader.device_map, loader.offload_folder = (
        load_config.device_map,
        load_config.disk_offload_folder,
    )
    if isinstance(index := options.get("disk_offload_index"), dict):
        loader.offload_index = index
    state, load_config = (
        loader.read(state_dict, mapping),
        replace(load_config, weight_mapping=mapping),
    )
    with _one_tensor_at_a_time():
        result = _load(model, state, load_config, *arguments, **options)
    loader.check()
    found = result[0]
    check_complete(model, found.missing_keys, found.unexpected_keys, loader.incoming or ())
    return result


modeling_utils.convert_and_load_state_dict_in_model = _load_with_scales
