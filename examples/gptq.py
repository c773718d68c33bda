"""Calibrate a model to 4 bits with llm-compressor's GPTQ: `python gptq.py TEXT FOLDER [ROWS]`.

`cutegemm.from_pretrained(FOLDER)` then loads it. This program does not need cutegemm.
"""

import sys
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
text, folder, rows = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 64

# Calibration runs in FP32, which is quicker on a CPU.
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
# The end of the text calibrates, which leaves its start for measuring the perplexity.
tokens = torch.tensor(tokenizer(text.read_text("utf-8")).input_ids[-rows * LENGTH :])
data = torch.utils.data.DataLoader([{"input_ids": row} for row in tokens.split(LENGTH)])

# A group must divide each layer's width, which is 576 here. Most models can take 128.
weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
groups = {"all": {"targets": ["Linear"], "weights": weights}}
recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
oneshot(model=model, recipe=recipe, dataset=data, processor=tokenizer)
model.bfloat16().save_pretrained(folder, save_compressed=True)
tokenizer.save_pretrained(folder)
