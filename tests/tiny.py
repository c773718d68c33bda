"""Small transformers models, for the tests of whole models."""

import json
import subprocess
import sys

import pytest
import torch
from exact import DEVICE
from safetensors.torch import load_file, save_file

from cutegemm.nn import Linear

transformers = pytest.importorskip("transformers")
needs_transformers_5 = pytest.mark.skipif(
    int(transformers.__version__.split(".")[0]) < 5, reason="needs transformers 5"
)

TOKENS = torch.arange(96, device=DEVICE).view(4, 24) * 7 % 128


def llama(seed=0, device=DEVICE, tied=True, kind="LlamaForCausalLM", kv_heads=2):
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=kv_heads, tie_word_embeddings=tied,
        pad_token_id=0,
    )  # fmt: skip
    torch.manual_seed(seed)
    return getattr(transformers, kind)(config).to(device, torch.bfloat16).eval()


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=128, n_embd=128, n_layer=2, n_head=4)
    return transformers.GPT2LMHeadModel(config).to(DEVICE).eval()


@torch.no_grad()
def logits(model, **options):
    return model(TOKENS, **options).logits.double()


def ours(model, kind=Linear):
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


def with_exact_weights(model):
    """Weights of +-1/8 are exact in every format, so the plain model is the reference."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            signs = 2 * torch.randint(2, layer.weight.shape, generator=generator) - 1
            layer.weight.data.copy_(signs / 8)
    return model


WITHOUT_CUTEGEMM = """
import sys, torch, transformers
sys.modules["cutegemm"] = None
tokens, results = torch.load(sys.argv[1]), []
for folder in sys.argv[2:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError:
        results.append(None)
    else:
        results.append(model(tokens).logits.detach())
torch.save(results, sys.argv[1])
"""


def logits_without_cutegemm(folders, file):
    """None stands for an error while loading."""
    torch.save(TOKENS.cpu(), file)
    child = subprocess.run(
        [sys.executable, "-c", WITHOUT_CUTEGEMM, file, *folders], capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr[-3000:]
    return torch.load(file)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def replace_weights(folder, state):
    """safetensors 0.6 would write into the old file, which a loaded model may still map."""
    tensors = {k: x.contiguous().clone() for k, x in state.items()}
    (file := folder / "model.safetensors").unlink(missing_ok=True)
    save_file(tensors, file, {"format": "pt"})


def edit(folder, change, **config):
    change(state := load_file(folder / "model.safetensors"))
    replace_weights(folder, state)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
