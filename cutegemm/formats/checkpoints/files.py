"""`load`."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cutegemm.formats.checkpoints import schemes, state_dict
from cutegemm.formats.checkpoints.config import Config
from cutegemm.formats.quantized import Quantized


def load(path: str | os.PathLike[str]) -> dict[str, Tensor | Quantized]:
    """Reads a checkpoint onto the CPU. docs/checkpoints.md lists the conventions that it knows.

    Args:
        path: a safetensors file, or a model folder.

    Returns:
        The tensors by name, with each `[N, K]` weight and its scales as one `Quantized`.

    Example:
        >>> from safetensors.torch import save_file
        >>> layer = cutegemm.nn.Linear(512, 256, bias=False, format="nvfp4")
        >>> save_file(layer.state_dict(), "layer.safetensors")
        >>> cutegemm.load("layer.safetensors")
        {'weight': Quantized(nvfp4, shape=[256, 512], device=cpu)}
    """
    path = Path(path).expanduser()
    return combine(_read(path), Config.read(path if path.is_dir() else path.parent))


def combine(state: dict[str, Tensor], config: Config) -> dict[str, Tensor | Quantized]:
    """Makes one `Quantized` of each weight and its scales. It takes tensors out of `state`."""
    found: dict[str, Tensor | Quantized] = {}
    for name in [name for name in state if name.endswith(("_blocks", ".blocks"))]:
        if schemes.is_narrow(state[name]):
            scales = state.pop(name.removesuffix("blocks") + "scales", None)
            key = name[: -len("_blocks")].removesuffix(".weight") + ".weight"
            found[key] = schemes.mxfp4_experts(name, state.pop(name), scales)

    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in state.items():
        module, dot, leaf = name.rpartition(".")
        modules[module + dot][leaf] = tensor
    for prefix, tensors in modules.items():
        if state_dict.NOTES in tensors:
            found[f"{prefix}weight"], used = state_dict.decode(state, prefix)
            tensors = {leaf: x for leaf, x in tensors.items() if prefix + leaf not in used}
        elif _is_quantised(tensors):
            found[f"{prefix}weight"] = weight = schemes.Reader(prefix, tensors).weight(config)
            config.apply(f"{prefix}weight", weight)
        elif tensors.keys() == {"scales"} and config.scheme.get("quant_method") == "awq":
            raise ValueError(
                f"{prefix}scales divides the result of an activation, which is not read. "
                "Use this model's GPTQ checkpoint, or quantise its 16-bit one."
            )
        for leaf, tensor in tensors.items():
            if schemes.is_narrow(tensor) and (tensor.is_floating_point() or _is_code(leaf)):
                raise ValueError(f"{prefix}{leaf} is quantised, in a scheme that is not read.")
            found[prefix + leaf] = tensor
    config.check()
    return found


def _is_quantised(tensors: dict[str, Tensor]) -> bool:
    is_narrow = "weight" in tensors and schemes.is_narrow(tensors["weight"])
    return is_narrow or schemes.is_marlin(tensors) or any(map(schemes.is_mark, tensors))


def _is_code(leaf: str) -> bool:
    """Whether bytes under this name are part of a weight, and not a mask."""
    return any(word in leaf for word in ("scale", "weight", "proj"))


def _read(path: Path) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    files, listed = _files(path)
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing. Name a local file or a whole folder.")
        try:
            tensors = load_file(file)
        except SafetensorError as error:
            advice = "Pickled checkpoints are never opened: convert them, or download it again."
            raise ValueError(f"{file} is not a safetensors file ({error}). {advice}") from None
        if twice := next((name for name in tensors if name in state), None):
            raise ValueError(f"{twice} is in {file} and in another file. Name the one to load.")
        # The tensors map the file, and would change if it were overwritten.
        state |= {name: x.clone() for name, x in tensors.items()}
    check_listed(listed, state)
    return state


def check_listed(listed: Iterable[str], state: Container[str]) -> None:
    if absent := next((name for name in listed if name not in state), None):
        raise ValueError(f"The index names {absent}, but no shard holds it. Download them again.")


def _files(path: Path) -> tuple[list[Path], list[str]]:
    """The files of a checkpoint, and the tensors that its index says they hold."""
    if not path.is_dir():
        return [path], []
    if (index := path / "model.safetensors.index.json").exists():
        try:
            places = json.loads(index.read_bytes())["weight_map"]
            return sorted({path / name for name in places.values()}), list(places)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} has no readable weight_map ({error}).") from None
    if files := sorted(path.glob("model.safetensors")) or sorted(path.glob("*.safetensors")):
        # One shard's name gives those of its whole series, so that a missing one is noticed.
        shards = [re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\..*)", x.name) for x in files]
        for start, digits, end, count in {(x[1], len(x[2]), x[3], int(x[4])) for x in shards if x}:
            files += [path / f"{start}{i:0{digits}}{end}" for i in range(1, count + 1)]
        return sorted(set(files)), []
    raise FileNotFoundError(f"{path} holds no .safetensors file. Pickled ones are never opened.")
