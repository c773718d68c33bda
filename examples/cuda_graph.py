"""Decode with the whole step in a CUDA graph: `python cuda_graph.py [MODEL [FORMAT]]`."""

import sys
from collections.abc import Callable

import torch
from transformers import AutoTokenizer, PreTrainedModel, StaticCache

import cutegemm


@torch.no_grad()
def decoder(
    model: PreTrainedModel, prompt: torch.Tensor, length: int
) -> tuple[torch.Tensor, Callable[[], None]]:
    """Returns `[B, length]` tokens, and a function that fills in the next one each time."""
    tokens, start = torch.nn.functional.pad(prompt, (0, length - prompt.shape[1])), prompt.shape[1]
    cache, places = StaticCache(model.config, max_cache_len=length), torch.arange(length).to(prompt)
    position = places[start : start + 1].clone()

    def predict(positions: torch.Tensor) -> None:
        mask = (places <= positions[:, None])[None, None]
        logits = model(
            tokens[:, positions],
            attention_mask=mask,
            position_ids=positions[None],
            past_key_values=cache,
            logits_to_keep=1,
        ).logits
        tokens[:, positions[-1:] + 1] = logits.argmax(-1)

    @torch.no_grad()
    def step() -> None:
        predict(position)
        position.add_(1)

    predict(places[:start])
    step()  # this builds and loads the kernels for one token, which a capture should not wait for
    if not prompt.is_cuda:
        return tokens, step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    # The graph holds only addresses, so its tensors must live as long as it does.
    return tokens, lambda kept=step: graph.replay()


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = cutegemm.from_pretrained(name, sys.argv[2] if len(sys.argv) > 2 else "fp8_block")
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(model.device)
    tokens, step = decoder(model, prompt, prompt.shape[1] + 4)
    for _ in range(2):  # the first two tokens are there already
        step()
    print(tokenizer.decode(tokens[0]))
