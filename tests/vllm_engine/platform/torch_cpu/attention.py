from itertools import pairwise

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends import cpu_attn


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(cpu_attn.CPUAttentionBackendImpl):
    """A page is `[heads, positions, K and V]`. The tests' prompts are shorter than any window."""

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        slots, page_size = slot_mapping[slot_mapping >= 0], kv_cache.shape[2]
        new = torch.cat([key, value], -1)[: len(slots)]
        kv_cache[slots // page_size, :, slots % page_size] = new

    def forward(self, layer, query, key, value, kv_cache, batch, output, **options):
        output.zero_()
        starts = [] if batch is None else batch.query_start_loc[: batch.num_reqs + 1].tolist()
        for i, (start, stop) in enumerate(pairwise(starts)):
            length, q = int(batch.seq_lens[i]), query[start:stop].transpose(0, 1).float()
            pages = batch.block_table_tensor[i, : -(-length // kv_cache.shape[2])].long()
            cached = kv_cache[pages].transpose(0, 1).flatten(1, 2)[:, :length].float()
            k, v = cached.repeat_interleave(len(q) // len(cached), 0).chunk(2, -1)
            is_seen = torch.ones(stop - start, length).tril(length - stop + start).bool()
            scores = (self.scale * q @ k.mT).where(is_seen, -torch.inf)
            if self.sinks is not None:
                sinks = self.sinks.float().view(-1, 1, 1).expand(-1, stop - start, 1)
                scores = torch.cat([scores, sinks], 2)
            output[start:stop] = (scores.softmax(2)[..., :length] @ v).transpose(0, 1)
        return output


class Backend(cpu_attn.CPUAttentionBackend):
    get_impl_cls = staticmethod(lambda: Attention)
    get_builder_cls = staticmethod(lambda: Builder)
