"""`patch_torch`. It replaces kernels in torch's dispatcher, which compiled code calls too."""

import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.library import Library, get_kernel

from cutegemm.core.torch_private import destroy_library, untraced
from cutegemm.ops.patch.aten import OVERLOADS

DISPATCH_KEY = "CUDA"  # ROCm's tensors have it too


class TorchPatch:
    """What `patch_torch` returns. The patch lasts until every such handle has been removed."""

    _lock = threading.Lock()
    _handles: set["TorchPatch"] = set()  # noqa: RUF012
    _library: Library | None = None

    def __init__(self) -> None:
        with self._lock:
            TorchPatch._library = self._library or _replace_kernels()
            self._handles.add(self)

    def remove(self) -> None:
        """Ends this patch. A second call does nothing."""
        with self._lock:
            self._handles.discard(self)
            if self._library and not self._handles:
                destroy_library(self._library)
                TorchPatch._library = None

    def __enter__(self) -> "TorchPatch":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def patch_torch() -> TorchPatch:
    """Sends torch's scaled, grouped and INT8 products on GPU tensors to cutegemm's kernels.

    These are `torch._scaled_mm`, `F.scaled_mm`, `torch._grouped_mm`, `torch._scaled_grouped_mm` and
    `torch._int_mm`, in every thread, eagerly and under `torch.compile`. Their arguments and results
    keep torch's shapes, dtypes and strides. A call that cutegemm lacks stays with torch.

    Returns:
        A handle whose `remove()` ends the patch. It is also a context manager.

    Example:
        >>> a = torch.ones(32, 64, dtype=torch.int8)
        >>> with cutegemm.patch_torch():
        ...     torch._int_mm(a, a.T).shape
        torch.Size([32, 32])
    """
    return TorchPatch()


def _replace_kernels() -> Library:
    library = Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, ours in OVERLOADS.items():
            try:
                original = get_kernel(f"aten::{name}", DISPATCH_KEY)
            except (AttributeError, RuntimeError):  # this build of torch lacks it
                continue
            kernel = _or_else(ours, original.call_boxed)
            library.impl(name, kernel, DISPATCH_KEY, with_keyset=True, allow_override=True)
    return library


def _or_else(ours: Callable[..., Tensor | None], original: Callable[..., Tensor]) -> Callable:
    @untraced
    def kernel(keys: torch.DispatchKeySet, *arguments: object, **options: object) -> Tensor:
        try:
            result = ours(*arguments, **options)
        except (ValueError, TypeError, IndexError):  # torch serves it, or gives its own error
            result = None
        return original(keys, *arguments, **options) if result is None else result

    return kernel
