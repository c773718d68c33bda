"""QLoRA and tensor parallelism with two processes on the CPU."""

import os
from copy import deepcopy
from itertools import product

import pytest
import torch
from decoders import decoder
from exact import relative_error
from ranks import leave_process_group
from tiny import TOKENS, llama, logits, needs_transformers_5, transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import cutegemm
from cutegemm.nn import QuantizedWeight

peft = pytest.importorskip("peft")
pytestmark = needs_transformers_5


def gradients(model, tokens):
    model(tokens, labels=tokens).loss.backward()
    found = [x.grad for x in model.parameters() if x.requires_grad]
    return torch.cat([getattr(x, "full_tensor", x.detach)().flatten().double() for x in found])


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(rank, format, patched):
    base = cutegemm.quantize_model(llama(device="cpu"), format, activations=None)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
    model, tokens = cutegemm.patch_peft(model) if patched else model, TOKENS.cpu()
    expected, mine = gradients(deepcopy(model), tokens), tokens.chunk(2)[rank]

    replica = DistributedDataParallel(deepcopy(model))
    assert relative_error(gradients(replica, mine), expected) < 0.01
    assert cutegemm.summary(replica).formats == {format: 14}
    halves = sharded(deepcopy(model))
    assert relative_error(gradients(halves, mine), expected) < 0.01
    assert cutegemm.summary(halves).formats == {format: 14}
    assert cutegemm.summary(halves).nbytes < 0.51 * cutegemm.summary(model).nbytes
    sharded(model, ignored_params={x for x in model.parameters() if isinstance(x, QuantizedWeight)})
    assert relative_error(gradients(model, mine), expected) < 0.01
    assert cutegemm.summary(model).formats == {format: 14}


def train_experts(rank):
    base = cutegemm.quantize_model(decoder("qwen3_moe", torch.bfloat16).cpu(), "nvfp4")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=stacks, init_lora_weights=False)
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
    expected, formats = gradients(deepcopy(model), TOKENS.cpu()), cutegemm.summary(model).formats
    assert relative_error(gradients(sharded(model), TOKENS.cpu().chunk(2)[rank]), expected) < 0.01
    assert cutegemm.summary(model).formats == formats


def split(folder):
    options = {"device_mesh": init_device_mesh("cpu", (2,)), "tp_plan": "auto"}
    for name, format in ("plain", "fp8_row"), ("ours", None):
        with pytest.raises(ValueError, match="cannot load a model with tp_plan"):
            cutegemm.from_pretrained(folder / name, format, **options)
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "plain", **options)
    if any(isinstance(x, DTensor) for x in model.parameters()):
        with pytest.raises(ValueError, match="is sharded, as by tp_plan"):
            cutegemm.quantize_model(model, "fp8_row")
    else:  # early versions of transformers give each rank plain shards
        expected = logits(model)
        assert (
            0 < relative_error(logits(cutegemm.quantize_model(model, "int8_row")), expected) < 0.02
        )


def on_one_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    for format, patched in product(("fp8_block", "nvfp4"), (False, True)):
        train(rank, format, patched)
    train_experts(rank)
    split(folder)
    leave_process_group()


def test_ddp_fsdp2_and_tp_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (model := llama()).save_pretrained(tmp_path / "plain")
    cutegemm.quantize_model(model, "fp8_row").save_pretrained(tmp_path / "ours")
    torch.multiprocessing.spawn(on_one_rank, (tmp_path,), 2)
