"""Quantise a pretrained model and generate text: `python generate.py [MODEL [FORMAT]]`."""

import sys

from transformers import AutoTokenizer

import cutegemm

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
format = sys.argv[2] if len(sys.argv) > 2 else "fp8_block"

model = cutegemm.from_pretrained(name, format)
print(cutegemm.summary(model))

tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
tokens = cutegemm.generate(model, **prompt, max_new_tokens=4, do_sample=False)
print(tokenizer.decode(tokens[0]))
