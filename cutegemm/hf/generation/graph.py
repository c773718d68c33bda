"""Runs a step eagerly until it is known not to wait for the GPU, and then as a CUDA graph.

Each call of `generate` captures its own graph, so none can outlive a weight or a setting. That
takes about as long as one eager step.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

T = TypeVar("T")

MAX_TRIALS = 3  # a kernel's first launch may wait, but a step that still does will always do so
WAITING = "called a synchronizing CUDA operation"  # torch's warning


class Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    stream: torch.cuda.Stream


# A model's last graph is never replayed again. The next one takes over its pool of memory.
_last_captures: WeakKeyDictionary[Module, Capture] = WeakKeyDictionary()


class Graphed(Generic[T]):
    """The result of a replay is overwritten by the next one."""

    def __init__(self, model: Module, device: torch.device, may_capture: bool) -> None:
        self.model, self.device = model, device
        self.trials = MAX_TRIALS if may_capture and device.type == "cuda" else 0
        self.is_capturable = False
        self.result: T | None = None
        last = _last_captures.pop(model, None)
        self.capture = last if last and last.stream.device == device else None

    def run(self, step: Callable[[], T]) -> T:
        """A replay does what the step that was captured did, whatever this one is."""
        if self.is_capturable:
            self.result = self._captured(step) if self.result is None else self.result
            self.capture.graph.replay()  # type: ignore[union-attr]
            return self.result
        if not self.trials:
            return step()
        with _waits() as waits:
            result = step()
        self.is_capturable, self.trials = not waits, self.trials - 1
        return result

    def reset(self) -> None:
        """The next step is captured anew."""
        self.result = None

    def close(self) -> None:
        if self.capture:
            _last_captures[self.model] = self.capture

    def _captured(self, step: Callable[[], T]) -> T:
        """`torch.cuda.graph` would wait for the GPU, and empty the allocator's cache."""
        graph, last = torch.cuda.CUDAGraph(), self.capture
        stream = last.stream if last else torch.cuda.Stream(self.device)
        with torch.cuda.stream(stream):
            graph.capture_begin(last.graph.pool() if last else None, "thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        self.capture = Capture(graph, stream)
        return result


@contextmanager
def _waits() -> Iterator[list[warnings.WarningMessage]]:
    """Lists the times that the host waited for the GPU. A capture would not survive one."""
    waits: list[warnings.WarningMessage] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", WAITING)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for each in caught:
        if str(each.message).startswith(WAITING):
            waits.append(each)
        else:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
