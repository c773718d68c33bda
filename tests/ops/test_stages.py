"""An output stage that no kernel knows runs as a separate step, on every route."""

from typing import NamedTuple

import pytest
import torch
from exact import integers, operands

import cutegemm
from cutegemm.core.records import record
from cutegemm.formats.quantized import as_operand
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.product import PRODUCT
from cutegemm.stages import Bias, Residual


@record
class ScaleColumns(NamedTuple):
    factors: torch.Tensor

    def check(self, shape):
        return shape

    def reference(self, x):
        return x * self.factors


def scaled(a, b, bias, factors, residual, kernel=None):
    after = Bias(bias), ScaleColumns(factors), Residual(residual)
    product = Product(as_operand(a), as_operand(b), after=after, kernel=kernel)
    return PRODUCT.run(product._replace(out_dtype=torch.float32))


@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "bf16:nvfp4"])
def test_a_new_stage(formats):
    a, b, product = operands(formats, 24, 128, 256)
    bias, factors, residual = (integers(*shape).float() for shape in ([128], [128], [24, 128]))
    plan = cutegemm.explain(scaled, a, b, bias, factors, residual, gpu="H100")
    assert plan.stages == [("Bias", True), ("ScaleColumns", False), ("Residual", False)]
    expected = ((product + bias) * factors + residual).float()
    for call in (scaled, scaled, torch.compile(scaled, fullgraph=True, backend="aot_eager")):
        assert torch.equal(call(a, b, bias, factors, residual), expected)
        result = call(a, b, bias, leaf := factors.clone().requires_grad_(), residual)
        assert torch.equal(
            torch.autograd.grad(result.sum(), leaf)[0], (product + bias).sum(0).float()
        )
