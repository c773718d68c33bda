"""Chooses each next token on the device, with transformers' logits processors."""

from math import gcd, inf
from typing import cast

import torch
import transformers
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteriaList,
)

# These read only the scores. A subclass may do more, so only the classes themselves count.
STATELESS = {
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.SuppressTokensLogitsProcessor,
}


def last_change(processor: LogitsProcessor) -> int | None:
    """The length from which a graph of it stays right, or None if no graph can hold it."""
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return cast(int, processor.min_length)
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return cast(int, processor.prompt_length_to_skip + processor.min_new_tokens)
    return 0 if type(processor) in STATELESS or _reads_set_of_tokens(processor) else None


def _reads_set_of_tokens(processor: object) -> bool:
    is_penalty = type(processor) is transformers.RepetitionPenaltyLogitsProcessor
    return is_penalty and getattr(processor, "prompt_ignore_length", None) is None


def _argmax(scores: Tensor) -> Tensor:
    """In two steps, because torch gives a whole row to one CTA."""
    width = gcd(scores.shape[1], 256)
    largest, within = scores.unflatten(1, (-1, width)).max(2)
    part = largest.argmax(1, keepdim=True)
    return within.gather(1, part).add_(part, alpha=width)


class Sampler:
    """It holds the sequences. The room after them is filled with each one's first token."""

    def __init__(
        self,
        prompt: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
    ) -> None:
        self.tokens, self.processors, self.samples = prompt, processors, config.do_sample
        self.max_length = max(criteria.max_length or config.max_length, prompt.shape[1] + 1)
        ends = [x.eos_token_id for x in criteria if type(x) is transformers.EosTokenCriteria]
        self.ends = torch.cat([x.to(prompt.device).view(-1) for x in ends]) if ends else None
        self.criteria = StoppingCriteriaList(x for x in criteria if not self._is_built_in(x))
        pads = any(hasattr(x, "eos_token_id") for x in criteria)
        self.pad = config._pad_token_tensor if pads else None
        # One tensor, so that one copy tells the host of a step.
        self.status = prompt.new_ones(2, len(prompt), 1, dtype=torch.int64)
        self.last, self.is_unfinished = self.status
        self.masks: dict[LogitsProcessor, Tensor] = {}
        changes = [last_change(x) for x in processors]
        self.is_capturable = None not in changes and not self.criteria
        self.changes = set(changes)  # the lengths at which a graph of it goes out of date

    def _is_built_in(self, criterion: transformers.StoppingCriteria) -> bool:
        if type(criterion) is transformers.MaxLengthCriteria:
            return bool(criterion.max_length >= self.max_length)
        return type(criterion) is transformers.EosTokenCriteria

    def reserve(self, length: int, capacity: int) -> None:
        room = self.tokens[:, :1].expand(-1, capacity - length)
        self.tokens = torch.cat([self.tokens[:, :length], room], 1).long()

    def choose(self, logits: Tensor, length: int, place: Tensor) -> tuple[Tensor, Tensor]:
        """Adds a token to sequences of this length, which `place` has on the device.

        It returns the logits and the scores, in FP32.
        """
        scores = logits = logits[:, -1].to(torch.float32, copy=True)
        if self.is_capturable:
            for processor in self.processors:
                scores = self._process(processor, scores, length)
        else:
            scores = self.processors(self.tokens[:, :length].clone(), scores)
        chosen = scores.softmax(1).multinomial(1) if self.samples else _argmax(scores)
        if self.pad is not None:
            chosen = chosen.where(self.is_unfinished != 0, self.pad)
        self.last.copy_(chosen)
        self.tokens.index_copy_(1, place.view(1), chosen)
        if self.ends is not None:
            self.is_unfinished.mul_((chosen != self.ends).all(1, keepdim=True))
        return logits, scores

    def _process(self, processor: LogitsProcessor, scores: Tensor, length: int) -> Tensor:
        if not (min_length := last_change(processor)):
            is_whole = _reads_set_of_tokens(processor)
            return processor(self.tokens if is_whole else self.tokens[:, :length], scores)
        # A processor for the minimum length would build the same mask again in each step.
        if processor not in self.masks:
            zeros = torch.zeros_like(scores[:1])
            self.masks[processor] = processor(self.tokens[:1, :length], zeros) == -inf
        return scores.masked_fill(self.masks[processor], -inf) if length < min_length else scores

    def apply_criteria(self, length: int, scores: tuple[Tensor, ...] | None) -> None:
        """The user's own, and any that no graph can hold."""
        self.is_unfinished.mul_(~self.criteria(self.tokens[:, :length], scores)[:, None])
