"""The time and memory that it takes to load DeepSeek-V3's tensor names, with tiny FP8 tensors."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DeepseekV3Config

from bench.loading import measure
from cutegemm.tools.tables import markdown_table

WIDTH = 128
SIZES = "hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size", "q_lora_rank"


def save(folder: str, layers: int) -> int:
    """Returns the number of tensors."""
    config = DeepseekV3Config(
        num_hidden_layers=layers,
        num_attention_heads=1,
        num_key_value_heads=1,
        architectures=["DeepseekV3ForCausalLM"],
        dtype="bfloat16",
        **dict.fromkeys(SIZES, WIDTH),
    )
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).state_dict()
    shapes, state = {}, {}
    for name, x in parameters.items():
        owner, _, leaf = name.rpartition(".")
        for expert in range(len(x)) if x.dim() == 3 else ():
            for part in leaf.split("_")[:-1]:
                shapes[f"{owner}.{expert}.{part}_proj.weight"] = WIDTH, WIDTH
        shapes |= {} if x.dim() == 3 else {name: x.shape}
    for name, shape in shapes.items():
        state[name] = torch.ones(
            shape, dtype=torch.float8_e4m3fn if "proj" in name else config.dtype
        )
        if "proj" in name:
            state[f"{name}_scale_inv"] = torch.ones([-(-size // 128) for size in shape])
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(folder)
    save_file(state, Path(folder, "model.safetensors"), {"format": "pt"})
    return len(state)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.large_file", description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[17, 32, 61])
    rows = []
    for layers in parser.parse_args().layers:
        with TemporaryDirectory() as folder, TemporaryDirectory() as tiny:
            save(tiny, 4)
            count = save(folder, layers)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                found = process.submit(measure, "from_pretrained", None, folder, tiny).result()
            rows.append([layers, count, *found[2:]])
    print(
        markdown_table(["layers", "tensors", "model MiB", "host MiB", "GPU MiB", "seconds"], rows)
    )


if __name__ == "__main__":
    main()
