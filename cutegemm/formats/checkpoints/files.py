"""`load`."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path
from typing import TypeAlias, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from cutegemm.formats.checkpoints import experts, schemes, state_dict
from cutegemm.formats.checkpoints.config import Config
from cutegemm.formats.numeric import FP8
from cutegemm.formats.quantized import Matrix, Quantized, as_quantized
from cutegemm.formats.reading import MIB, read_object
from cutegemm.migrations.state_dicts import upgrade_state_dict

INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES, MAX_SHARDS = 256 * MIB, 99_999

# A quantised weight is converted only when it is needed, so that one layer is in memory at a time.
Lazy: TypeAlias = Callable[[], Matrix]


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
    found = combine(_read(path), Config.read(path if path.is_dir() else path.parent))
    # The tensors map their files, and would change if those were overwritten.
    names = tqdm(list(found), "loading", disable=None, leave=False, delay=2)
    return {name: _copy(value_of(found.pop(name))) for name in names}


def value_of(x: Tensor | Lazy) -> Matrix:
    return x if isinstance(x, Tensor) else x()


def _copy(x: Matrix) -> Matrix:
    return x.clone() if isinstance(x, Tensor) else as_quantized(x.parts.copied(torch.clone))


def combine(state: dict[str, Tensor], config: Config) -> dict[str, Tensor | Lazy]:
    """Puts each weight together with its scales. It takes tensors out of `state`."""
    config.check()
    found: dict[str, Tensor | Lazy] = {}
    upgrade_state_dict(state)
    for name in state_dict.stored_names(state):
        weight, keys = state_dict.decode(state, name)
        found[name if len(weight.shape) == 2 else f"{name}.weight"] = partial(
            as_quantized, weight.parts
        )
        for key in keys:
            del state[key]
    for name in [name for name in state if name.endswith(("_blocks", ".blocks"))]:
        if schemes.is_narrow(state[name]):
            scales = state.pop(name.removesuffix("blocks") + "scales", None)
            key = name[: -len("_blocks")].removesuffix(".weight") + ".weight"
            found[key] = partial(schemes.mxfp4_experts, name, state.pop(name), scales)

    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in state.items():
        module, dot, leaf = name.rpartition(".")
        modules[module + dot][leaf] = tensor
    for prefix, tensors in modules.items():
        found |= _whole_stacks(prefix, tensors, config)
        if _is_quantised(tensors):
            tensors = _renamed(prefix, tensors, config)
            parts = {name: tensors.pop(name) for name in list(tensors) if schemes.is_part(name)}
            found[f"{prefix}weight"] = partial(_weight, prefix, parts, config)
        elif tensors.keys() == {"scales"} and config.scheme.get("quant_method") == "awq":
            raise ValueError(
                f"{prefix}scales divides the result of an activation, which is not read. "
                "Use this model's GPTQ checkpoint, or quantise its 16-bit one."
            )
        for leaf, tensor in tensors.items():
            if schemes.is_narrow(tensor) and (tensor.is_floating_point() or _is_code(leaf)):
                raise ValueError(f"{prefix}{leaf} is quantised, in a scheme that is not read.")
            found[prefix + leaf] = tensor
    return found


def _renamed(prefix: str, tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    renamed = {config.names.get(name, name): x for name, x in tensors.items()}
    if len(renamed) < len(tensors):
        raise ValueError(f"{prefix}weight has one scale under two names: {', '.join(tensors)}.")
    return renamed


def _weight(
    prefix: str, parts: dict[str, Tensor], config: Config, flips: bool = False
) -> Quantized:
    parts = {k: x.mT.contiguous() if flips and x.dim() == 3 else x for k, x in parts.items()}
    weight = (reader := schemes.Reader(prefix, parts)).weight(config)
    if unused := next(iter(parts), None):
        raise reader.error(unused, f"has no meaning beside a weight in {weight.format}")
    config.apply(f"{prefix}weight", weight)
    return weight


def _whole_stacks(prefix: str, tensors: dict[str, Tensor], config: Config) -> dict[str, Lazy]:
    """It takes out FP8 stacks of experts. Their scales have the same orientation as they do."""
    found: dict[str, Lazy] = {}
    flips = experts.are_transposed(tensors)
    for stack in () if flips is None else ("gate_up_proj", "down_proj"):
        if tensors[stack].dtype in FP8:
            ends = [end for end in experts.STACK_PARTS if stack + end in tensors]
            parts = {experts.STACK_PARTS[end]: tensors.pop(stack + end) for end in ends}
            name = f"{prefix}{stack}."
            found[f"{name}weight"] = partial(_weight, name, parts, config, bool(flips))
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
        state |= tensors
    check_listed(listed, state)
    return state


def check_listed(listed: Iterable[str], state: Container[str]) -> None:
    if absent := next((name for name in listed if name not in state), None):
        raise ValueError(f"The index names {absent}, but no shard holds it. Download them again.")


def _files(path: Path) -> tuple[list[Path], list[str]]:
    """The files of a checkpoint, and the tensors that its index says they hold."""
    if not path.is_dir():
        return [path], []
    if (index := path / INDEX).exists():
        places = read_index(index)
        return [path / name for name in sorted(set(places.values()))], list(places)
    if not (files := sorted(path.glob("model.safetensors")) or sorted(path.glob("*.safetensors"))):
        raise FileNotFoundError(
            f"{path} holds no .safetensors file. Pickled ones are never opened."
        )
    # One shard's name gives those of its whole series, so that a missing one is noticed.
    shards = [re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\..*)", x.name) for x in files]
    for start, digits, end, count in {(x[1], len(x[2]), x[3], int(x[4])) for x in shards if x}:
        if count > MAX_SHARDS:
            raise ValueError(
                f"{path} has a series of {count:,} shards, which is over the limit of "
                f"{MAX_SHARDS:,}. Check the names of its files."
            )
        names = (path / f"{start}{i:0{digits}}{end}" for i in range(1, count + 1))
        if missing := next((x for x in names if not x.is_file()), None):
            return [missing], []
    return files, []


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    weight_map = read_object(path, MAX_INDEX_BYTES, "an index with a weight_map").get("weight_map")
    check_shard_names(weight_map, path)
    return cast(dict[str, str], weight_map)


def check_shard_names(weight_map: object, index: Path | str) -> None:
    """An index may name only files in its own folder. Those may be links, as on the Hub."""
    if not (isinstance(weight_map, dict) and all(isinstance(x, str) for x in weight_map.values())):
        raise ValueError(
            f"{index} has no readable weight_map, from tensors' names to files' names."
        )
    for name in (names := sorted(set(weight_map.values()))):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise ValueError(
                f"{index} has {name!r} in its weight_map, which is outside its folder. "
                "Put the shard in that folder, and name it there."
            )
    if len(names) > MAX_SHARDS:
        raise ValueError(f"{index} has a weight_map with over {MAX_SHARDS:,} shards, the limit.")
