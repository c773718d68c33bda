"""Each op, through each route, on each kind of weight that a checkpoint holds. The routes agree."""

from functools import cache
from pathlib import Path

import pytest
import torch
from exact import DEVICE, relative_error

import cutegemm
from cutegemm import LoRA
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.formats.quantized import as_quantized
from cutegemm.nn import Linear, LoRALinear
from cutegemm.nn.fusion import fuse

CONFIGS = sorted(Path(__file__).parent.glob("*/config.json"))
FOLDERS = [x.parent.name for x in CONFIGS if not x.parent.name.endswith("-moe")]
ROWS = 24


@cache
def weight_of(folder, name):
    weights = cutegemm.load(Path(__file__).parent / folder)
    return weights[f"model.layers.0.mlp.{name}_proj.weight"].to(DEVICE)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE).bfloat16()


def stacked(weight):
    """One expert."""
    parts = {k: x[None] for k, x in weight.parts.tensors().items() if x.dim() == 2}
    return as_quantized(weight.parts.with_tensors(parts))


class Mlp(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        for name in ("gate", "up", "down"):
            layer = Linear.from_weight(weight_of(folder, name), dtype=torch.bfloat16)
            setattr(self, name, layer)
        self.act = torch.nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Ops(torch.nn.Module):
    """Each op, beside the call that it must agree with."""

    def __init__(self, folder):
        super().__init__()
        self.weight = weight_of(folder, "up")
        (n, k), self.stack = self.weight.shape, stacked(self.weight)
        self.layer = Linear.from_weight(self.weight, dtype=torch.bfloat16)
        # If a module had two parents, `torch.export` would put proxies in every module's place.
        base = Linear.from_weight(self.weight, dtype=torch.bfloat16)
        self.adapted = LoRALinear(base, 8).requires_grad_(False)
        self.adapter = LoRA(random(8, k), random(n, 8) * 0, 1.0)
        self.offsets = torch.tensor([ROWS], dtype=torch.int32, device=DEVICE)
        self.mlp = Mlp(folder)
        fuse(self)

    def forward(self, x):
        weight, adapter = self.weight, self.adapter
        found = {
            "linear": cutegemm.linear(x, weight),
            "layer": self.layer(x),
            "LoRALinear": self.adapted(x),
            "lora_linear": cutegemm.lora_linear(x, weight, *adapter[:3], activations="auto"),
            "multi_lora_linear": cutegemm.multi_lora_linear(
                x, weight, [adapter], [(0, 7), (None, ROWS - 7)], activations="auto"
            ),
            "mm": cutegemm.mm(x, weight.T),
            "weight-only linear": cutegemm.linear(x, weight, activations=None),
            "gelu": cutegemm.linear(x, weight, activation="gelu"),
            "mlp": self.mlp(x),
        }
        if weight.order is None:
            found["grouped_mm"] = cutegemm.grouped_mm(x, self.stack.mT, self.offsets)
        return found


SAME_AS = dict.fromkeys(["layer", "LoRALinear", "lora_linear", "multi_lora_linear"], "linear")
SAME_AS |= dict.fromkeys(["weight-only linear", "grouped_mm"], "mm")


def exported(ops, x):
    with torch.no_grad():
        program = torch.export.export(ops, (x,))
    # On the CPU a fused MLP has the bits of an unfused one, so only the graph can tell them apart.
    is_fused = torch.ops.cutegemm.gated_linear.v2 in [node.target for node in program.graph.nodes]
    assert is_fused == (ops.weight.order is None and ops.weight.input_amax is None)
    return program.module()


def gradients(call, x):
    results = call(x := x.clone().requires_grad_())
    found = {
        name: torch.autograd.grad(y, x, random(*y.shape, seed=1), retain_graph=True)[0]
        for name, y in results.items()
    }
    return {name: y.detach() for name, y in results.items()}, found


def assert_agree(found, expected, route):
    """Two kernels may add in different orders, which can change a rounding to BF16."""
    for name, y in found.items():
        error = relative_error(y, expected[SAME_AS.get(name, name)].double())
        assert error < 4e-3, (route, name, error)


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_routes_agree(folder):
    ops = Ops(folder)
    # Some values lie beyond any calibrated range, so a route that drops it is seen.
    x, values = 3 * random(ROWS, ops.weight.shape[1]), ops.weight.dequantize(torch.float64)
    clear_caches()
    torch.compiler.reset()
    routes = {
        "eager": ops,
        "compiled": torch.compile(ops, fullgraph=True, backend="aot_eager"),
        "exported": exported(ops, x),
    }
    with torch.no_grad():
        expected = ops(x)
        assert relative_error(expected["mm"], x.double() @ values.T) < 4e-3
        assert_agree(expected, expected, "cold")
        for route, call in routes.items():
            assert all(torch.equal(y, expected[name]) for name, y in call(x).items()), route
    dx = gradients(ops, x)[1]
    assert relative_error(dx["linear"], random(ROWS, len(values), seed=1).double() @ values) < 6e-3
    for route, call in routes.items():
        results, found = gradients(call, x)
        # With gradients, an MLP's gate and up are rounded before they meet.
        assert relative_error(results.pop("mlp"), expected["mlp"].double()) < 0.1, route
        assert_agree(results, expected, route)
        assert_agree(found, dx, route)
