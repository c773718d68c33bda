"""Quantise a pretrained model and generate text: `python generate.py [MODEL [FORMAT]]`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutegemm

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
format = sys.argv[2] if len(sys.argv) > 2 else "fp8_block"
device = "cuda" if torch.cuda.is_available() else "cpu"

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
cutegemm.quantize_model(model, format)
layers = [layer for layer in model.modules() if isinstance(layer, cutegemm.nn.Linear)]
print(f"{len(layers)} layers are now {format}")

prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)
print(tokenizer.decode(tokens[0]))
