"""Fine-tune LoRA adapters on a frozen 4-bit model. A tiny random one stands in for yours."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import cutegemm

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))

model = cutegemm.quantize_model(model.to(device, torch.bfloat16), "nvfp4")
model = get_peft_model(model, LoraConfig(r=16, lora_dropout=0.1, target_modules="all-linear"))
cutegemm.patch_peft(model)  # the same state dict, on the fused kernels

tokens = torch.tensor([list(b"A rolling stone gathers no moss.")], device=device)
optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=5e-3)
losses = []
for _ in range(15):
    loss = model.train()(tokens, labels=tokens).loss
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    losses.append(loss.item())
print(f"loss: {losses[0]:.2f} to {losses[-1]:.2f}")
assert losses[-1] < 0.8 * losses[0]
