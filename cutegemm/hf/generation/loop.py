"""The loop. The host queues a step before it reads the last one, so the GPU never waits for it."""

from typing import cast

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel
from transformers.generation import BaseStreamer

from cutegemm.core.torch_private import has_global_hooks
from cutegemm.formats.numeric import ceil_div
from cutegemm.hf.cache import FULL, Fp8Cache
from cutegemm.hf.decoder.install import FusedLayer
from cutegemm.hf.generation.graph import Graphed
from cutegemm.hf.generation.sampling import Sampler
from cutegemm.hf.hooks import has_own_hooks
from cutegemm.hf.step_cache import StepCache

FIRST_ROOM, CAPACITY_STEP = 2048, 256  # in tokens. A longer reply doubles the cache


class Recorder:
    """Keeps what the user asked for of each step, and learns the step's outcome without waiting."""

    def __init__(self, config: GenerationConfig, streamer: BaseStreamer | None) -> None:
        wanted = {"logits": config.output_logits, "scores": config.output_scores}
        self.kept: dict[str, list[Tensor]] = {
            name: [] for name, x in wanted.items() if x and config.return_dict_in_generate
        }
        self.streamer = streamer
        self.status = torch.empty(0)
        self.event: torch.cuda.Event | None = None

    def keep(self, logits: Tensor, scores: Tensor) -> None:
        for name, each in self.kept.items():
            each.append((logits if name == "logits" else scores).clone())

    def records(self, count: int | None = None) -> dict[str, tuple[Tensor, ...]]:
        return {name: tuple(each[:count]) for name, each in self.kept.items()}

    def send(self, status: Tensor) -> None:
        self.status = status.to("cpu", non_blocking=True, copy=True)
        self.event = torch.cuda.current_stream().record_event() if status.is_cuda else None

    def has_ended(self) -> bool:
        """Waits for the step that was last sent, and streams its tokens."""
        if self.event:
            self.event.synchronize()
        if self.streamer:
            self.streamer.put(self.status[0, :, 0].clone())
        return not self.status[1].any()


class Loop:
    cache: StepCache

    def __init__(
        self, model: PreTrainedModel, sampler: Sampler, inputs: dict, cache_name: str, source: Cache
    ) -> None:
        self.model, self.sampler, self.cache_name, self.source = model, sampler, cache_name, source
        (batch, self.length), mask = sampler.tokens.shape, inputs.get("attention_mask")
        self.mask = None if mask is None or mask.all() else mask.bool()
        self.prompt_positions = inputs["position_ids"].expand(batch, -1)
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in inputs else {}
        # One launch advances the places in the cache and in the sequences, and each one's position.
        places = torch.tensor([self.length - 1, self.length], device=sampler.tokens.device)
        self.counters = torch.cat([places, self.prompt_positions[:, -1]])
        self.capacity = self.length + min(sampler.max_length - self.length, FIRST_ROOM)
        self.capacity = CAPACITY_STEP * ceil_div(self.capacity, CAPACITY_STEP)
        if isinstance(source, Fp8Cache):
            self.capacity = source.layers[0].max_cache_len

    def run(self, chunk: int | None, recorder: Recorder, keeps_cache: bool) -> int:
        """Returns the length of the sequences."""
        logits = self.prefill(chunk or self.length)
        self.reserve()
        self.finish(self.choose(logits), recorder)
        # A hook would run only while the graph is captured, and may change a layer before it runs.
        modules = list(self.model.modules())
        has_hooks = has_global_hooks() or any(map(has_own_hooks, modules))
        chain = [] if has_hooks else [x for x in modules if isinstance(x, FusedLayer)]
        place = self.counters[0], self.length - 1, self.capacity
        self.cache = StepCache(self.source, *place, keeps_cache, cast(list[torch.nn.Module], chain))
        graphed: Graphed = Graphed(self.model, logits.device, not has_hooks)
        try:
            self.decode(graphed, recorder)
        finally:
            graphed.close()
            if keeps_cache:
                self.cache.hand_back(self.length - 1)
        return self.length

    def decode(self, graphed: Graphed, recorder: Recorder) -> None:
        sampler = self.sampler
        while self.length < sampler.max_length:
            if self.length > self.capacity:
                if isinstance(self.source, Fp8Cache):
                    return self.refuse_unless_ended(recorder)
                self.capacity *= 2
                self.cache.grow(self.length - 1, self.capacity)
                self.reserve()
                graphed.reset()
            if self.length in sampler.changes:
                graphed.reset()
            result = graphed.run(self.whole_step if sampler.is_capturable else self.forward)
            if recorder.has_ended():  # the step that is now running is not needed
                return
            self.finish(result if sampler.is_capturable else self.choose(result), recorder)
        recorder.has_ended()

    def refuse_unless_ended(self, recorder: Recorder) -> None:
        if not recorder.has_ended():
            raise ValueError(f"{FULL} It holds {self.capacity} tokens, not {self.length}.")

    def prefill(self, chunk: int) -> Tensor:
        for start in range(int(self.source.get_seq_length()), self.length, chunk):
            end = min(start + chunk, self.length)
            tokens, positions = (
                x[:, start:end] for x in (self.sampler.tokens, self.prompt_positions)
            )
            mask = None if self.mask is None else self.mask[:, :end]
            logits = self.call(tokens, positions, mask, self.source)
        return logits

    def reserve(self) -> None:
        self.sampler.reserve(self.length, self.capacity + 1)
        if self.mask is not None:
            room = 0, self.capacity - self.mask.shape[1]
            self.mask = torch.nn.functional.pad(self.mask, room, value=True)

    def call(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, cache: Cache) -> Tensor:
        inputs = {"position_ids": positions, "attention_mask": mask, self.cache_name: cache}
        output = self.model(tokens, **inputs, **self.options, use_cache=True, return_dict=True)
        return cast(Tensor, output.logits)

    def forward(self) -> Tensor:
        return self.call(self.sampler.last, self.counters[2:, None], self.mask, self.cache)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        result = self.sampler.choose(logits, self.length, self.counters[1])
        self.counters.add_(1)
        return result

    def whole_step(self) -> tuple[Tensor, Tensor]:
        return self.choose(self.forward())

    def finish(self, chosen: tuple[Tensor, Tensor], recorder: Recorder) -> None:
        self.length += 1
        recorder.keep(*chosen)
        if self.sampler.criteria:
            self.sampler.apply_criteria(self.length, recorder.records().get("scores"))
        recorder.send(self.sampler.status)
