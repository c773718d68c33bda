"""Tells a user's hooks from those that transformers leaves on a model for good."""

from torch.nn import Module

from cutegemm.core.torch_private import has_hooks, hooks_of

RECORDING = (
    "transformers.utils.output_capturing"  # its hooks do nothing until outputs are asked for
)


def has_own_hooks(module: Module) -> bool:
    """Whether calling the module would do more than its class's `forward`, and that recording."""
    if not has_hooks(module):
        return False
    owners = {getattr(hook, "__module__", None) for hook in hooks_of(module)}
    return "forward" in vars(module) or owners != {RECORDING}
