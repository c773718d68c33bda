"""Fine-tunes a pretrained model in BF16 and with each `fp8_training`, on the same batches."""

import argparse
from pathlib import Path
from statistics import mean

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutegemm
from cutegemm.tools.tables import markdown_table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = {False: "BF16", True: "FP8 blocks", "mxfp8": "MXFP8"}
REPORTED_STEPS = 8  # share a row of the table


def losses(name: str, batches: torch.Tensor, recipe: bool | str) -> list[float]:
    """The weights are in FP32, under autocast. No batch is seen twice."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).train()
    model = cutegemm.quantize_model(model, fp8_training=recipe) if recipe else model
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for batch in tqdm(batches, RECIPES[recipe]):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch[None], labels=batch[None]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.training_loss", description=__doc__)
    add = parser.add_argument
    add("text", type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--steps", type=int, default=48)
    add("--tokens", type=int, default=256, help="in each step")
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text()).input_ids
    batches = torch.tensor(tokens[: options.steps * options.tokens], device=DEVICE)
    found = [losses(options.model, batches.view(-1, options.tokens), x) for x in RECIPES]
    rows = [
        (
            f"{i + 1} to {i + REPORTED_STEPS}",
            *(f"{mean(x[i : i + REPORTED_STEPS]):.3f}" for x in found),
        )
        for i in range(0, len(found[0]), REPORTED_STEPS)
    ]
    print(markdown_table(["steps", *RECIPES.values()], rows))


if __name__ == "__main__":
    main()
