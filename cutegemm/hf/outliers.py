"""Channels of the keys that are far larger than the rest, as a bias on Qwen2's keys makes them.

E4M3 rounds a value of 30 to a multiple of 2, which buries what tells one key from another. But a
vector that is taken from every key changes no softmax, so a constant channel can be centred.
"""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# As multiples of a head's median channel: a mean that is worth taking out, and the most that may
# be left of a channel afterwards. SmolLM2 has channels of 15, and FP8 suits it.
LARGE_MEAN, MOST_LEFT = 3.0, 20.0


def find_outliers(keys: Tensor, config: PreTrainedConfig, length: int) -> tuple[Tensor, Tensor]:
    """For keys of `[B, H, S, D]`: their offset, and whether FP8 is too coarse even without it."""
    values = keys.float()
    usual = values.square().mean(2, keepdim=True).sqrt().median(3, keepdim=True).values
    mean = values.mean(2, keepdim=True)
    offset = mean.where(mean.abs() > LARGE_MEAN * usual, 0)
    spread = (values - offset).square().mean(2, keepdim=True).sqrt()
    drift = offset.abs() * _turns(config, keys.shape[3], length, keys.device).clamp(max=1)
    return offset.to(keys.dtype), (torch.maximum(spread, drift) > MOST_LEFT * usual).any()


def _turns(config: PreTrainedConfig, size: int, length: int, device: torch.device) -> Tensor:
    """About how far a rotary embedding turns each channel over the whole cache, in radians."""
    theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta")
    channels = torch.arange(size, device=device) % max(size // 2, 1)
    return length * theta ** (-2 * channels / size) if theta else torch.zeros_like(channels)
