"""Gated MLPs and shared quantisers in whole models."""

import copy
import pickle

import pytest
import torch
from chips import CHIP
from exact import DEVICE, needs_gpu, relative_error
from tiny import TOKENS, llama, logits, needs_transformers_5, ours, transformers
from torch.nn.functional import silu

import cutegemm
from cutegemm.dispatch import record
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.nn import fusion, gated_mlp, shared_input
from cutegemm.nn.fusion import Fused


class Mlp(torch.nn.Module):
    def __init__(self, activation=torch.nn.SiLU, bias=False):
        super().__init__()
        self.w1, self.w3 = (torch.nn.Linear(256, 384, bias) for _ in range(2))
        self.w2, self.act = torch.nn.Linear(384, 256, bias), activation()

    def forward(self, x):
        return self.w2(self.w3(x) * self.act(self.w1(x)))


def mlp(format, kind=Mlp, fuse=True, **options):
    torch.manual_seed(0)
    return cutegemm.quantize_model(kind(**options).to(DEVICE, torch.bfloat16), format, fuse=fuse)


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.fixture
def fused_calls(monkeypatch):
    return calls_of(monkeypatch, gated_mlp.GATED_PRODUCT, "run")


def rows(m):
    return torch.randn(
        m, 256, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(m)
    ).bfloat16()


@torch.no_grad()
@pytest.mark.parametrize("format", ["fp8_block", "fp8_tensor", "int8_row", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("activation", [torch.nn.SiLU, lambda: torch.nn.GELU("tanh")])
def test_a_fused_mlp_gives_what_its_layers_give(format, activation, fused_calls):
    fused, plain = (mlp(format, fuse=x, activation=activation, bias=True) for x in (True, False))
    for swaps in (False, True):  # so that either weight is at the lower address
        for model in (fused, plain) * swaps:
            model.w1, model.w3 = model.w3, model.w1
        for m in (1, 70, 71):
            assert relative_error(fused(rows(m)), plain(rows(m)).double()) < 0.03
    assert len(fused_calls) == 6


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_gate_and_up_are_one_launch(format, monkeypatch):
    model, problems = mlp(format), calls_of(monkeypatch, record, "note")
    clear_caches()
    model(rows(300))
    gemms = [(x.n, x.activation) for x, _ in problems if x.op == "gemm"]
    assert gemms == [(768, "swiglu"), (256, None)] or CHIP.folder == "triton"


@torch.no_grad()
def test_one_layer_can_be_both_gate_and_up():
    fused, plain = mlp("nvfp4"), mlp("nvfp4", fuse=False)
    fused.w3, plain.w3 = fused.w1, plain.w1
    for model in (fused, torch.compile(fused, backend="eager", fullgraph=True)):
        assert relative_error(model(rows(70)), plain(rows(70)).double()) < 0.03


class Operand(Mlp):
    factor = 1

    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x)) if self.factor == 1 else x


class GatedTwice(Mlp):
    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.act(self.w3(x)))


class Summed(Mlp):
    def forward(self, x):
        return self.w2(self.act(self.w1(x)) + self.w3(x))


class WithAnotherCall(Mlp):
    def forward(self, x):
        self.act(x)
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class WithAFunction(Mlp):
    def forward(self, x):
        return self.w2(silu(self.w1(x)) * self.w3(x))


@pytest.mark.parametrize("kind", [Operand, GatedTwice, Summed, WithAnotherCall, WithAFunction])
def test_a_forward_that_is_not_proved_to_be_a_gated_mlp_is_left_alone(kind):
    assert type(mlp("nvfp4", kind)) is kind


def test_an_activation_with_no_gated_epilogue_is_left_alone():
    assert type(mlp("nvfp4", activation=torch.nn.GELU)) is Mlp


@torch.no_grad()
def test_hooks_and_later_changes_are_obeyed(monkeypatch, fused_calls):
    model, plain, x = mlp("nvfp4"), mlp("nvfp4", fuse=False), rows(5)
    for name in ("w1", "w3", "act"):
        handle = getattr(model, name).register_forward_hook(lambda *_: torch.zeros(5, 384).to(x))
        assert not model(x).any()
        handle.remove()
    model.act = plain.act = torch.nn.ReLU()
    assert torch.equal(model(x), plain(x))
    model.act = torch.nn.SiLU()
    monkeypatch.setattr(Mlp, "forward", lambda self, x: -x)
    assert torch.equal(model(x), -x)
    assert not fused_calls


def test_an_exported_mlp_is_fused_and_has_a_gradient():
    model, x = mlp("nvfp4"), rows(20)
    with torch.no_grad():
        program = torch.export.export(model, (x,))
    assert torch.ops.cutegemm.gated_linear.v2 in [node.target for node in program.graph.nodes]
    x.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (program.module(), model)))


def test_gradients_go_through_the_layers_one_by_one():
    x = rows(20).requires_grad_()
    found = (torch.autograd.grad(mlp("fp8_block", fuse=f)(x).sum(), x)[0] for f in (True, False))
    assert torch.equal(*found)


@torch.no_grad()
def test_names_state_and_copies_are_those_of_the_plain_class():
    fused, plain = (cutegemm.quantize_model(llama(), "fp8_block", fuse=x) for x in (True, False))
    # Each layer, its attention and its MLP; the last norm; and the rotary embedding.
    assert len(ours(fused, Fused)) == 8
    assert not ours(plain, Fused)
    assert (repr(fused), list(fused.state_dict())) == (repr(plain), list(plain.state_dict()))
    assert relative_error(logits(fused), logits(plain)) < 0.03
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert ours(other, Fused) == ours(fused, Fused)
        assert torch.equal(logits(other), logits(fused))
    assert not ours(cutegemm.dequantize_model(fused), Fused)


@torch.no_grad()
def test_a_fused_model_compiles_whole(monkeypatch):
    model = cutegemm.quantize_model(llama(), "fp8_block")
    model.set_attn_implementation("sdpa")
    graphs = []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with monkeypatch.context() as patch:  # compiled code keeps the decoder layer's own arithmetic
        patch.setattr("cutegemm.hf.decoder.layer.is_compiling", lambda: True)
        expected = logits(model, use_cache=False)
    assert torch.equal(logits(compiled, use_cache=False), expected)
    assert graphs[0].code.count("torch.ops.cutegemm.gated_linear") == 2


@torch.no_grad()
def test_one_layer_that_holds_gate_and_up(monkeypatch):
    config = transformers.Phi3Config(
        vocab_size=128, hidden_size=128, intermediate_size=256, num_hidden_layers=1,
        num_attention_heads=4, pad_token_id=0,
    )  # fmt: skip
    plain = transformers.Phi3ForCausalLM(config).to(DEVICE, torch.bfloat16).eval()
    fused = cutegemm.quantize_model(copy.deepcopy(plain), "nvfp4")
    calls = calls_of(monkeypatch, gated_mlp.Halves, "run")
    expected = logits(cutegemm.quantize_model(plain, "nvfp4", fuse=False))
    assert relative_error(logits(fused), expected) < 0.02
    assert len(calls) == 1


@torch.no_grad()
def test_q_k_and_v_share_one_quantiser(monkeypatch):
    model = cutegemm.quantize_model(llama(), "int8_row", activations="int8_row")
    fusion.fuse(model)  # as in a model whose decoder layers are not fused
    attention, calls = (
        model.model.layers[0].self_attn,
        calls_of(monkeypatch, shared_input.QUANTIZE, "run"),
    )
    shared = logits(model)
    assert len(calls) == 2
    attention.k_proj.register_forward_pre_hook(lambda *_: None)
    assert torch.equal(logits(model), shared)
    assert len(calls) == 3
    with torch.inference_mode():
        assert torch.equal(model(TOKENS).logits.double(), shared)


@torch.no_grad()
def test_an_input_that_changes_between_two_layers_is_quantised_again():
    layer = cutegemm.nn.Linear(256, 64, False, DEVICE, format="int8_row", activations="int8_row")
    x, shared = rows(20), shared_input.SharedInput([layer])
    token = shared_input.current.set(shared)
    try:
        first = layer(x)
        assert shared.x is x
        assert torch.equal(layer(x.neg_()), -first)
    finally:
        shared_input.current.reset(token)


@needs_transformers_5
def test_from_pretrained_fuses_unless_told_not_to(tmp_path):
    llama().save_pretrained(tmp_path / "plain")
    assert ours(cutegemm.from_pretrained(tmp_path / "plain", "nvfp4"), Fused)
    unfused = cutegemm.from_pretrained(tmp_path / "plain", "nvfp4", fuse=False)
    unfused.save_pretrained(tmp_path / "saved")
    assert not ours(unfused, Fused) + ours(cutegemm.from_pretrained(tmp_path / "saved"), Fused)
