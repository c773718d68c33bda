"""Loading accounts for everything. transformers only logs what it leaves out or fills at random."""

import re
from collections.abc import Collection

from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedModel

from cutegemm.formats.checkpoints.schemes import is_code
from cutegemm.formats.numeric import dtype_name
from cutegemm.nn import swap

# The last part of a name that changes the meaning of a weight beside it.
SCALE = re.compile(r"scale|zero|absmax|quant|g_idx", re.IGNORECASE)


def check_is_values(name: str, x: Tensor, target: Tensor | None) -> None:
    if isinstance(target, Parameter) and target.is_floating_point() and is_code(x):
        raise ValueError(
            f"{name} is {dtype_name(x.dtype)}, but has no scale that is read. Its codes are not "
            "its values, so use a checkpoint in a convention that docs/checkpoints.md lists."
        )


def check_is_ignored(model: PreTrainedModel, name: str, why: str) -> None:
    """For a quantised tensor that has no place in the model."""
    if not _matches(name, model._keys_to_ignore_on_load_unexpected):
        raise ValueError(f"{name} has no place in the model, because {why}.")


def check_complete(
    model: PreTrainedModel,
    missing: Collection[str],
    unexpected: Collection[str],
    quantized: Collection[str],
) -> None:
    """`missing` and `unexpected` are as transformers found them, before it ties any weights."""
    kind = type(model).__name__
    is_new_task = kind not in (model.config.architectures or ())
    body = _body_prefixes(model)

    def is_head(name: str) -> bool:
        """Whether it belongs to a task, so that another class may add it or drop it."""
        return is_new_task and (not name.startswith(body) or "pooler." in name)

    for name in sorted(unexpected):
        is_scale = bool(quantized) and SCALE.search(name.rpartition(".")[2])
        if (name in quantized or is_scale) and not is_head(name):
            check_is_ignored(model, name, f"{kind} has no tensor of that name. Check its config")
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    tied = {name for names in swap.tied_names(model) if names - set(missing) for name in names}
    lacking = [
        name
        for name in sorted(parameters.intersection(missing) - tied)
        if not (is_head(name) or _matches(name, model._keys_to_ignore_on_load_missing))
    ]
    if lacking:
        raise ValueError(
            f"The checkpoint lacks {lacking[0]}, and {len(lacking) - 1} more, which would be left "
            f"at random. Check that it is whole, and that its config describes this {kind}."
        )


def _body_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """The starts of the names in the base model, with or without a head around it."""
    prefix, base = f"{model.base_model_prefix}.", model.base_model
    if base is not model:
        return (prefix,)
    own = [*dict(base.named_children()), *dict(base.named_parameters(recurse=False))]
    return prefix, *own


def _matches(name: str, patterns: Collection[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
