"""`from_pretrained` and `export`. They import transformers only when they are called."""

import os
from collections.abc import Iterable

import torch
from torch.nn import Module


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    activations: str | None = "auto",
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    symmetric: bool = True,
    fuse: bool = True,
    head: bool = False,
    fp8_training: bool | str = False,
    **transformers_options: object,
) -> Module:
    """Loads a quantised transformers model, or quantises a 16-bit one as it loads.

    Args:
        name_or_folder: a model's name on the Hugging Face Hub, or its folder.
        format: the format to quantise each `[N, K]` weight to. A quantised checkpoint needs none.
        device: where to load it. The default is the GPU, if there is one.
        activations: the format to quantise each layer's input to, as in `cutegemm.linear`.
        skip: glob patterns for the names of layers to leave unquantised.
        group_size: as in `cutegemm.quantize`.
        symmetric: as in `cutegemm.quantize`.
        fuse: as in `cutegemm.quantize_model`.
        head: as in `cutegemm.quantize_model`.
        fp8_training: as in `cutegemm.quantize_model`. It takes no format.
        **transformers_options: those of transformers' `from_pretrained`, such as `device_map`.

    Returns:
        The model, in eval mode. Its class is the one that the checkpoint's config names.

    Example:
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> cutegemm.summary(cutegemm.from_pretrained(name, "nvfp4")).formats  # doctest: +SKIP
        {'nvfp4': 210}
    """
    from cutegemm.hf import Config, quantizer

    options = dict(transformers_options)
    if "quantization_config" in options:
        raise TypeError("from_pretrained makes its own quantization_config. Pass format instead.")
    if options.get("device_map") is not None and device is not None:
        raise ValueError("device and device_map both say where the model goes. Pass one of them.")
    if options.get("device_map") is None and not options.keys() & quantizer.PARALLEL_OPTIONS:
        usual = "cuda" if torch.cuda.is_available() else "cpu"
        where = torch.device(usual if device is None else device)
        options["device_map"] = None if where.type == "cpu" else where
    name = os.path.expanduser(name_or_folder)
    config = Config(
        format,
        activations=activations,
        skip=skip,
        group_size=group_size,
        symmetric=symmetric,
        fuse=fuse,
        head=head,
        fp8_training=fp8_training,
    )
    kind = quantizer.model_class(name, options)
    return kind.from_pretrained(name, quantization_config=config, **options)


def export(model: Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model in compressed-tensors' layout, which can be loaded without cutegemm.

    Args:
        model: a quantised transformers model. Merge any PEFT adapter into it first.
        folder: where to write its config and safetensors files. Save the tokenizer there too.

    Example:
        >>> model = cutegemm.from_pretrained(name, "fp8_row")  # doctest: +SKIP
        >>> cutegemm.export(model, "exported")  # doctest: +SKIP
    """
    from cutegemm.hf import export

    export.write(model, os.path.expanduser(folder))
